"""Opens a recipe's data, builds its method, trains it, and evaluates the result."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.data.dataset import Dataset
from facenoise.data.loading.loader import ImageLoader, explain_dead_workers
from facenoise.data.noise_types import noise_rates
from facenoise.devices import reuse_freed_memory
from facenoise.distributed import world_size
from facenoise.embedding.embedded_set import Embedder, embed_batches
from facenoise.embedding.embedders import ImageEmbedder, TorchEmbedder
from facenoise.embedding.opening import open_embedder
from facenoise.engine.feed import Feed
from facenoise.engine.health import diagnose
from facenoise.engine.loop import Trainer
from facenoise.engine.teacher import Teacher
from facenoise.errors import UserError, explain_memory, require
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.metrics import Verification, score
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.seeding import derive
from facenoise.training.build import build_feed, build_method, pick_loader
from facenoise.training.extending import keep_known_centres
from facenoise.training.run_data import open_run_data, through_records
from facenoise.training.run_folder import RunFolder
from facenoise.training.starting import Backbones
from facenoise.weights.checkpoint_files import list_checkpoints

_ACCURACY = "accuracy/"  # The name of each test accuracy in the history starts with this.
_CPU_BACKBONES = ("small", "tiny", "small32")
_LARGEST_CPU_BATCH = 64  # Fine-tuning with a batch up to this size suits a CPU.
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
        teacher: The recipe's teacher as an embedder. It is None if there is none, or if another rank holds its .npz.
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
        self.backbones = Backbones(recipe.model, lambda: train, folder.checkpoints)
        self.teacher = self._open_teacher()
        self.method = build_method(
            recipe,
            train.labels,
            len(train.classes),
            device,
            backbones=self.backbones,
            has_validation=self.run_data.validation is not None,
            teacher_size=self._teacher_size(),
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

    def _open_teacher(self) -> Embedder:
        teacher = self.recipe.model.teacher
        if not teacher:
            return None
        require(
            self.recipe.method.takes_teacher,
            f"{type(self.recipe.method).__name__} takes no model.teacher. ArcFace, Triage, Extended T and "
            "EvidentialMix do.",
        )
        how = "To override this, give the teacher as an .npz from `facenoise embed`."
        return open_embedder(teacher, self.device, lambda: self.run_data.train, how_to_override=how)

    def _teacher_size(self) -> int:
        """Return the size of the teacher's embeddings, or 0 if the run has no teacher."""
        if not self.recipe.model.teacher:
            return 0
        if isinstance(self.teacher, ImageEmbedder):
            return self.teacher.width()
        return next(self.teacher_batches(self.run_data.train)).shape[1]

    def teacher_batches(self, data: Dataset) -> Iterator[Tensor]:
        """Yield the teacher's unit embeddings of `data`, through the cache."""
        return embed_batches(self.teacher, data.images, self.device, cached=True)

    def _warn_if_meant_for_gpus(self) -> None:
        model = self.recipe.model
        suits_a_cpu = model.backbone in _CPU_BACKBONES or model.frozen_network
        if self.device.type != "cpu" or suits_a_cpu or not isinstance(model.backbone, str):
            return
        if self.recipe.schedule.batch_size <= _LARGEST_CPU_BATCH and model.init:
            return
        suited = "the recipe cpu_triage" if model.is_for_faces else "a frozen_cifar10 recipe (docs/cifar.md)"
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
        with self._embed_with_teacher(feeds["train"].labels) as teacher:
            taught = replace(feeds["train"], teacher=teacher)
            trainer = Trainer(self.method, self.recipe, self.folder, taught, feeds.get("validation"), self.evaluate)
            history = trainer.run()
        self.method.eval()
        # A run that was finished earlier is verified again, because --eval may have changed.
        figures = history[-1]["figures"] if self.results or "test" in feeds else self.evaluate()
        return self._metrics(history, figures)

    def _embed_with_teacher(self, labels: Tensor) -> AbstractContextManager[Teacher | None]:
        if not self.recipe.model.teacher:
            return nullcontext()
        train = self.run_data.train
        return Teacher(self.teacher_batches(train), labels, len(train.classes), self.folder.path, self.recipe.seed)

    def _log_start(self) -> None:
        data = self.run_data.train
        where = f"{world_size()} × {self.device}" if world_size() > 1 else self.device
        precision = self.method.net.precision
        log.info(f"Training on {len(data):,} images of {len(data.classes):,} classes, on {where} in {precision}.")
        if network := self.recipe.model.frozen_network:
            log.info("Loading the cached features of %s, with no image augmentation.", network)
        else:
            log.info("Loading with %s.", self.loader_kind.name)

    def evaluate(self) -> dict[str, float]:
        """Return the accuracy in percent on a classifier's test set, or on each pair set."""
        if test := self.feeds.get("test"):
            return {_ACCURACY + self.recipe.data.source: 100 * test.accuracy(self.method.predict)}
        self.results, accuracies = self._verify(self.method.net.backbone)
        return {_ACCURACY + name: accuracy for name, accuracy in accuracies.items()}

    def verify_first_backbone(self) -> tuple[list[Verification], dict[str, float]]:
        """Return the results and the accuracies before training, or nothing if that backbone cannot be rebuilt."""
        if self.run_data.pair_sets:
            torch.manual_seed(derive(self.recipe.seed, "weights"))
            with suppress(UserError):  # `model.init` has gone, or a deep untrained network overflows.
                return self._verify(self.backbones.first().to(self.device))
        return [], {}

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
