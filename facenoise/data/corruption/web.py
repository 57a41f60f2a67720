"""Injects seeded label noise like the noise of a web search, which is harder to find than uniform flips."""

from dataclasses import replace

import numpy as np

from facenoise.data.corruption.uniform import Truth, require_outside_images, share_of
from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.images import Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.seeding import generator

# These constants define the noise that docs/injected-noise.md describes. Changing any of them changes every result.
_LOOK_ALIKES = 5  # A label is flipped to one of this many nearest people.
# Each identity's noise rate has a Beta distribution with this concentration. At a mean of 0.4, its deviation is 0.19.
_CONCENTRATION = 6.0
_SPLIT_SHARE = 0.05  # The share of the identities that are split into two classes.
_SPLIT_FROM = 6  # Only an identity with at least this many clean images is split.
_RECURRING = 0.6  # The share of a class's open-set images that show the same stranger, where that is possible.

_CLASSES_AT_ONCE = 256  # This limits the size of the matrix of cosines between centroids.
_TINY = 1e-9  # This keeps a Beta parameter, a divisor or a logarithm's argument above 0.


def inject_web_noise(
    data: Dataset,
    outside: Dataset | None,
    embeddings: np.ndarray,
    *,
    noise_rate: float,
    open_fraction: float,
    seed: int,
) -> tuple[Dataset, Truth]:
    """Corrupt ⌊noise_rate · N⌋ samples, with uneven rates, look-alikes, recurring strangers and split identities.

    Args:
        data: N samples, whose labels are assumed to be right.
        outside: People who are not in `data`. It may be None if there is no open-set noise.
        embeddings: (N, d) the embedding of each sample, used only to find look-alikes.
        noise_rate: The share of the samples to corrupt.
        open_fraction: The share of the corrupted samples that keep their label and get a distinct outside image.
        seed: The seed of every random choice.

    Returns:
        The noisy data, in the same order, and what was done to each sample. Each split identity adds a class at the
        end, whose images do not count as noise.

    Raises:
        UserError: If there are too few outside images.
    """
    rng = generator(seed, "web noise")
    classes = len(data.classes)
    noisy = _choose_noisy(data.labels, classes, noise_rate, rng)
    replaced, flipped = np.split(noisy, [share_of(open_fraction, len(noisy))])
    noise_types = np.full(len(data), CLEAN, np.uint8)
    noise_types[flipped] = CLOSED
    noise_types[replaced] = OPEN
    clean = noise_types == CLEAN

    nearest = _nearest_classes(embeddings, data.labels, classes)
    labels = data.labels.copy()
    labels[flipped] = _draw_by_size(nearest[data.labels[flipped]], data.class_sizes(), rng)

    labels, person = _split_identities(labels, clean, classes, rng)
    second_names = data.classes[person[classes:]] + " (alias)"
    names = np.concatenate([data.classes, second_names])

    images = data.images
    if len(replaced):
        require_outside_images(len(replaced), len(outside or ()))
        assert outside
        clean_sizes = np.bincount(labels[clean], minlength=len(names))
        positions = np.arange(len(data))
        positions[replaced] = len(data) + _choose_strangers(labels[replaced], clean_sizes, outside.labels, rng)
        images = Selection([images, outside.images], positions)

    true_labels = np.select([clean, noise_types == CLOSED], [labels, data.labels], default=-1)
    return replace(data, images=images, labels=labels, classes=names), Truth(noise_types, true_labels, person)


def _choose_noisy(labels: np.ndarray, classes: int, noise_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Return the shuffled positions to corrupt. Each identity has a different rate, and the total is exact."""
    rates = rng.beta(_CONCENTRATION * noise_rate + _TINY, _CONCENTRATION * (1 - noise_rate), classes)
    likeliest_first = np.argsort(rng.random(len(labels)) - rates[labels])
    return rng.permutation(likeliest_first[: share_of(noise_rate, len(labels))])


def _nearest_classes(embeddings: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return (c, up to `_LOOK_ALIKES`) the other classes with the nearest centroids, in order of label."""
    centroids = np.zeros((classes, embeddings.shape[1]), np.float32)
    np.add.at(centroids, labels, embeddings)
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(min=_TINY)
    count = min(_LOOK_ALIKES, classes - 1)
    nearest = []
    for start in range(0, classes, _CLASSES_AT_ONCE):
        cosines = centroids[start : start + _CLASSES_AT_ONCE] @ centroids.T
        np.fill_diagonal(cosines[:, start:], -2)  # This is below any cosine, so that no class finds itself.
        nearest.append(np.argpartition(-cosines, count - 1)[:, :count])
    return np.sort(np.concatenate(nearest))


def _draw_by_size(choices: np.ndarray, class_sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a class from each row of `choices` in proportion to its size, with the Gumbel-max trick."""
    keys = np.log(class_sizes[choices] + _TINY) + rng.gumbel(size=choices.shape)
    return choices[np.arange(len(choices)), keys.argmax(1)]


def _split_identities(
    labels: np.ndarray, clean: np.ndarray, classes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Move half of some classes' images to new classes. Return the new labels, and `Truth.person`."""
    large = np.flatnonzero(np.bincount(labels[clean], minlength=classes) >= _SPLIT_FROM)
    split = np.sort(rng.permutation(large)[: round(_SPLIT_SHARE * classes)])

    # A class's clean and noisy images are halved separately, so that both classes get an equal share of each.
    groups = 2 * labels + clean
    shuffled = rng.permutation(len(labels))
    every_second = rank_in_class(groups[shuffled]) % 2 == 1
    moved = shuffled[np.isin(labels[shuffled], split) & every_second]

    labels = labels.copy()
    labels[moved] = classes + np.searchsorted(split, labels[moved])
    return labels, np.concatenate([np.arange(classes), split])


def _choose_strangers(
    folders: np.ndarray, clean_sizes: np.ndarray, outside_labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Choose a distinct outside image for each open-set sample.

    Args:
        folders: (n,) the label of each open-set sample.
        clean_sizes: (c,) the number of clean images in each class.
        outside_labels: (M,) the person in each outside image.
        rng: The random generator.

    Returns:
        (n,) positions among the outside images.
    """
    outside_sizes = np.bincount(outside_labels)
    stranger, visits = _recurring_strangers(folders, clean_sizes, outside_sizes, rng)
    chosen = np.empty(len(folders), np.int64)

    # A class's first open-set samples get the first images of its recurring stranger.
    rank = rank_in_class(folders)
    recurs = (rank < visits[folders]) & (visits[folders] > 1)
    by_person = np.argsort(outside_labels, kind="stable")
    person_starts = np.cumsum(outside_sizes) - outside_sizes
    chosen[recurs] = by_person[person_starts[stranger[folders[recurs]]] + rank[recurs]]

    # The other samples get unused images. People with a single image are used first, because they cannot recur.
    unused = rng.permutation(np.setdiff1d(np.arange(len(outside_labels)), chosen[recurs]))
    could_recur = outside_sizes[outside_labels[unused]] > 1
    unused = unused[np.argsort(could_recur, kind="stable")]
    chosen[~recurs] = unused[: (~recurs).sum()]
    return chosen


def _recurring_strangers(
    folders: np.ndarray, clean_sizes: np.ndarray, outside_sizes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each class, its recurring stranger or -1, and the number of that stranger's images that it gets."""
    open_sizes = np.bincount(folders, minlength=len(clean_sizes))
    # The stranger gets fewer images than the owner. Otherwise the faces could not show who owns the class.
    wanted = np.minimum(np.ceil(_RECURRING * open_sizes).astype(int), clean_sizes - 1)
    by_need = _largest_first(wanted, rng)
    by_supply = _largest_first(outside_sizes, rng)
    matched = min(len(by_need), len(by_supply))
    stranger = np.full(len(clean_sizes), -1)
    stranger[by_need[:matched]] = by_supply[:matched]
    visits = np.where(stranger >= 0, np.minimum(wanted, outside_sizes[stranger]), 0)
    return stranger, visits


def _largest_first(counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the positions of `counts` from the largest to the smallest, with ties broken at random."""
    return np.argsort(-counts - rng.random(len(counts)))
