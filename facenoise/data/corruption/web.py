"""Seeded label noise as a web search makes it, which is harder to find than uniform flips."""

from dataclasses import replace

import numpy as np

from facenoise.data.corruption.uniform import Truth, require_outside_images, share_of
from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.images import Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.seeding import generator

# These define the noise that docs/data.md describes, so changing one changes every result on it.
_LOOK_ALIKES = 5  # A flip goes to one of so many nearest people.
_CONCENTRATION = 6.0  # Of the Beta distribution of each identity's rate: at 0.4, its deviation is 0.19.
_SPLIT_SHARE = 0.05  # The share of the identities that are split under two names,
_SPLIT_FROM = 6  # drawn from those with at least so many right images.
_RECURRING = 0.6  # The share of a folder's outsiders who are one person, where that can be.

_CLASSES_AT_ONCE = 256  # Bounds the matrix of cosines between centroids.
_TINY = 1e-9  # Keeps a Beta parameter, a divisor or a logarithm's argument above 0.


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
        data: N samples, whose labels are taken to be right.
        outside: People who are not in `data`. None will do if there is no open-set noise.
        embeddings: (N, d), used only to find who looks like whom.
        noise_rate: The share of the samples to corrupt.
        open_fraction: The share of those that keep their label and get a distinct outside image.
        seed: Decides every choice.

    Returns:
        The noisy data, in the same order, and what was done to each sample. The second names of split identities
        are new classes at the end, and their images do not count as noise.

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
    """The positions to corrupt, shuffled. Each identity has its own rate, and the total is exact."""
    rates = rng.beta(_CONCENTRATION * noise_rate + _TINY, _CONCENTRATION * (1 - noise_rate), classes)
    likeliest_first = np.argsort(rng.random(len(labels)) - rates[labels])
    return rng.permutation(likeliest_first[: share_of(noise_rate, len(labels))])


def _nearest_classes(embeddings: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """(c, up to `_LOOK_ALIKES`) the other classes whose centroids are nearest, in order of label."""
    centroids = np.zeros((classes, embeddings.shape[1]), np.float32)
    np.add.at(centroids, labels, embeddings)
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(min=_TINY)
    count = min(_LOOK_ALIKES, classes - 1)
    nearest = []
    for start in range(0, classes, _CLASSES_AT_ONCE):
        cosines = centroids[start : start + _CLASSES_AT_ONCE] @ centroids.T
        np.fill_diagonal(cosines[:, start:], -2)  # Below any cosine, so that no class finds itself.
        nearest.append(np.argpartition(-cosines, count - 1)[:, :count])
    return np.sort(np.concatenate(nearest))


def _draw_by_size(choices: np.ndarray, class_sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One class from each row of `choices`, in proportion to its number of images, by the Gumbel-max trick."""
    keys = np.log(class_sizes[choices] + _TINY) + rng.gumbel(size=choices.shape)
    return choices[np.arange(len(choices)), keys.argmax(1)]


def _split_identities(
    labels: np.ndarray, clean: np.ndarray, classes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Move half of some folders to a new class. Returns the labels, and the first class of each class's person."""
    large = np.flatnonzero(np.bincount(labels[clean], minlength=classes) >= _SPLIT_FROM)
    split = np.sort(rng.permutation(large)[: round(_SPLIT_SHARE * classes)])

    # A folder's right and wrong images are halved apart, so that both names get their share of each.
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
    """A distinct outside image for each open-set sample.

    Args:
        folders: (n,) the label of each open-set sample.
        clean_sizes: (c,) each class's number of right images.
        outside_labels: (M,) the person in each outside image.
        rng: Makes the choices.

    Returns:
        (n,) positions among the outside images.
    """
    outside_sizes = np.bincount(outside_labels)
    stranger, visits = _recurring_strangers(folders, clean_sizes, outside_sizes, rng)
    chosen = np.empty(len(folders), np.int64)

    # A folder's first samples get its recurring stranger's first images.
    rank = rank_in_class(folders)
    recurs = (rank < visits[folders]) & (visits[folders] > 1)
    by_person = np.argsort(outside_labels, kind="stable")
    person_starts = np.cumsum(outside_sizes) - outside_sizes
    chosen[recurs] = by_person[person_starts[stranger[folders[recurs]]] + rank[recurs]]

    # The rest get unused images, first those of people who have only one, and so cannot recur.
    unused = rng.permutation(np.setdiff1d(np.arange(len(outside_labels)), chosen[recurs]))
    could_recur = outside_sizes[outside_labels[unused]] > 1
    unused = unused[np.argsort(could_recur, kind="stable")]
    chosen[~recurs] = unused[: (~recurs).sum()]
    return chosen


def _recurring_strangers(
    folders: np.ndarray, clean_sizes: np.ndarray, outside_sizes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each class: the outside person who recurs in it, or -1, and how many of their images it gets."""
    open_sizes = np.bincount(folders, minlength=len(clean_sizes))
    # Fewer than the owner has. Otherwise nothing in the faces could say whose folder it is.
    wanted = np.minimum(np.ceil(_RECURRING * open_sizes).astype(int), clean_sizes - 1)
    by_need = _largest_first(wanted, rng)
    by_supply = _largest_first(outside_sizes, rng)
    matched = min(len(by_need), len(by_supply))
    stranger = np.full(len(clean_sizes), -1)
    stranger[by_need[:matched]] = by_supply[:matched]
    visits = np.where(stranger >= 0, np.minimum(wanted, outside_sizes[stranger]), 0)
    return stranger, visits


def _largest_first(counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The positions of `counts` in falling order, with ties broken at random."""
    return np.argsort(-counts - rng.random(len(counts)))
