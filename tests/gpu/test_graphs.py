"""What graphs leave behind, on the simulated device."""

import gpu_runs
import pytest
import torch
import torch.nn.functional as F

from facenoise.engine import graphs
from facenoise.engine.feed import Feed


def fail_to_capture(capture):
    ones = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="during capture"):
        capture(lambda: ones.sum().item())
    return ones


def test_pytorch_s_own_failed_capture_spoils_the_stream_and_dropout(gpu):
    def capture(work):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            work()

    ones = fail_to_capture(capture)
    assert gpu.stream is not gpu.default_stream
    with pytest.raises(RuntimeError, match="outside graph capture"):
        F.dropout(ones)


def test_our_failed_capture_spoils_neither(gpu):
    ones = fail_to_capture(graphs.capture)
    assert gpu.stream is gpu.default_stream
    assert set(F.dropout(ones).tolist()) <= {0, 2}


def test_after_a_failed_capture_the_run_goes_on_to_the_same_end(gpu, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(graphs, "rehearse", lambda step: (step(), False))
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda parameters, *_, **__: next(parameters).sum().item())
    _, used_graphs = gpu_runs.compare("ce-arcface", tmp_path, gpu)
    assert not used_graphs
    assert caplog.text.count("runs eagerly: CUDA error") == 1
    assert gpu.stream is gpu.default_stream


def test_no_graph_holds_memory_during_a_scan_or_validation(gpu, monkeypatch, tmp_path):
    alive = []
    in_order = Feed._in_order
    monkeypatch.setattr(Feed, "_in_order", lambda *args: alive.append(gpu.live_graphs()) or in_order(*args))
    gpu_runs.outcome(gpu_runs.trainer("triage-arcface", tmp_path, "cuda"))
    assert len(gpu.graphs) == 3
    assert alive == [0] * 8  # Two scans; and each of three epochs is checked for collapse, and validated.


def test_runtime_graph_false_captures_nothing(gpu, tmp_path):
    gpu_runs.outcome(gpu_runs.trainer("ce-arcface", tmp_path, "cuda", graph=False))
    assert gpu.graphs == []
