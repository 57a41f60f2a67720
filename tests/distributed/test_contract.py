"""Every method, with every kind of head, does the same on 2 and 3 processes as on 1."""

import shutil
from itertools import product

import pytest
import torch
import vector_runs
from launch import assert_succeeded, ranks

from facenoise.engine.checkpoint import load_checkpoint
from facenoise.weights.checkpoint_files import list_checkpoints, read_state

pytestmark = pytest.mark.slow
CASES = list(vector_runs.CASES)
# Three processes are slow on two cores, so only the cases with the most sharded state also resume on them.
RESUMED = [(case, "2 then 1") for case in CASES] + [
    (case, "2 then 3") for case in CASES if case.startswith(("extended_t3", "t_revision", "triage", "sub_center"))
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Run on 1, 2 and 3 processes. Also resume the 2-process runs from mid-epoch, on 1 and on 3 processes."""
    root = tmp_path_factory.mktemp("contract")
    for count, case in product("123", CASES):
        (root / count / case).mkdir(parents=True)
    assert_succeeded(ranks(2, vector_runs.__file__, root / "2"))
    for case, resumed in RESUMED:
        midway = next(c for c in checkpoints(root / "2", case) if position(c) >= (2, 2) and position(c)[1])
        shutil.copytree(midway, root / resumed / case / "checkpoints" / midway.name)
    assert_succeeded(ranks(3, vector_runs.__file__, root / "3", root / "2 then 3"))
    for name in ("1", "2 then 1"):
        vector_runs.run_all(root / name)
    return root


def checkpoints(root, case):
    return list_checkpoints(root / case / "checkpoints")


def position(checkpoint):
    state = read_state(checkpoint)["state"]
    return state["round"], state["step"]


def numbers(checkpoint):
    """Return the weights and matrices, the optimiser's state (which reflects the gradients), and the losses."""
    content = load_checkpoint(checkpoint)
    state = content["state"]
    return {
        "method": content["method"],
        "optimiser": {name: saved["state"] for name, saved in content["optimisers"].items()},
        "best": (state["best"] or {}).get("weights", {}),
        "totals": state["totals"],
        "figures": [record["figures"] for record in state["history"]],
    }


def assert_alike(ours, expected, error):
    """Compare relative to a tensor's largest entry, because its small entries are differences of large terms."""
    if isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        for key in expected:
            assert_alike(ours[key], expected[key], error)
        return
    is_float = torch.is_tensor(expected) and expected.is_floating_point() and expected.numel()
    size = max(float(expected.abs().max()), 1) if is_float else 1
    torch.testing.assert_close(ours, expected, rtol=error, atol=error * size)


@pytest.mark.parametrize("count", ["2", "3"])
@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_one_process_at_every_step(runs, case, count):
    one, many = checkpoints(runs / "1", case), checkpoints(runs / count, case)
    assert read_state(many[0])["shards"] == int(count)
    assert_alike(numbers(many[0]), numbers(one[0]), 1e-5)
    for ours, expected in zip(many, one, strict=True):
        assert_alike(numbers(ours), numbers(expected), 2e-3)


@pytest.mark.parametrize(("case", "resumed"), RESUMED)
def test_resuming_on_another_number_of_processes(runs, case, resumed):
    saved, saved_again, *_, last = checkpoints(runs / resumed, case)
    assert (read_state(saved)["shards"], read_state(saved_again)["shards"]) == (2, int(resumed[-1]))
    assert position(saved_again) == position(saved)
    torch.testing.assert_close(numbers(saved_again), numbers(saved), rtol=0, atol=0)
    # Only the same remaining samples, in the same order, lead to the same end.
    assert_alike(numbers(last), numbers(checkpoints(runs / "2", case)[-1]), 2e-3)


def test_a_rank_holds_and_loads_only_its_share(runs):
    one, three = (torch.load(runs / count / "extended_t3-arcface.pt") for count in "13")
    assert (one["classes"], three["classes"]) == (11, 3)
    assert three["samples"] < one["samples"] / 3
