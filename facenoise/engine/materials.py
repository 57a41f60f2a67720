"""From a recipe to the data that it trains, validates and verifies on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.images import Images
from facenoise.data.noise import CLEAN, Truth, inject_noise
from facenoise.data.records import RecordImages, open_records, samples_of, write_records
from facenoise.data.sources import open_crops
from facenoise.data.split import split_validation
from facenoise.data.synthetic import synthetic_faces
from facenoise.data.text import read_lines
from facenoise.distributed import barrier, is_main
from facenoise.errors import UserError, require
from facenoise.evaluation.benchmark import Benchmark
from facenoise.evaluation.sampled import sample_pairs
from facenoise.evaluation.sources import distinctly_named, open_benchmarks
from facenoise.files import staged
from facenoise.progress import log
from facenoise.recipe import Data, Recipe

_SYNTHETIC_EACH = 20


@dataclass(frozen=True)
class Materials:
    train: Dataset
    validation: Dataset | None
    truth: Truth | None  # Of `train`, if we injected its noise.
    benchmarks: list[Benchmark]


@dataclass(frozen=True)
class _Source:
    data: Dataset
    outside: Images | None
    benchmarks: list[Benchmark]


def gather(recipe: Recipe) -> Materials:
    """Opens and checks everything, and writes nothing."""
    options = recipe.data
    source = _SOURCES[options.source](recipe)
    benchmarks = distinctly_named([*source.benchmarks, *open_benchmarks(recipe.eval)])
    data, truth = source.data, None
    require(len(data.classes) >= 2, f"Training needs at least 2 classes, and {options.path} gives {len(data.classes)}.")
    if options.noise_rate or options.source != "files":
        data, truth = inject_noise(
            data,
            open_crops(Path(options.outside)).images if options.outside else source.outside,
            noise_rate=options.noise_rate,
            open_fraction=options.open_fraction,
            flip_includes_true=options.flip_includes_true,
            seed=recipe.seed,
        )
        if options.clean_only:
            clean = np.flatnonzero(truth.kinds == CLEAN)
            data, truth = data.select(clean), truth.select(clean)

    validation = None
    if options.validation:
        kept, held_out = split_validation(data.labels, options.validation, recipe.seed)
        if len(held_out):
            data, validation, truth = data.select(kept), data.select(held_out), truth and truth.select(kept)
    if options.source == "synthetic" and truth:  # Into the order that its records will have.
        order = np.argsort(data.labels, kind="stable")
        data, truth = data.select(order), truth.select(order)
    require(len(data) >= 2, "Training needs at least 2 images.")

    for benchmark in benchmarks:
        benchmark.check_images()  # Now, not after the first epoch.
    return Materials(data, validation, truth, benchmarks)


def through_records(data: Dataset, folder: Path) -> Dataset:
    """The same samples, which are sorted by label, packed in `folder` and read from there as a real set would be."""
    if is_main() and not folder.exists():
        with staged(folder) as scratch:
            write_records(scratch, samples_of(data))
    barrier()
    return replace(data, images=open_records(folder / "train.rec").images)


def _given_data(recipe: Recipe) -> Dataset:
    if not recipe.data.path:
        raise UserError("This recipe needs data. Add --data PATH, or try `facenoise train demo`.")
    return open_crops(Path(recipe.data.path))


def _files(recipe: Recipe) -> _Source:
    data = _given_data(recipe)
    # The official downloads have their benchmarks beside the records.
    if isinstance(data.images, RecordImages) and not recipe.eval:
        return _Source(data, None, open_benchmarks(sorted(data.images.path.parent.glob("[!.]*.bin"))))
    return _Source(data, None, [])


def _noisy_lfw(recipe: Recipe) -> _Source:
    """People with 5 or more photos train, those with 2 to 4 verify, and those with one are the outsiders."""
    lfw = _given_data(recipe)
    photos = np.where(_excluded(lfw, recipe.data), 0, lfw.class_sizes())[lfw.labels]
    require(
        (photos >= 5).any() and ((photos >= 2) & (photos <= 4)).sum() >= 20,
        f"{recipe.data.path} is not LFW: it needs people with 5 or more photos, and others with 2 to 4.",
    )

    def part(chosen: np.ndarray) -> Dataset:
        return lfw.select(np.flatnonzero(chosen)).without_empty_classes()

    train = part((photos >= 5) & (rank_in_class(lfw.labels) < 60))
    unseen = sample_pairs("noisy_lfw", part((photos >= 2) & (photos <= 4)), others=20_000)
    return _Source(train, part(photos == 1).images, [unseen])


def _excluded(lfw: Dataset, options: Data) -> np.ndarray:
    if not options.exclude:
        log.warning("data.exclude is not set, so people who are also in CFP stay in (docs/recipes.md).")
        return np.zeros(len(lfw.classes), bool)
    path = Path(options.exclude)
    require(path.is_file(), f"data.exclude: {path} does not exist. Give a file with one name on each line.")
    names = {_letters(line) for _, line in read_lines(path)}
    excluded = np.array([_letters(name) in names for name in lfw.classes])
    require(excluded.any(), f"No line of {path} is the name of a person in the data, such as {lfw.classes[0]}.")
    log.info("Leaving out %d people named in %s.", excluded.sum(), path)
    return excluded


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _synthetic(recipe: Recipe) -> _Source:
    options, seed = recipe.data, recipe.seed
    require(not options.path, "This recipe draws its own faces. For your data, use one such as ms1mv0_extended_t3.")
    log.info("Drawing synthetic faces of %d people.", options.identities)
    data = synthetic_faces(options.identities, _SYNTHETIC_EACH, seed)
    strangers = synthetic_faces(int(len(data) * options.noise_rate * options.open_fraction) + 1, 1, seed, "stranger")
    unseen = sample_pairs("synthetic_unseen", synthetic_faces(options.identities, 4, seed, "unseen"))
    return _Source(data, strangers.images, [unseen])


_SOURCES = {"files": _files, "noisy-lfw": _noisy_lfw, "synthetic": _synthetic}
