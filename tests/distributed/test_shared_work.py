import json

import pytest
import torch
import two_ranks
from helpers import TINY, read_csv
from launch import assert_succeeded, ranks

import facenoise
from facenoise.engine import segments
from facenoise.recipe import Model


def test_gradient_buckets_and_the_shared_search():
    assert_succeeded(ranks(2, two_ranks.__file__))


@pytest.mark.parametrize(("backbone", "count"), [("mobilefacenet", 4), ("iresnet18", 3), ("tiny", 2)])
def test_segments_in_turn_are_the_backbone(monkeypatch, backbone, count):
    monkeypatch.setattr(segments, "world_size", lambda: 2)
    whole = Model(backbone=backbone).build().eval()
    parts = segments.split_backbone(whole)
    images = torch.randn(1, 3, 112, 112)
    assert len(parts) == count
    assert torch.equal(torch.nn.Sequential(*parts)(images), whole(images))


def verdicts(folder):
    return [row[:4] for row in read_csv(folder / "samples.csv").values()]


def test_an_audit_on_three_processes_is_that_of_one(finished_run, faces, tmp_path, monkeypatch):
    arguments = "audit", faces, "--model", finished_run, "--out", tmp_path / "three", "--json"
    results = ranks(3, "-m", "facenoise", *arguments)
    assert_succeeded(results)
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path / "cache"))  # Otherwise nothing would be embedded.
    expected = facenoise.audit(faces, model=finished_run, out=tmp_path / "one")
    found = json.loads(results[0][1][results[0][1].index("{") :])
    assert found == expected | {"overlap": pytest.approx(expected["overlap"], abs=1e-3)}
    assert verdicts(tmp_path / "three") == verdicts(tmp_path / "one")
    assert results[1][1] == results[2][1] == ""


def test_the_audit_function_stays_alone_unless_asked(finished_run, faces, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert facenoise.audit(faces, model=finished_run, out=tmp_path / "audit")["images"] == 70


@pytest.mark.slow
def test_a_run_on_two_processes_leaves_its_audit(faces, tmp_path):
    arguments = "train", "ms1mv0_triage", "--data", faces, "--out", tmp_path, "--set", *TINY
    assert_succeeded(ranks(2, "-m", "facenoise", *arguments))
    assert len(verdicts(tmp_path / "audit")) == 70
