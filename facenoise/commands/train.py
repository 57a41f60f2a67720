import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from facenoise.data.dali import DaliLoader, has_dali
from facenoise.data.dataset import Dataset
from facenoise.data.loader import ImageLoader, explain_dead_workers
from facenoise.data.noise import noise_rates
from facenoise.devices import cores, pick_device
from facenoise.distributed import is_main, job, world_size
from facenoise.engine.build import build_method
from facenoise.engine.checkpoint import list_checkpoints
from facenoise.engine.feed import Feed
from facenoise.engine.loop import Trainer
from facenoise.engine.materials import Materials, gather, through_records
from facenoise.engine.onnx_export import export_backbone
from facenoise.engine.run_folder import RunFolder
from facenoise.errors import require
from facenoise.evaluation.embedders import TorchEmbedder
from facenoise.evaluation.metrics import Verification, score
from facenoise.files import StrPath, write_json
from facenoise.models.net import Net
from facenoise.models.small import Shrink
from facenoise.plugin import Method
from facenoise.progress import log
from facenoise.recipe import Recipe, Runtime, load_recipe
from facenoise.recipe.settings import apply_settings
from facenoise.report.run_report import write_report


def train(
    recipe: Recipe | StrPath,
    *,
    data: StrPath | None = None,
    eval: Sequence[StrPath] = (),
    out: StrPath | None = None,
    settings: Iterable[str] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train, verify, export and report in `out`, or carry on with the run there. Returns metrics.json's content.

    With `dry_run`, check everything, write nothing, and return the resolved `recipe`, `data` and `stages`.
    """
    folder = RunFolder(Path(out or Path("runs", "run" if isinstance(recipe, Recipe) else Path(recipe).stem)))
    recipe = _resolve(recipe, data, eval, settings)
    device = pick_device(recipe.runtime.device)
    with job(device):
        folder.check_recipe(recipe)
        loader = _pick_loader(recipe.runtime, device)
        materials = gather(recipe)
        given = materials.train
        folder.check_data(given)
        fresh = not list_checkpoints(folder.checkpoints)
        method = build_method(recipe, given.labels, len(given.classes), device, fresh=fresh)
        summary = {"recipe": recipe.as_dict(), "data": _describe(materials), "stages": _stages(method)}
        if dry_run:
            return summary

        with folder.claim(recipe, given), explain_dead_workers():
            if recipe.data.source == "synthetic":
                materials = replace(materials, train=through_records(given, folder.path / "data"))
            where = f"{world_size()} × {device}" if world_size() > 1 else device
            precision = "bf16" if method.net.bf16 else "fp32"
            log.info(f"Training on {len(given):,} images of {len(given.classes):,} classes, on {where} in {precision}.")
            log.info("Loading with %s.", loader.name)
            metrics, results = _run(method, recipe, folder, materials, loader, device)
            metrics = {"finished": True, "folder": str(folder.path), **summary, **metrics}
            if is_main():
                _publish(method, folder, materials, metrics, results)
    return metrics


def _publish(
    method: Method, folder: RunFolder, materials: Materials, metrics: dict[str, Any], results: list[Verification]
) -> None:
    write_json(folder.metrics, metrics)
    write_report(folder.report, metrics, results, materials.train, method.noise_estimate(), materials.truth)
    if not folder.onnx.exists():
        log.info("Exporting %s.", folder.onnx)
        export_backbone(method.net.backbone, folder.onnx)


def _resolve(
    recipe: Recipe | StrPath, data: StrPath | None, benchmarks: Sequence[StrPath], settings: Iterable[str]
) -> Recipe:
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if data:
        recipe = replace(recipe, data=replace(recipe.data, path=os.fspath(data)))
    if benchmarks:
        recipe = replace(recipe, eval=tuple(os.fspath(path) for path in benchmarks))
    return apply_settings(recipe, settings)


def _pick_loader(runtime: Runtime, device: torch.device) -> type[ImageLoader]:
    if runtime.loader == "auto":
        return DaliLoader if device.type == "cuda" and has_dali() else ImageLoader
    require(runtime.loader == "opencv" or has_dali(), "runtime.loader=dali needs DALI: pip install nvidia-dali-cuda130")
    return DaliLoader if runtime.loader == "dali" else ImageLoader


def _describe(materials: Materials) -> dict[str, Any]:
    return {
        "images": len(materials.train),
        "classes": len(materials.train.classes),
        "validation_images": len(materials.validation or ()),
        "benchmarks": [benchmark.name for benchmark in materials.benchmarks],
    }


def _stages(method: Method) -> list[dict[str, Any]]:
    by_stage = groupby(method.plan(), lambda round_: round_.stage)
    return [{"stage": stage, "epochs": len({round_.epoch for round_ in rounds})} for stage, rounds in by_stage]


def _run(
    method: Method,
    recipe: Recipe,
    folder: RunFolder,
    materials: Materials,
    loader: type[ImageLoader],
    device: torch.device,
) -> tuple[dict[str, Any], list[Verification]]:
    workers = recipe.runtime.workers
    if workers is None:
        workers = min(8, max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)) if device.type == "cuda" else 0
    loaders: list[ImageLoader] = []
    results: list[Verification] = []

    def feed(data: Dataset) -> Feed:
        loaders.append(loader(data.images, device, workers))
        labels = torch.from_numpy(data.labels).to(device, torch.long)
        shrink = Shrink(recipe.model.resolution)
        return Feed(loaders[-1], labels, recipe.schedule.batch_size, recipe.data.augment, shrink)

    def evaluate(net: Net) -> dict[str, float]:
        embedder = TorchEmbedder(net.backbone)
        results[:] = [score(benchmark, embedder.embed(benchmark)) for benchmark in materials.benchmarks]
        # Where most pairs are of one kind, always answering with that kind would look accurate.
        return {
            f"accuracy/{result.name}": result.accuracy if benchmark.same.mean() == 0.5 else result.balanced_accuracy
            for benchmark, result in zip(materials.benchmarks, results, strict=True)
        }

    validation = feed(materials.validation) if materials.validation else None
    history = Trainer(method, recipe, folder, feed(materials.train), validation, evaluate).run()
    if not results:  # The run was finished already.
        evaluate(method.net)
    estimate = method.noise_estimate()
    metrics = {
        "verification": [result.as_dict() for result in results],
        "estimated_noise": estimate
        and {**noise_rates(estimate.closed_rate, estimate.open_rate), "settled": estimate.settled},
        "injected_noise": materials.truth and materials.truth.rates(),
        "skipped_images": sum(used.bad.count for used in loaders),
        "history": history,
    }
    return metrics, results
