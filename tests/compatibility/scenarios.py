"""What a user does with the stored files, through public names only.

write_fixtures.py runs these under the release and stores the results. The tests run them again under today's code.
All paths are relative to the unpacked archive, which must be the working directory.
"""

import io
import json
import logging
import re
import runpy
import tarfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import facenoise

STORE = Path(__file__).resolve().parent / "format-1"
ARCHIVE = STORE / "files.tar.xz"
RESULTS = STORE / "results.json"
INTERFACE = STORE.with_name("interface.json")
FORMAT_2_ARCHIVE = STORE.with_name("format-2") / ARCHIVE.name
FORMAT_2_RESULTS = STORE.with_name("format-2") / RESULTS.name
FORMAT_2_RUNS = ("arcface", "extended_t3", "triage", "evidentialmix")

RECIPES = {
    "arcface": "ms1mv0_arcface",
    "extended_t3": "ms1mv0_extended_t3",
    "triage": "ms1mv0_triage",
    "evidentialmix": "ms1mv0_evidentialmix",
    "stateful": str(STORE / "recipes/stateful.py"),
}
EXAMPLES = ("focal", "own_recipe", "stateful")
SETTINGS = [
    "model.backbone=tiny",
    "model.embedding_size=16",
    "model.dropout=0.1",
    "head.scale=16",
    "head.margin=0.2",
    "schedule.epochs=12",
    "schedule.batch_size=32",
    "schedule.lr=0.05",
    "schedule.milestones=0.75",
    "data.validation=0.1",
    "data.augment.shift=0.03",
    "runtime.device=cpu",
    "runtime.precision=fp32",
    "runtime.compile=off",
    "runtime.eval_every=6",
]
# Two large steps an epoch at a low rate, so that rounding has no time to grow.
SHORT_SETTINGS = [*SETTINGS, "schedule.epochs=2", "schedule.batch_size=64", "schedule.lr=0.001"]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write_json(path, content):
    """Write indented JSON, but with each innermost list on one line."""
    indented = json.dumps(content, indent=1)
    compact = re.sub(r"\[\n[^\[\]{}]*\]", lambda found: json.dumps(json.loads(found[0])), indented)
    path.write_text(compact + "\n", encoding="utf-8")


def read_files(folder):
    """Return the bytes of every file below `folder`, by relative path."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unpack(folder, path=ARCHIVE):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")


def command_line(*arguments):
    """Return what `python -m facenoise ARGUMENTS` prints. It runs in this process, to save importing torch."""
    printed = io.StringIO()
    logger = logging.getLogger("facenoise")
    level = logger.level
    with patch("sys.argv", ["facenoise", *arguments]), patch.object(logger, "handlers", []), redirect_stdout(printed):
        try:
            runpy.run_module("facenoise", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"facenoise {' '.join(arguments)} exited with {stop.code}"
        finally:
            logger.setLevel(level)
    return printed.getvalue()


def state_file(run):
    return max(Path(run).glob("checkpoints/[0-9]*/state.pt"))


def read_checkpoint(run):
    return torch.load(state_file(run), weights_only=True)


def method_tensors(run):
    """Return the tensors that the method keeps besides its networks, by name."""
    state = read_checkpoint(run)["method"]
    return {name: tensor for name, tensor in state.items() if ".backbone." not in name and ".head." not in name}


def train(name, run):
    return facenoise.train(RECIPES[name], data="faces", eval=["pairs.bin"], out=run, settings=SETTINGS)


def carry_on(name, run):
    """Runs a stored run's command again. An empty model.onnx stands in for the export, which takes seconds."""
    Path(run, "model.onnx").touch()
    return train(name, run)


def train_example(name, *settings):
    """Returns the metrics of a new, short run of one of the stored recipe files."""
    recipe = STORE / f"recipes/{name}.py"
    run = f"examples/{name}"
    command_line("train", str(recipe), "--data", "faces", "--out", run, "--set", *SHORT_SETTINGS, *settings)
    return read_json(f"{run}/metrics.json")


def rounds_of(metrics):
    """Return each round's position and figures, but no accuracy, which jumps when an image crosses a threshold."""
    rounds = []
    for record in metrics["history"]:
        figures = record["figures"]
        smooth = {name: figures[name] for name in figures if not name.startswith(("accuracy/", "validation"))}
        rounds.append({"stage": record["stage"], "epoch": record["epoch"], "steps": record["steps"], **smooth})
    return rounds


def verify(model):
    [result] = json.loads(command_line("verify", str(model), "pairs.bin", "--json"))
    return result


def probe_images():
    """Return (2, 3, 112, 112) smooth patterns in [-1, 1]."""
    ramp = np.linspace(0, 1, 112)
    frequencies = np.arange(3, 9).reshape(2, 3, 1, 1)
    return (np.sin(frequencies * ramp) * np.cos(frequencies * ramp[:, None])).astype(np.float32)


def exported_embeddings(run):
    """Exports the run, and returns the file's embeddings of `probe_images`."""
    from onnx.reference import ReferenceEvaluator  # onnxruntime is optional.

    file = f"{run}.onnx"
    facenoise.export(run, file)
    [embeddings] = ReferenceEvaluator(file).run(["embeddings"], {"images": probe_images()})
    return embeddings.tolist()


def clean(destination):
    return facenoise.pack("faces", destination, audit="audit", drop_duplicates=True)


def changes_of(destination, **options):
    """Packs the faces, and returns the lines of changes.csv."""
    facenoise.pack("faces", destination, **options)
    return Path(destination, "changes.csv").read_text(encoding="utf-8").splitlines()


def compare():
    return facenoise.compare(
        "ms1mv0_arcface",
        "ms1mv0_gce",
        out="comparison",
        seeds=1,
        grid=["head.margin=0.3"],
        data="cleaned",
        eval=["pairs.bin"],
        settings=[setting for setting in SHORT_SETTINGS if not setting.startswith("head.margin")],
    )


def comparison_run(recipe):
    return Path("comparison/runs", recipe, "head.margin=0.3/seed-0")


def align(destination="aligned"):
    return facenoise.align("photos", destination, landmarks="landmarks.csv")


def import_photos(destination="imported"):
    return facenoise.import_vggface2("photos", destination, landmarks="landmarks.csv")
