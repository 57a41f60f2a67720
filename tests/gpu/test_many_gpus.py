"""Two processes, each with a simulated GPU. gloo stands in for NCCL."""

import json

import gpu_runs
import pytest
from launch import assert_succeeded, ranks
from vector_runs import CASES

from facenoise.engine.graphs import EAGER_STEPS

COUNTED = {"ce-arcface": 5, "ce-sampled": 5, "extended_t3-arcface": 7, "triage-arcface": 7}
# Two networks, one backbone under two heads, and a backbone that is called twice in a step.
UNUSUAL = ["co_teaching-arcface", "sub_center-arcface", "dividemix-linear"]


def run(folder, cases):
    """The script asserts that each case ends as it does on two CPU processes, with no graph."""
    assert_succeeded(ranks(2, gpu_runs.__file__, folder, *cases))
    return json.loads((folder / "steps.json").read_text())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(tmp_path_factory.mktemp("two gpus"), [*COUNTED, *UNUSUAL])


def ordinary(results, case):
    """The events of each step that comes after the graphs' capture."""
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


@pytest.mark.slow
def test_every_other_method(tmp_path):
    others = [case for case in CASES if case not in [*COUNTED, *UNUSUAL]]
    results = run(tmp_path, others)
    for case in others:
        assert_replays_and_never_waits(results, case)
