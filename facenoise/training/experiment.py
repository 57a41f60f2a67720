"""Opens a recipe's data, builds its method, trains it, and evaluates the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import nn

from facenoise.data.loading.loader import ImageLoader, explain_dead_workers
from facenoise.data.noise_types import noise_rates
from facenoise.devices import reuse_freed_memory
from facenoise.distributed import world_size
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.engine.feed import Feed
from facenoise.engine.health import diagnose
from facenoise.engine.loop import Trainer
from facenoise.errors import UserError, explain_memory
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.metrics import Verification, score
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.seeding import derive
from facenoise.training.build import build_feed, build_method, first_backbone, pick_loader
from facenoise.training.extending import keep_known_centres
from facenoise.training.run_data import open_run_data, through_records
from facenoise.training.run_folder import RunFolder
from facenoise.weights.checkpoint_files import list_checkpoints

_ACCURACY = "accuracy/"  # The name of each test accuracy in the history starts with this.
_CPU_BACKBONES = ("small", "tiny", "small32")
_MEMORY_CURE = (
    "With many classes, set head.sample_rate=0.1. Otherwise lower schedule.batch_size, raise "
    "schedule.accumulate, or choose a smaller model.backbone. Each of these changes needs a new run. To resume "
    "this run on GPUs, use more GPUs or set runtime.graph=false."
)


@contextmanager
def explain_faults() -> Iterator[None]:
    """Turn running out of memory, or the death of a loader process, into a `UserError` with the cure."""
    with explain_memory(_MEMORY_CURE), explain_dead_workers():
        yield


class Experiment:
    """A resolved recipe that is ready to train. The constructor checks the data and the method, and writes nothing.

    Attributes:
        summary: The recipe, the sizes of the data and the stages, as a dry run prints them.
        results: The result on each pair set in the latest evaluation.
        feeds: The feeds of "train", and of "validation" and "test" if the run has those sets. `run` builds them.
    """

    def __init__(self, recipe: Recipe, folder: RunFolder, device: torch.device) -> None:
        self.recipe = recipe
        self.folder = folder
        self.device = device
        self.loader_kind = pick_loader(recipe, device)
        self.run_data = open_run_data(recipe)
        train = self.run_data.train
        folder.check_data(train)
        self.method = build_method(
            recipe,
            train.labels,
            len(train.classes),
            device,
            fresh=not list_checkpoints(folder.checkpoints),
            has_validation=self.run_data.validation is not None,
        )
        if recipe.head.init and not list_checkpoints(folder.checkpoints):
            keep_known_centres(self.method, train, Path(recipe.head.init), are_faces=recipe.model.is_for_faces)
        self.summary = {
            "recipe": recipe.as_dict(),
            "data": {
                "images": len(train),
                "classes": len(train.classes),
                "validation_images": len(self.run_data.validation or ()),
                "benchmarks": [pair_set.name for pair_set in self.run_data.pair_sets],
            },
            "stages": [
                {"stage": stage, "epochs": len({round_.epoch for round_ in rounds if round_.loss})}
                for stage, rounds in groupby(self.method.plan(), lambda round_: round_.stage)
            ],
        }
        self.results: list[Verification] = []
        self.feeds: dict[str, Feed] = {}
        self._warn_if_meant_for_gpus()

    def _warn_if_meant_for_gpus(self) -> None:
        model = self.recipe.model
        if self.device.type != "cpu" or model.backbone in _CPU_BACKBONES or not isinstance(model.backbone, str):
            return
        suited = "the recipe cpu_triage" if model.is_for_faces else "--set model.backbone=small32"
        log.warning(
            f"This recipe is meant for GPUs. On a CPU, {model.backbone} at a batch of "
            f"{self.recipe.schedule.batch_size} is slow and needs much memory. Use {suited} instead."
        )

    def run(self) -> dict[str, Any]:
        """Train or resume, and return the content of metrics.json. The caller must have claimed the folder."""
        if self.recipe.data.source == "synthetic":
            packed = through_records(self.run_data.train, self.folder.path / "data")
            self.run_data = replace(self.run_data, train=packed)
        if self.device.type == "cpu":
            reuse_freed_memory()
        self._log_start()
        parts = {"train": self.run_data.train, "validation": self.run_data.validation, "test": self.run_data.test}
        self.feeds = feeds = {
            name: build_feed(data, self.recipe, self.device, self.loader_kind) for name, data in parts.items() if data
        }
        trainer = Trainer(self.method, self.recipe, self.folder, feeds["train"], feeds.get("validation"), self.evaluate)
        history = trainer.run()
        self.method.eval()
        # A run that was finished earlier is verified again, because --eval may have changed.
        figures = history[-1]["figures"] if self.results or "test" in feeds else self.evaluate()
        return self._metrics(history, figures)

    def _log_start(self) -> None:
        data = self.run_data.train
        where = f"{world_size()} × {self.device}" if world_size() > 1 else self.device
        precision = self.method.net.precision
        log.info(f"Training on {len(data):,} images of {len(data.classes):,} classes, on {where} in {precision}.")
        log.info("Loading with %s.", self.loader_kind.name)

    def evaluate(self) -> dict[str, float]:
        """Return the accuracy in percent on a classifier's test set, or on each pair set."""
        if test := self.feeds.get("test"):
            return {_ACCURACY + self.recipe.data.source: 100 * test.accuracy(self.method.predict)}
        self.results, accuracies = self._verify(self.method.net.backbone)
        return {_ACCURACY + name: accuracy for name, accuracy in accuracies.items()}

    def accuracy_before_training(self) -> dict[str, float]:
        """Return the initial backbone's accuracy on each pair set, or nothing if that backbone cannot be rebuilt."""
        if not self.run_data.pair_sets:
            return {}
        torch.manual_seed(derive(self.recipe.seed, "weights"))
        try:
            return self._verify(first_backbone(self.recipe.model).to(self.device))[1]
        except UserError:  # `model.init` has gone, or a deep untrained network overflows.
            return {}

    def _verify(self, backbone: nn.Module) -> tuple[list[Verification], dict[str, float]]:
        """Return the result on each pair set, and each accuracy by the pair set's name."""
        pair_sets = self.run_data.pair_sets
        results = [score(pair_set, embed_pair_set(TorchEmbedder(backbone), pair_set)) for pair_set in pair_sets]
        # An unbalanced set uses the balanced accuracy, since always giving the commoner answer would score well.
        return results, {
            result.name: result.accuracy if pair_set.same.mean() == 0.5 else result.balanced_accuracy
            for pair_set, result in zip(pair_sets, results, strict=True)
        }

    def _metrics(self, history: list[dict[str, Any]], figures: dict[str, float]) -> dict[str, Any]:
        method_noise = None
        if estimate := self.method.noise_estimate():
            method_noise = {**noise_rates(estimate.closed_rate, estimate.open_rate), "settled": estimate.settled}
        truth = self.run_data.truth
        accuracies = {name: value for name, value in figures.items() if name.startswith(_ACCURACY)}
        loaders = [feed.loader for feed in self.feeds.values() if isinstance(feed.loader, ImageLoader)]
        return {
            "finished": True,
            "folder": str(self.folder.path),
            **self.summary,
            "accuracy": {name.removeprefix(_ACCURACY): value for name, value in accuracies.items()},
            "verification": [result.as_dict() for result in self.results],
            "method_noise": method_noise,
            "estimated_noise": method_noise,  # `train` replaces this if it audits the labels.
            "injected_noise": truth.rates() if truth else None,
            "warning": diagnose(history, self.recipe, len(self.run_data.train.classes)),
            "skipped_images": sum(loader.bad.count for loader in loaders),
            "history": history,
        }
