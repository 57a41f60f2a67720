"""From a recipe to the data that it trains, validates and is tested on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facenoise.data.corruption.uniform import Truth, inject_noise
from facenoise.data.corruption.web import inject_web_noise
from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import open_records, samples_of, write_records
from facenoise.data.noise_types import CLEAN
from facenoise.data.split import split_validation
from facenoise.devices import pick_device
from facenoise.distributed import barrier, is_main
from facenoise.errors import require
from facenoise.evaluation.pair_set import PairSet
from facenoise.evaluation.sources import distinctly_named, open_benchmarks
from facenoise.experiments.sources import SourceData, open_source
from facenoise.files import staged
from facenoise.models.embedding import open_embedder
from facenoise.noise.embedded_set import embed_set
from facenoise.recipe import Recipe


@dataclass(frozen=True)
class RunData:
    whole: Dataset  # With any injected noise, and before the split.
    trained: np.ndarray  # The positions of `train` in `whole`.
    train: Dataset
    validation: Dataset | None
    truth: Truth | None  # Of `train`, if we injected its noise.
    benchmarks: list[PairSet]
    test: Dataset | None  # For a classifier.


def gather(recipe: Recipe) -> RunData:
    """Opens and checks everything, and writes nothing in the run folder."""
    options, origin = recipe.data, open_source(recipe)
    benchmarks = distinctly_named([*origin.benchmarks, *open_benchmarks(recipe.eval)])
    classes = len(origin.data.classes)
    require(classes >= 2, f"Training needs at least 2 classes, and {options.path} gives {classes}.")
    whole, truth = _with_noise(origin, recipe)
    if truth and options.clean_only:
        clean = np.flatnonzero(truth.kinds == CLEAN)
        whole, truth = whole.select(clean), truth.select(clean)

    trained, held_out = np.arange(len(whole)), np.arange(0)
    if options.validation:
        trained, held_out = split_validation(whole.labels, options.validation, recipe.seed)
    if options.source == "synthetic":  # Into the order that its records will have.
        trained = trained[np.argsort(whole.labels[trained], kind="stable")]
    train = whole.select(trained) if len(held_out) or options.source == "synthetic" else whole
    require(len(train) >= 2, "Training needs at least 2 images.")

    for benchmark in benchmarks:
        benchmark.check_images()  # Now, not after the first epoch.
    validation = whole.select(held_out) if len(held_out) else None
    return RunData(whole, trained, train, validation, truth and truth.select(trained), benchmarks, origin.test)


def _with_noise(origin: SourceData, recipe: Recipe) -> tuple[Dataset, Truth | None]:
    options = recipe.data
    if origin.truth or not (options.noise_rate or options.source != "files"):
        return origin.data, origin.truth
    if options.look_alikes:
        device = pick_device(recipe.runtime.device)
        embeddings = embed_set(open_embedder(Path(options.look_alikes), device), origin.data.images, device)
        rates = {"noise_rate": options.noise_rate, "open_fraction": options.open_fraction}
        return inject_web_noise(origin.data, origin.outside, embeddings, **rates, seed=recipe.seed)
    return inject_noise(
        origin.data,
        origin.outside.images if origin.outside else None,
        noise_rate=options.noise_rate,
        open_fraction=options.open_fraction,
        flip_includes_true=options.flip_includes_true,
        seed=recipe.seed,
    )


def through_records(data: Dataset, folder: Path) -> Dataset:
    """The same samples, which are sorted by label, packed in `folder` and read from there as a real set would be."""
    if is_main() and not folder.exists():
        with staged(folder) as scratch:
            write_records(scratch, samples_of(data))
    barrier()
    return replace(data, images=open_records(folder / "train.rec").images)
