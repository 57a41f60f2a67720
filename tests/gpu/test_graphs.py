"""What graphs leave behind, on the simulated device."""

import gc
import itertools
from dataclasses import replace

import gpu_runs
import pytest
import torch
import torch.nn.functional as F
import vector_runs
from simulated_cuda.graphs import Graph

from facenoise.engine import graphs
from facenoise.engine.backbone_graphs import BackboneGraphs
from facenoise.engine.feed import Feed
from facenoise.engine.segments import TunedBackbone
from facenoise.machine_check import training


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
    assert alive == [0] * 8  # There are two scans, and each of three epochs is checked for collapse and validated.


def test_runtime_graph_false_captures_nothing(gpu, tmp_path):
    gpu_runs.outcome(gpu_runs.trainer("ce-arcface", tmp_path, "cuda", graph=False))
    assert gpu.graphs == []


def test_a_stage_is_rehearsed_once_and_all_runs_share_one_side_stream(gpu, monkeypatch, tmp_path):
    rehearsals = []
    rehearse = graphs.rehearse
    monkeypatch.setattr(graphs, "rehearse", lambda step: rehearsals.append(step) or rehearse(step))
    for name in ("first", "second"):
        gpu_runs.outcome(gpu_runs.trainer("ce-arcface", tmp_path / name, "cuda"))
    assert len(rehearsals) == 2 * graphs.EAGER_STEPS
    assert len(gpu.streams_used) == 3  # The streams are the default stream, one for rehearsals and one for captures.


@pytest.mark.parametrize("case", vector_runs.CASES)
def test_no_method_makes_a_new_loss_for_each_epoch(case, tmp_path):
    recipe = vector_runs.CASES[case]
    counts = []
    for epochs in (40, 80):
        longer = replace(recipe, schedule=replace(recipe.schedule, epochs=epochs))
        rounds = vector_runs.trainer(longer, tmp_path, gpu_runs.DATA, gpu_runs.backbone).rounds
        counts.append(len({round_.loss for round_ in rounds}))
    assert counts[0] == counts[1]


def break_one_capture(monkeypatch, number):
    """Invalidate the numbered capture, as a thread that synchronises the device would."""
    captures = itertools.count(1)
    end = Graph.capture_end

    def capture_end(graph):
        graph.is_invalid |= next(captures) == number
        end(graph)

    monkeypatch.setattr(Graph, "capture_end", capture_end)


def test_a_capture_that_another_thread_breaks_is_repeated(gpu, monkeypatch, tmp_path, caplog):
    break_one_capture(monkeypatch, 1)
    _, used_graphs = gpu_runs.compare("ce-arcface", tmp_path, gpu)
    assert used_graphs
    assert "eagerly" not in caplog.text


def test_so_is_the_capture_of_a_backbones_backward_pass(gpu, monkeypatch, tmp_path):
    net = gpu_runs.trainer("ce-arcface", tmp_path, "cuda").method.net.train()
    replayed = BackboneGraphs(TunedBackbone(net))
    break_one_capture(monkeypatch, len(replayed.backbone.segments) + 1)
    inputs = torch.randn(8, 64, device="cuda")

    def gradients(embed):
        torch.manual_seed(0)
        return torch.autograd.grad([embed(inputs).square().sum()], [net.backbone[0].weight])[0].cpu()

    for _ in range(graphs.EAGER_STEPS + 1):
        replayed.begin_step()
        found = gradients(replayed)
    assert (replayed.replays, replayed.refused) == (1, False)
    torch.testing.assert_close(found, gradients(replayed.backbone))


def test_the_garbage_collector_cannot_run_during_a_capture(gpu):
    assert graphs.capture(gc.isenabled)[0] is False
    fail_to_capture(graphs.capture)
    assert gc.isenabled()


def test_the_doctor_leaves_no_graph_for_the_garbage_collector(gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(training._COMPARED_BACKBONES, "cuda", "tiny")
    monkeypatch.setitem(training._COMPARED_IMAGES, "cuda", 8)
    with graphs._without_garbage_collection():
        training._tuned_steps(torch.device("cuda"))
        training._resume(torch.device("cuda"), tmp_path)
        assert gpu.graphs
        assert gpu.live_graphs() == 0
