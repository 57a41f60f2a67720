"""Times loading, scans and whole epochs, on a RecordIO file of synthetic faces."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import open_records, write_records
from facenoise.data.images import CROP
from facenoise.data.synthetic import synthetic_faces
from facenoise.embedding.onnx_embedder import OnnxEmbedder, has_onnxruntime
from facenoise.exporting.onnx_export import export_backbone
from facenoise.methods import ArcFace, ExtendedT, Triage
from facenoise.methods.extended_t import SCAN_INTERVAL
from facenoise.recipe import Recipe
from facenoise.speed.meters import seconds
from facenoise.speed.short_runs import Row, build_trainer

_IMAGES_EACH = 8
_PEOPLE_DRAWN = 32
_TRIAGE_INTERVAL = 2
# Each method is listed with its cycle: the number of epochs from one scan to the next. Extended T is timed at its most
# expensive. It estimates at every scan, whereas a real run stops once the estimate is final.
_METHODS = {
    "ArcFace": (ArcFace(), 1),
    "Extended T-3": (ExtendedT(clusters=3, settle=0), SCAN_INTERVAL),
    "Triage": (Triage(warmup=None, interval=_TRIAGE_INTERVAL), _TRIAGE_INTERVAL),
}


def synthetic_records(folder: Path, count: int) -> Dataset:
    """Write and open `count` records in the new `folder`. They repeat a few hundred synthetic pictures."""
    drawn = synthetic_faces(_PEOPLE_DRAWN, _IMAGES_EACH, seed=0)
    pictures = drawn.images.read(np.arange(len(drawn)))
    write_records(folder, ((pictures[i % len(pictures)], str(i // _IMAGES_EACH), str(i)) for i in range(count)))
    return open_records(folder / "train.rec")


def epoch_rows(recipe: Recipe, data: Dataset, classes: int, device: torch.device, scratch: Path) -> Iterator[Row]:
    """Yield the speed of whole epochs for each method. On a GPU, a first cycle warms up and compiles untimed."""
    recipe = replace(recipe, schedule=replace(recipe.schedule, epochs=5))
    cycles = 2 if device.type == "cuda" else 1
    rates = {}
    for name, (method, cycle) in _METHODS.items():
        trainer = build_trainer(replace(recipe, method=method), data, device, scratch / name, classes=classes)
        after_warm_up = trainer.rounds[1:]
        trainer.rounds = after_warm_up[: cycles * cycle]
        timed = trainer.run()[-cycle:]
        images = sum(record["steps"] for record in timed) * recipe.schedule.batch_size
        rates[name] = rate = images / sum(record["seconds"] for record in timed)
        yield {"name": f"epoch, {name}", "images_per_second": rate, "time_against_arcface": rates["ArcFace"] / rate}


def pass_rows(recipe: Recipe, data: Dataset, device: torch.device, scratch: Path) -> Iterator[Row]:
    """Yield the speed of loading alone, of a scan, and of the exported model."""
    trainer = build_trainer(recipe, data, device, scratch)
    net = trainer.method.eval().net
    batch_size = recipe.schedule.batch_size

    loading = seconds(lambda: deque(trainer.train.batches(0, 0, 0), maxlen=0), device)
    yield {"name": "loading from records", "images_per_second": len(data) / loading}

    def scan(ids: np.ndarray | None = None) -> None:
        with trainer.scan(net.embed, ids):
            pass

    scan(np.arange(batch_size))  # This call warms up, and is not timed.
    yield {"name": "scan", "images_per_second": len(data) / seconds(scan, device)}

    if has_onnxruntime():
        export_backbone(net.backbone, scratch / "model.onnx")
        embedder = OnnxEmbedder(scratch / "model.onnx", gpu=device.type == "cuda")
        images = torch.zeros(batch_size, 3, CROP, CROP)
        embedder.embed(images)  # This call warms up, and is not timed.
        inference = seconds(lambda: embedder.embed(images), device, times=2)
        yield {"name": "ONNX inference", "images_per_second": batch_size / inference}
