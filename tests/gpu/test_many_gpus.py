"""Two processes, each with a simulated GPU. gloo stands in for NCCL."""

import json

import gpu_runs
import pytest
from helpers import TINY, read_csv, write
from launch import assert_succeeded, ranks
from vector_runs import CASES

from facenoise.engine.graphs import EAGER_STEPS

COUNTED = {"ce-arcface": 5, "ce-sampled": 5, "extended_t3-arcface": 7, "triage-arcface": 7}
# Two networks, one backbone under two heads, a backbone that is called twice in a step, and two replays in a step.
UNUSUAL = ["co_teaching-arcface", "sub_center-arcface", "dividemix-linear", "ce-accumulated"]


def run(folder, cases):
    """The script asserts that each case ends as it does on two CPU processes, with no graph."""
    outputs = ranks(2, gpu_runs.__file__, folder, *cases)
    assert_succeeded(outputs)
    assert ["The backbone cannot be a CUDA graph" in output for _, output in outputs] == [False, True]
    return json.loads((folder / "steps.json").read_text())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(tmp_path_factory.mktemp("two gpus"), [*COUNTED, *UNUSUAL])


def ordinary(results, case):
    """Return the events of each step after the graphs are captured."""
    steps = [step["events"] for step in results[case][0] if step["step"] > EAGER_STEPS + 1]
    assert steps
    return steps


def assert_replays_and_never_waits(results, case):
    assert results[case][1]
    for events in ordinary(results, case):
        assert {kind for kind, _ in events} == {"nccl", "replay"}


@pytest.mark.parametrize("case", [*COUNTED, *UNUSUAL])
def test_an_ordinary_step_replays_the_backbone_with_no_cpu_collective_or_host_read(results, case):
    assert_replays_and_never_waits(results, case)


@pytest.mark.parametrize(("case", "most"), COUNTED.items())
def test_collectives_beside_the_gradient_buckets(results, case, most):
    counts = [sum(kind == "nccl" and name != "bucket" for kind, name in events) for events in ordinary(results, case)]
    assert max(counts) == most


def test_a_segment_s_gradients_are_sent_before_the_next_one_s_are_computed(results):
    for events in ordinary(results, "ce-arcface"):
        order = [
            "bucket" if name == "bucket" else kind for kind, name in events if kind == "replay" or name == "bucket"
        ]
        assert order == ["replay", "replay", "replay", "bucket", "replay", "bucket"]


def test_a_rank_goes_on_replaying_beside_one_whose_capture_failed(results):
    assert_replays_and_never_waits(results, "one rank eager")


@pytest.mark.slow
def test_a_whole_run_with_its_audit_and_then_the_doctor(faces, pair_list, tmp_path):
    script = """
from simulated_cuda import simulated_cuda
from facenoise.cli import main

with simulated_cuda():
    main()
"""
    program = write(tmp_path / "on_gpus.py", script)
    settings = *TINY, "runtime.device=cuda", "model.backbone=tiny", "schedule.batch_size=8", "runtime.compile=on"
    options = "--data", faces, "--eval", pair_list, "--out", tmp_path / "run", "--set", *settings
    outputs = ranks(2, program, "train", "ms1mv0_triage", *options)
    assert_succeeded(outputs)
    assert "on 2 × cuda" in outputs[0][1]
    assert "eagerly" not in outputs[0][1]
    assert len(read_csv(tmp_path / "run/audit/samples.csv")) == 70

    outputs = ranks(2, program, "doctor")
    assert_succeeded(outputs)
    assert "2 processes agree through NCCL" in outputs[0][1]
    assert "ok       tuned steps" in outputs[0][1]


@pytest.mark.slow
def test_every_other_method(tmp_path):
    """Each method runs with its first head. The tests on one simulated GPU and on CPUs cover the other heads."""
    first_cases = {case.partition("-")[0]: case for case in reversed(CASES)}
    others = [case for case in first_cases.values() if case not in [*COUNTED, *UNUSUAL]]
    results = run(tmp_path, others)
    for case in others:
        assert_replays_and_never_waits(results, case)
