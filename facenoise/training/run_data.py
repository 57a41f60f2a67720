"""Opens the data that a recipe trains, validates and is tested on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from facenoise.data.corruption.uniform import Truth, corrected, inject_noise
from facenoise.data.corruption.web import inject_web_noise
from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import open_records, samples_of, write_records
from facenoise.data.noise_types import CLEAN
from facenoise.data.split import split_validation
from facenoise.devices import pick_device
from facenoise.distributed import barrier, is_main
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.store import EmbeddingStore
from facenoise.errors import require
from facenoise.evaluation.benchmark_files import distinctly_named, open_pair_sets
from facenoise.evaluation.pair_set import PairSet
from facenoise.files import staged
from facenoise.recipe import Recipe
from facenoise.training.data_sources import SourceData, open_source


@dataclass(frozen=True)
class RunData:
    """All the data of one run.

    Attributes:
        whole: The data set with any injected noise, before the validation split.
        trained: The positions of `train` in `whole`.
        train: The training set.
        validation: The held-out samples, if there are any.
        truth: The true labels of `train`, if its noise was injected.
        pair_sets: The benchmarks to verify on.
        test: A classifier's test set.
    """

    whole: Dataset
    trained: np.ndarray
    train: Dataset
    validation: Dataset | None
    truth: Truth | None
    pair_sets: list[PairSet]
    test: Dataset | None


def open_run_data(recipe: Recipe) -> RunData:
    """Open the data, inject any noise, and hold out the validation split. Nothing is written to the run folder.

    Raises:
        UserError: If the data or a pair set cannot be read, or is too small to train on.
    """
    options = recipe.data
    source = open_source(recipe)
    pair_sets = distinctly_named([*source.pair_sets, *open_pair_sets(recipe.eval)])
    classes = len(source.data.classes)
    require(classes >= 2, f"Training needs at least 2 classes, and {options.path} gives {classes}.")
    whole, truth = _with_noise(source, recipe)
    if truth and options.clean_only:
        clean = np.flatnonzero(truth.noise_types == CLEAN)
        whole = whole.select(clean)
        truth = truth.select(clean)
    if truth and options.correct_labels:
        whole, truth = corrected(whole, truth)

    trained = np.arange(len(whole))
    held_out = np.arange(0)
    if options.validation:
        trained, held_out = split_validation(whole.labels, options.validation, recipe.seed)
    if options.source == "synthetic":  # The samples are put in the order of the records: by label.
        trained = trained[np.argsort(whole.labels[trained], kind="stable")]
    train = whole.select(trained) if len(held_out) or options.source == "synthetic" else whole
    require(len(train) >= 2, "Training needs at least 2 images.")

    for pair_set in pair_sets:
        pair_set.check_images()  # A bad image should stop the run now, not after the first epoch.
    return RunData(
        whole=whole,
        trained=trained,
        train=train,
        validation=whole.select(held_out) if len(held_out) else None,
        truth=truth.select(trained) if truth else None,
        pair_sets=pair_sets,
        test=source.test,
    )


def _with_noise(source: SourceData, recipe: Recipe) -> tuple[Dataset, Truth | None]:
    """Return the data with the recipe's injected noise, and the true labels if they are known."""
    options = recipe.data
    if source.truth or (options.source == "files" and not options.noise_rate):
        return source.data, source.truth
    if options.look_alikes:
        embeddings = _embed(Path(options.look_alikes), source.data, pick_device(recipe.runtime.device))
        rates = {"noise_rate": options.noise_rate, "open_fraction": options.open_fraction}
        return inject_web_noise(source.data, source.outside, embeddings, **rates, seed=recipe.seed)
    return inject_noise(
        source.data,
        source.outside.images if source.outside else None,
        noise_rate=options.noise_rate,
        open_fraction=options.open_fraction,
        flip_includes_true=options.flip_includes_true,
        seed=recipe.seed,
    )


def _embed(model: Path, data: Dataset, device: torch.device) -> np.ndarray:
    """Return (N, d) embeddings on every rank. A model's are a memory map in fp16, and an .npz file's are as stored."""
    embedder = open_embedder(model, device, lambda: data)
    if not isinstance(embedder, ImageEmbedder):
        return np.concatenate([rows.cpu() for rows in embed_batches(embedder, data.images, device, unit=False)])
    with EmbeddingStore(torch.ones(len(data), dtype=torch.bool)) as store:
        for rows in embed_batches(embedder, data.images, device):
            store.append(rows)
        return store.own_array()


def through_records(data: Dataset, folder: Path) -> Dataset:
    """Pack the samples, which are sorted by label, in `folder`, and return them as read from there like a real set."""
    if is_main() and not folder.exists():
        with staged(folder) as scratch:
            write_records(scratch, samples_of(data))
    barrier()
    return replace(data, images=open_records(folder / "train.rec").images)
