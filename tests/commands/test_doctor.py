import json
import subprocess
import sys

import pytest
from helpers import write
from launch import assert_succeeded, ranks

import facenoise
from facenoise import packages
from facenoise.cli import main
from facenoise.data.loading.dali import DaliDecoder, has_dali
from facenoise.devices import CPU
from facenoise.machine_check import machine, training
from facenoise.machine_check.findings import Finding, merge


def statuses(rows):
    return {row["name"]: row["status"] for row in rows}


def rows_in(output):
    return json.loads(output[output.index("[\n") :])


@pytest.fixture
def machine_only(monkeypatch):
    monkeypatch.setattr("facenoise.commands.doctor.quick_checks", lambda _: [])


def test_version():
    done = subprocess.run([sys.executable, "-m", "facenoise", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"facenoise {facenoise.__version__}\n"


def test_a_sound_machine():
    rows = facenoise.doctor()
    assert all(list(row) == ["name", "status", "detail"] and row["detail"].endswith(".") for row in rows)
    expected = dict.fromkeys(["versions", "builds", "compiler", "onnxruntime", "tuned steps"], "ok")
    assert statuses(rows).items() >= (expected | {"collectives": "skipped"}).items()
    assert "failed" not in statuses(rows).values()


@pytest.mark.skipif(not has_dali(), reason="needs DALI")
def test_a_failure_is_one_row_and_a_non_zero_exit(machine_only, monkeypatch, capsys):
    decode = DaliDecoder.__call__
    monkeypatch.setattr(DaliDecoder, "__call__", lambda *arguments: decode(*arguments).flip(3))  # BGR
    monkeypatch.setattr(machine, "OnnxEmbedder", lambda *_, **__: __import__("a_missing_library"))
    monkeypatch.setattr(sys, "argv", ["facenoise", "doctor", "--json"])
    with pytest.raises(SystemExit) as stopped:
        main()
    failed = {row["name"]: row["detail"] for row in json.loads(capsys.readouterr().out) if row["status"] == "failed"}
    assert (stopped.value.code, list(failed)) == (1, ["DALI", "onnxruntime"])
    assert failed["DALI"].endswith("Set runtime.loader=opencv.")
    assert "No module named 'a_missing_library'. Install the package again" in failed["onnxruntime"]


def test_clashing_builds_and_a_missing_compiler_are_warnings(machine_only, monkeypatch):
    monkeypatch.setitem(packages.BUILDS, "onnxruntime", ("onnxruntime", "onnx"))
    monkeypatch.setattr(machine, "can_build", lambda: False)
    warnings = {row["name"]: row["detail"] for row in facenoise.doctor() if row["status"] == "warning"}
    assert list(warnings) == ["builds", "compiler"]
    assert "onnxruntime and onnx overwrite each other. Uninstall" in warnings["builds"]


def test_the_worst_rank_is_the_one_reported():
    fine = Finding("ok", "Fine.")
    merged = merge([{"a": fine, "b": fine, "GPU 0": fine}, {"a": fine, "b": Finding("failed", "Bad."), "GPU 1": fine}])
    assert merged == {"a": fine, "b": ("failed", "Rank 1: Bad."), "GPU 0": fine, "GPU 1": fine}


def test_the_resume_check_can_fail(tmp_path, monkeypatch):
    assert training._resume(CPU, tmp_path / "sound").status == "ok"
    monkeypatch.setattr("facenoise.engine.stepper.Stepper.restore", lambda *_: None)
    assert training._resume(CPU, tmp_path / "no momentum").status == "failed"


@pytest.mark.slow
def test_full_alone(monkeypatch):
    # Batch norm over only two images would turn bf16's rounding errors into changes of sign.
    monkeypatch.setitem(training._SPEED_SIZES, "cpu", (8, 50))
    monkeypatch.setattr(training, "method_recipes", lambda: ["ms1mv0_triage"])
    found = statuses(facenoise.doctor(full=True))
    wanted = ["method ms1mv0_triage", "stop and resume", "speed: training step", "speed: epoch, Triage", "speed: scan"]
    assert [found[name] for name in wanted] == ["ok"] * len(wanted)


@pytest.mark.slow
def test_full_on_two_processes(tmp_path):
    """This uses a sample of the recipes. `benchmark --check` runs them all, and test_contract.py runs every method."""
    script = """
from facenoise.cli import main
from facenoise.machine_check import training

sample = training.method_recipes()[::5]
training.method_recipes = lambda: sample
main()
"""
    results = ranks(2, write(tmp_path / "sampled.py", script), "doctor", "--full", "--json")
    assert_succeeded(results)
    found = statuses(rows_in(results[0][1]))
    assert [found[name] for name in ("collectives", "tuned steps", "stop and resume")] == ["ok"] * 3
    assert [status for name, status in found.items() if name.startswith("method")] == ["ok"] * 8
    assert results[1][1] == ""


def test_processes_that_cannot_connect_are_told_what_to_set():
    (code, output), _ = ranks(2, "-m", "facenoise", "doctor", "--json", GLOO_SOCKET_IFNAME="absent0")
    *_, last = rows_in(output)
    assert (code, last["status"]) == (1, "failed")
    assert "set GLOO_SOCKET_IFNAME to the network interface that joins them. This machine has: lo" in last["detail"]


def test_collectives_that_hang_end_the_doctor_with_a_cure(tmp_path):
    script = """
import time
from facenoise.cli import main
from facenoise.commands import doctor
from facenoise.machine_check import training

doctor.machine_checks = lambda *_: []
training._HANG_SECONDS = 0.5
training.start_sum = lambda _: time.sleep(600)
main("doctor", "--json")
"""
    results = ranks(2, write(tmp_path / "hung.py", script))
    assert [code for code, _ in results] == [1, 1]
    (row,) = rows_in(results[0][1])
    assert (row["name"], row["status"]) == ("job", "failed")
    assert row["detail"].startswith("The collectives have hung for 0.5 s")
