"""A recipe, made ready to run: its data, its method, and how both are measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from facenoise.data.dataset import Dataset
from facenoise.data.loading.dali import DaliLoader, has_dali
from facenoise.data.loading.loader import ImageLoader, default_workers, explain_dead_workers
from facenoise.data.loading.memory import MemoryLoader
from facenoise.data.noise_types import noise_rates
from facenoise.devices import reuse_freed_memory
from facenoise.distributed import world_size
from facenoise.engine.feed import Feed
from facenoise.engine.loop import Trainer
from facenoise.errors import explain_memory, require
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.metrics import Verification, score
from facenoise.experiments.build import build_method
from facenoise.experiments.run_data import gather, through_records
from facenoise.experiments.run_folder import RunFolder
from facenoise.models.checkpoint_files import list_checkpoints
from facenoise.models.embedders import TorchEmbedder
from facenoise.models.small import Shrink
from facenoise.progress import log
from facenoise.recipe import Recipe

_MEMORY_CURE = (
    "With many classes, set head.sample_rate=0.1. Otherwise lower schedule.batch_size, or choose a smaller "
    "model.backbone; each starts a new run. To resume this one, use more GPUs, or set runtime.graph=false."
)


@contextmanager
def explain_faults() -> Iterator[None]:
    """Gives a run that fails for want of memory, or of a loader process, one message with the cure."""
    with explain_memory(_MEMORY_CURE), explain_dead_workers():
        yield


def pick_loader(recipe: Recipe, device: torch.device) -> type[ImageLoader]:
    name = "memory" if recipe.data.is_cifar else recipe.runtime.loader
    if name == "auto":
        return DaliLoader if device.type == "cuda" and has_dali() else ImageLoader
    require(name != "dali" or has_dali(), "runtime.loader=dali needs DALI: pip install nvidia-dali-cuda130")
    return {"dali": DaliLoader, "opencv": ImageLoader, "memory": MemoryLoader}[name]


def build_feed(data: Dataset, recipe: Recipe, device: torch.device) -> Feed:
    kind, shrink = pick_loader(recipe, device), Shrink(recipe.model.resolution)
    workers = default_workers(device) if recipe.runtime.workers is None else recipe.runtime.workers
    loader = MemoryLoader(data.images, device, shrink) if kind is MemoryLoader else kind(data.images, device, workers)
    labels = torch.from_numpy(data.labels).to(device, torch.long)
    return Feed(loader, labels, recipe.schedule.batch_size, recipe.data.augment, shrink)


class Experiment:
    """Building one checks everything and writes nothing."""

    def __init__(self, recipe: Recipe, folder: RunFolder, device: torch.device) -> None:
        folder.check_recipe(recipe)
        self.recipe, self.folder, self.device = recipe, folder, device
        self.loader_name = pick_loader(recipe, device).name
        self.run_data = run_data = gather(recipe)
        folder.check_data(given := run_data.train)
        fresh, validates = not list_checkpoints(folder.checkpoints), run_data.validation is not None
        self.method = build_method(
            recipe, given.labels, len(given.classes), device, fresh=fresh, has_validation=validates
        )
        self.summary = {"recipe": recipe.as_dict(), "data": self._describe_data(), "stages": self._describe_stages()}
        self.results: list[Verification] = []
        self.feeds: dict[str, Feed] = {}

    def _describe_data(self) -> dict[str, Any]:
        return {
            "images": len(self.run_data.train),
            "classes": len(self.run_data.train.classes),
            "validation_images": len(self.run_data.validation or ()),
            "benchmarks": [benchmark.name for benchmark in self.run_data.benchmarks],
        }

    def _describe_stages(self) -> list[dict[str, Any]]:
        by_stage = groupby(self.method.plan(), lambda round_: round_.stage)
        return [{"stage": name, "epochs": len({r.epoch for r in rounds if r.loss})} for name, rounds in by_stage]

    def run(self) -> dict[str, Any]:
        """Call it with the folder claimed. Returns what metrics.json will hold."""
        recipe, given = self.recipe, self.run_data.train
        if recipe.data.source == "synthetic":
            self.run_data = replace(self.run_data, train=through_records(given, self.folder.path / "data"))
        if self.device.type == "cpu":
            reuse_freed_memory()
        where = f"{world_size()} × {self.device}" if world_size() > 1 else self.device
        precision = "bf16" if self.method.net.bf16 else "fp32"
        log.info(f"Training on {len(given):,} images of {len(given.classes):,} classes, on {where} in {precision}.")
        log.info("Loading with %s.", self.loader_name)
        parts = {name: getattr(self.run_data, name) for name in ("train", "validation", "test")}
        self.feeds = feeds = {name: build_feed(data, recipe, self.device) for name, data in parts.items() if data}
        history = Trainer(
            self.method, recipe, self.folder, feeds["train"], feeds.get("validation"), self.evaluate
        ).run()
        self.method.eval()
        final = history[-1]["figures"] if self.results or "test" in feeds else self.evaluate()  # Finished earlier.
        estimate, truth = self.method.noise_estimate(), self.run_data.truth
        return {
            "finished": True,
            "folder": str(self.folder.path),
            **self.summary,
            "accuracy": {
                name.removeprefix("accuracy/"): v for name, v in final.items() if name.startswith("accuracy/")
            },
            "verification": [result.as_dict() for result in self.results],
            "estimated_noise": estimate
            and {**noise_rates(estimate.closed_rate, estimate.open_rate), "settled": estimate.settled},
            "injected_noise": truth and truth.rates(),
            "skipped_images": sum(
                feed.loader.bad.count for feed in feeds.values() if isinstance(feed.loader, ImageLoader)
            ),
            "history": history,
        }

    def evaluate(self) -> dict[str, float]:
        if test := self.feeds.get("test"):
            return {f"accuracy/{self.recipe.data.source}": 100 * test.accuracy(self.method.predict)}
        embedder, benchmarks = TorchEmbedder(self.method.net.backbone), self.run_data.benchmarks
        self.results = [score(benchmark, embed_pair_set(embedder, benchmark)) for benchmark in benchmarks]
        # Where most pairs are of one kind, always answering with that kind would look accurate.
        return {
            f"accuracy/{result.name}": result.accuracy if benchmark.same.mean() == 0.5 else result.balanced_accuracy
            for benchmark, result in zip(benchmarks, self.results, strict=True)
        }
