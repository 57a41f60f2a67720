"""Every method's GPU branches, on the simulated device."""

import gpu_runs
import pytest
from vector_runs import CASES

from facenoise.engine.graphs import EAGER_STEPS


@pytest.mark.parametrize("case", CASES)
def test_graphs_train_as_the_cpu_does_and_no_step_waits(case, tmp_path, gpu):
    steps, used_graphs = gpu_runs.compare(case, tmp_path, gpu)
    assert used_graphs
    ordinary = [step["events"] for step in steps if step["step"] > EAGER_STEPS + 1]
    assert {kind for events in ordinary for kind, _ in events} == {"replay"}


def test_fp16s_loss_scale_lives_in_the_graph(tmp_path, gpu):
    run = gpu_runs.trainer("ce-arcface", tmp_path, "cuda", precision="fp16")
    run.stepper.loss_scale.scale.fill_(2.0**40)  # This makes every step overflow, including the replayed steps.
    before = run.method.net.head.centres.detach().cpu()
    (state, _), steps = gpu_runs.watched_outcome(run, gpu)
    assert {kind for step in steps if step["step"] > EAGER_STEPS + 1 for kind, _ in step["events"]} == {"replay"}
    assert run.stepper.loss_scale.scale.item() == 2.0 ** (40 - 18)
    assert state["net.head.centres"].equal(before)
