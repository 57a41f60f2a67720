import json
import os
import random
import shutil
import signal

import faulty
import pytest
import torch
from helpers import TINY, final, latest, write
from launch import assert_succeeded, machines, ranks

import facenoise
from facenoise.engine.checkpoint import write_checkpoint
from facenoise.engine.stepper import Stepper
from facenoise.noise.whitening import whitened

KILLS = int(os.environ.get("FACENOISE_TEST_KILLS", 2))


def command(faces, out, *settings):
    return faulty.__file__, "train", "ms1mv0_extended_t3", "--data", faces, "--out", out, "--set", *TINY, *settings


@pytest.fixture(scope="module")
def unbroken(faces, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert_succeeded(ranks(2, *command(faces, out)))
    return final(out)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == expected[1]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("killed", "lost another process"),
        ("frozen", "Rank 1 has been silent"),
        ("worker", "A loader process died"),
        ("disk", "No space left on device"),
        ("nan", "no longer finite"),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_its_cause(faces, tmp_path, fault, cause):
    survivors = 1 if fault in ("killed", "frozen") else 2
    results = ranks(2, *command(faces, tmp_path, "runtime.workers=1"), FAULT=fault, wait_for=survivors)
    for code, output in results[:survivors]:
        assert code == 1, output
        assert cause in output
        assert "Traceback" not in output
    weights, history = final(tmp_path)
    assert len(history) == 1
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_sigterm_on_one_machine_saves_and_stops_all(faces, tmp_path, unbroken):
    results = ranks(2, *command(faces, tmp_path, "runtime.workers=1"), FAULT="sigterm")
    assert [code for code, _ in results] == [128 + signal.SIGTERM] * 2, results
    assert [latest(tmp_path)["state"][name] for name in ("round", "step")] == [1, 2]
    assert_succeeded(ranks(2, *command(faces, tmp_path)))
    assert_same(final(tmp_path), unbroken)


@pytest.mark.slow
def test_torchrun_restarts_two_machines_unaided(faces, tmp_path, unbroken):
    results = machines(2, *command(faces, tmp_path / "run"), restarts=2, FAULT="killed once", MARK=tmp_path / "mark")
    assert_succeeded(results)
    assert "(reweight): Resuming" in results[0][1]
    assert_same(final(tmp_path / "run"), unbroken)


def test_sigkill_at_random_moments(faces, tmp_path, unbroken):
    """Every second kill comes during a save. A run that ends before its kill is checked, and another run begins."""
    rng, kills, run = random.Random(0), 0, tmp_path / "run"
    arguments = command(faces, run, "runtime.checkpoint_minutes=0")
    while kills < KILLS:
        function, lines = (write_checkpoint, 60) if kills % 2 == 0 else rng.choice([(Stepper.step, 60), (whitened, 12)])
        results = ranks(2, *arguments, FAULT=f"{function.__name__}:{rng.randrange(1, lines)}", VICTIM=rng.randrange(2))
        if any(code == -signal.SIGKILL for code, _ in results):
            kills += 1
        else:
            assert_succeeded(results)
            assert_same(final(run), unbroken)
            shutil.rmtree(run)
    assert_succeeded(ranks(2, *arguments))
    assert_same(final(run), unbroken)
    assert len(list((run / "checkpoints").iterdir())) == 2


def test_a_bad_image_on_one_rank_is_a_counted_skip(faces, tmp_path):
    data = shutil.copytree(faces, tmp_path / "set")
    for name in list(data.glob("person_0006/*"))[5:]:
        name.unlink()
    write(data / "person_0006/zz.jpg", b"junk")
    next(data.glob("person_0006/0*")).unlink()  # 65 images: two batches of 32, and one over.
    assert_succeeded(ranks(2, *command(data, tmp_path / "run", "schedule.batch_size=32", "data.validation=0")))
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["data"]["images"], metrics["skipped_images"]) == (65, 1)


def test_verify_is_shared_out_and_printed_once(finished_run, pair_list):
    results = ranks(3, "-m", "facenoise", "verify", finished_run, pair_list, "--json")
    assert_succeeded(results)
    (found,), (expected,) = json.loads(results[0][1]), facenoise.verify(finished_run, pair_list)
    assert (found["accuracy"], found["auc"]) == (expected.accuracy, expected.auc)
    assert results[1][1] == results[2][1] == ""
