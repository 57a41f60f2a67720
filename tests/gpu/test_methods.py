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
