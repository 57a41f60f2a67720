import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import TINY, picture, write

import facenoise
from facenoise.caching import cache_folder
from facenoise.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["facenoise", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


def test_verify_prints_only_json(run, finished_run, pair_list, tmp_path):
    code, out, _ = run("verify", finished_run, pair_list, pair_list, "--json", "--roc", "roc.png")
    first, second = json.loads(out)
    assert (code, first["name"], second["name"], first["pairs"]) == (0, "toy", "toy_2", 40)
    assert first.keys() >= {"accuracy", "std", "threshold", "auc", "tar_at_far"}
    assert (tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")
    assert f"{first['accuracy']:.3f} ± " in run("verify", finished_run, pair_list)[1]


def test_a_dry_run_takes_several_values_and_writes_nothing(run, faces, pair_list, tmp_path):
    options = ["--eval", pair_list, pair_list, "--data", faces, "--dry-run"]
    code, out, _ = run("train", "--set", "seed=4", "schedule.epochs=10", "ms1mv0_extended_t3", *options)
    assert code == 0
    for expected in ("seed = 4", "Benchmarks: toy, toy_2", "warm-up 2, reweight 8, revise 1"):
        assert expected in out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train dmo", "Did you mean 'demo'?"),
        ("train ms1mv0_arcface", "Add --data PATH"),
        ("train ms1mv0_arcface --data [red]nowhere", "[red]nowhere does not exist"),
        ("train demo --data .", "draws its own faces"),
        ("inspect .", "neither a .rec file nor folders of images"),
        ("cache --clear --kind crop", "Did you mean 'crops'?"),
        ("verify . nowhere", "nowhere does not exist"),
        ("export nowhere -o m.onnx", "nowhere does not exist"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, arguments, message):
    code, out, err = run(*arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["inspect photo.jpg", "pack photo.jpg out", "pack photo.jpg out.bin"])
def test_a_single_image_is_not_mistaken_for_a_list(run, tmp_path, command):
    write(tmp_path / "photo.jpg", picture())
    code, _, err = run(*command.split())
    assert code == 1
    assert "photo.jpg is a single image" in err
    assert "give a folder" in err


def test_the_help_starts_with_the_audit(run):
    code, out, _ = run("--help")
    assert code == 0
    assert out.index("audit") < out.index("train demo") < out.index("Find and fix") < out.index("Prepare data")


def test_a_count_of_one_gets_a_singular(run, faces, tmp_path):
    write(tmp_path / "set/ann/1.jpg", next(faces.glob("*/*.jpg")).read_bytes())
    assert run("inspect", "set")[1].startswith("1 image of 1 class\n")
    assert run("pack", "set", "out")[1] == "Wrote out: 1 image, 1 class.\n"


def test_the_cache_is_shown_and_cleared(run):
    write(cache_folder() / "trials" / ("0" * 64), bytes(2000))
    assert json.loads(run("cache", "--json")[1])["kinds"]["trials"] == {"entries": 1, "bytes": 2000, "in_use": 0}
    assert "Freed 2.0 kB" in run("cache", "--clear")[1]
    assert "holds 0 bytes" in run("cache")[1]


def test_the_inspect_script_runs_without_importing_torch(faces):
    command = [sys.executable, "-X", "importtime", ROOT / "data_prep/inspect_data.py", faces, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["images"] == 70
    assert " torch\n" not in done.stderr


def test_names_stay_text_in_the_report(faces, tmp_path, monkeypatch):
    monkeypatch.setattr("facenoise.training.finishing.export_backbone", lambda *_: 0.0)
    data = shutil.copytree(faces, tmp_path / "set")
    for folder in list(data.iterdir()):
        folder.rename(data / f'<script>"{folder.name}')
    facenoise.train("ms1mv0_extended_t", data=data, out=tmp_path / "run", settings=TINY)
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;&#34;person" in page
    assert "<script" not in page


def test_a_wheel_holds_every_module_recipe_and_template(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, source],
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for folder, installed in (("facenoise", "facenoise"), ("recipes", "facenoise/recipes")):
        files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".jinja")]
        assert [f for f in files if not (tmp_path / "site" / installed / f.relative_to(ROOT / folder)).exists()] == []
    code = "import facenoise; print(facenoise.load_recipe('demo').method.clusters, facenoise.__file__)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True)
    assert done.stdout.startswith(f"3 {tmp_path}")
