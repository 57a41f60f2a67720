"""Loading, scans and whole epochs, from a RecordIO file of synthetic faces."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import open_records, write_records
from facenoise.data.synthetic import synthetic_faces
from facenoise.engine.loop import Trainer
from facenoise.experiments.build import build_method
from facenoise.experiments.experiment import build_feed
from facenoise.experiments.run_folder import RunFolder
from facenoise.experiments.speed.meters import seconds
from facenoise.methods import ArcFace, ExtendedT, Triage
from facenoise.models.embedders import OnnxEmbedder, has_onnxruntime
from facenoise.models.onnx_export import export_backbone
from facenoise.recipe import Recipe

_EACH, _DRAWN = 8, 32
Row = dict[str, Any]


def synthetic_records(folder: Path, count: int) -> Dataset:
    """A few hundred pictures, repeated."""
    pictures = synthetic_faces(_DRAWN, _EACH, seed=0).images.read(np.arange(_DRAWN * _EACH))
    write_records(folder, ((pictures[i % len(pictures)], str(i // _EACH), str(i)) for i in range(count)))
    return open_records(folder / "train.rec")


class Unsaved(Trainer):
    """A real run saves every few minutes. In so short an epoch, saving would be most of the time."""

    def save(self) -> None:
        pass


def _trainer(recipe: Recipe, data: Dataset, classes: int, device: torch.device, folder: Path) -> Trainer:
    method = build_method(recipe, data.labels, classes, device)
    return Unsaved(method, recipe, RunFolder(folder), build_feed(data, recipe, device))


def epoch_rows(recipe: Recipe, data: Dataset, classes: int, device: torch.device, scratch: Path) -> Iterator[Row]:
    """Each method runs a first cycle to warm up and compile, and is timed on the next."""
    recipe, plain = replace(recipe, schedule=replace(recipe.schedule, epochs=5)), None
    # Extended T at its dearest: it estimates before every epoch, where a real run stops once that has settled.
    methods = {"ArcFace": (ArcFace(), 1), "Extended T-3": (ExtendedT(clusters=3, settle=0), 1), "Triage": (Triage(), 2)}
    for name, (method, cycle) in methods.items():
        trainer = _trainer(replace(recipe, method=method), data, classes, device, scratch / name)
        warm = 2 * cycle if device.type == "cuda" else 0  # A CPU has nothing to compile.
        trainer.rounds = trainer.rounds[1:][: max(warm, cycle)]
        timed = trainer.run()[-cycle:]
        rate = sum(r["steps"] for r in timed) * recipe.schedule.batch_size / sum(r["seconds"] for r in timed)
        plain = plain or rate
        yield {"name": f"epoch, {name}", "images_per_second": rate, "time_against_arcface": plain / rate}


def pass_rows(recipe: Recipe, data: Dataset, device: torch.device, scratch: Path) -> Iterator[Row]:
    trainer = _trainer(recipe, data, len(data.classes), device, scratch)
    net, feed = trainer.method.eval().net, trainer.train
    loading = seconds(lambda: deque(feed.batches(0, 0, 0), 0), device)
    yield {"name": "loading from records", "images_per_second": len(data) / loading}

    def scan() -> None:
        with trainer.scan(net.embed):
            pass

    with trainer.scan(net.embed, np.arange(recipe.schedule.batch_size)):  # To warm up.
        yield {"name": "scan", "images_per_second": len(data) / seconds(scan, device)}
    if has_onnxruntime():
        export_backbone(net.backbone, scratch / "model.onnx")
        embedder = OnnxEmbedder(scratch / "model.onnx", gpu=device.type == "cuda")
        images = torch.zeros(recipe.schedule.batch_size, 3, 112, 112)
        embedder.forward(images)
        yield {
            "name": "ONNX inference",
            "images_per_second": len(images) / seconds(lambda: embedder.forward(images), device, 2),
        }
