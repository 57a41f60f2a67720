"""Opens the data for each value of `data.source`, before any noise is injected."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from facenoise.caching import cache_folder
from facenoise.data.corruption.uniform import Truth, share_of
from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.formats.cifar import human_labels, open_cifar, open_outside
from facenoise.data.formats.opening import open_crops
from facenoise.data.formats.records import RecordImages
from facenoise.data.formats.text import folded, read_lines
from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.data.synthetic import synthetic_faces
from facenoise.errors import UserError, require
from facenoise.evaluation.benchmark_files import open_pair_sets
from facenoise.evaluation.holding_out import HELD_OUT
from facenoise.evaluation.pair_set import PairSet
from facenoise.evaluation.sampled import sample_pairs
from facenoise.progress import log
from facenoise.recipe import Data, Recipe

_SYNTHETIC_EACH = 20  # The number of pictures drawn of each training identity.
_SYNTHETIC_UNSEEN_EACH = 4  # The number of pictures drawn of each verification identity.
# These three numbers define noisy-LFW's protocol, which docs/injected-noise.md describes.
_LFW_MIN_PHOTOS = 5
_LFW_MAX_PHOTOS = 60
_LFW_IMPOSTOR_PAIRS = 20_000
_LFW_MIN_UNSEEN_PHOTOS = 20  # Fewer verification photos cannot fill ten folds.


@dataclass(frozen=True)
class SourceData:
    """The data sets that a source supplies.

    Attributes:
        data: The training set, before noise is injected and the validation split is held out.
        outside: The images from which open-set noise is drawn.
        pair_sets: The benchmarks that come with the source.
        test: A classifier's test set.
        truth: The true labels, if the given labels are already noisy and the truth is known.
    """

    data: Dataset
    outside: Dataset | None = None
    pair_sets: list[PairSet] = field(default_factory=list)
    test: Dataset | None = None
    truth: Truth | None = None


def open_source(recipe: Recipe) -> SourceData:
    """Open the data that `data.source` names, without changing its labels."""
    options = recipe.data
    require(
        options.is_cifar != recipe.model.is_for_faces,
        f"model.backbone={recipe.model.backbone} does not take the images of data.source={options.source}. "
        "docs/networks.md and docs/cifar.md list the backbones.",
    )
    if options.is_cifar:
        return _cifar(recipe)
    source = {"files": _files, "noisy-lfw": _noisy_lfw, "synthetic": _synthetic}[options.source](recipe)
    return replace(source, outside=open_crops(Path(options.outside))) if options.outside else source


def _given_data(recipe: Recipe) -> Dataset:
    if not recipe.data.path:
        raise UserError("This recipe needs data. Add --data PATH, or try `facenoise train demo`.")
    return open_crops(Path(recipe.data.path))


def _files(recipe: Recipe) -> SourceData:
    data = _given_data(recipe)
    if not isinstance(data.images, RecordImages):
        return SourceData(data)
    # The official downloads have their benchmarks beside the records. --eval replaces those, but not the benchmark of
    # the set's own held-out people.
    beside = sorted(data.images.path.parent.glob(HELD_OUT if recipe.eval else "[!.]*.bin"))
    given = {Path(path).resolve() for path in recipe.eval}
    return SourceData(data, pair_sets=open_pair_sets(path for path in beside if path.resolve() not in given))


def _noisy_lfw(recipe: Recipe) -> SourceData:
    """Split LFW's people by their number of photos: 5 or more train, 2 to 4 verify, and 1 are strangers."""
    lfw = _given_data(recipe)
    if not recipe.data.exclude:
        log.warning("data.exclude is not set, so CFP's people are not left out. See docs/injected-noise.md.")
    photos = np.where(_excluded(lfw, recipe.data), 0, lfw.class_sizes())[lfw.labels]
    trains = photos >= _LFW_MIN_PHOTOS
    verifies = (photos >= 2) & ~trains
    # Web-like noise has recurring strangers, who need several photos, so it also uses the excluded people (0 here).
    outsiders = photos <= 1 if recipe.data.look_alikes else photos == 1
    require(
        trains.any() and verifies.sum() >= _LFW_MIN_UNSEEN_PHOTOS,
        f"{recipe.data.path} is not LFW: it needs people with 5 or more photos, and others with 2 to 4.",
    )

    def part(chosen: np.ndarray) -> Dataset:
        return lfw.select(np.flatnonzero(chosen)).without_empty_classes()

    train = part(trains & (rank_in_class(lfw.labels) < _LFW_MAX_PHOTOS))
    unseen = sample_pairs("noisy_lfw", part(verifies), others=_LFW_IMPOSTOR_PAIRS)
    return SourceData(train, part(outsiders), [unseen])


def _synthetic(recipe: Recipe) -> SourceData:
    options = recipe.data
    seed = recipe.seed
    require(not options.path, "This recipe draws its own faces. For your data, use a recipe such as ms1mv0_triage.")
    log.info("Drawing synthetic faces of %d people.", options.identities)
    data = synthetic_faces(options.identities, _SYNTHETIC_EACH, seed)
    replaced = int(len(data) * options.noise_rate * options.open_fraction)
    strangers = synthetic_faces(replaced + 1, 1, seed, "stranger")
    unseen = sample_pairs(
        "synthetic_unseen", synthetic_faces(options.identities, _SYNTHETIC_UNSEEN_EACH, seed, "unseen")
    )
    return SourceData(data, strangers, [unseen])


def _cifar(recipe: Recipe) -> SourceData:
    options = recipe.data
    require(not recipe.eval, "A CIFAR recipe is tested on CIFAR's test set. Leave out --eval.")
    root = Path(options.path) if options.path else cache_folder() / "cifar"
    data = open_cifar(options.source, root)
    test = open_cifar(options.source, root, test=True)
    given = human_labels(Path(options.human_labels), options.human_set, data) if options.human_labels else None
    if options.subset < 1:
        data = data.select(np.arange(share_of(options.subset, len(data))))
    if given is not None:
        given = given[: len(data)]
        truth = Truth(np.where(given == data.labels, CLEAN, CLOSED).astype(np.uint8), data.labels)
        return SourceData(replace(data, labels=given), test=test, truth=truth)
    if not (options.outside and options.noise_rate * options.open_fraction):
        return SourceData(data, test=test)
    require(options.outside != options.source, f"{options.source} cannot be its own outside set. Change data.outside.")
    outside = open_outside(options.outside, root)
    is_excluded = _excluded(outside, options)[outside.labels]
    return SourceData(data, outside.select(np.flatnonzero(~is_excluded)), test=test)


def _excluded(data: Dataset, options: Data) -> np.ndarray:
    """Return (c,) whether the file `data.exclude` names each class."""
    if not options.exclude:
        return np.zeros(len(data.classes), bool)
    path = Path(options.exclude)
    require(path.is_file(), f"data.exclude: {path} does not exist. Give a file with one name on each line.")
    names = {_letters(line) for _, line in read_lines(path)}
    excluded = np.array([_letters(name) in names for name in data.classes])
    require(excluded.any(), f"No line of {path} is the name of a class in the data, such as {data.classes[0]}.")
    log.info("Leaving out %d classes named in %s.", excluded.sum(), path)
    return excluded


def _letters(name: str) -> str:
    """Return the letters and digits of a name, so that case, spaces and punctuation do not affect a match."""
    return "".join(filter(str.isalnum, folded(name)))
