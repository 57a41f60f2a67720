"""Seeded label noise as a web search makes it, which is harder to find than uniform flips."""

from dataclasses import replace

import numpy as np

from facenoise.data.corruption.uniform import Truth, share_of
from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.images import Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.errors import require
from facenoise.seeding import generator

_LOOK_ALIKES = 5
_CONCENTRATION = 6.0  # Of the Beta distribution of each identity's rate: at 0.4, its deviation is 0.19.
_SPLIT_SHARE, _SPLIT_FROM = 0.05, 6  # So many identities, of those with so many right images, get a second name.
_RECURRING = 0.6  # The share of a folder's outsiders who are one person, where that can be.


def inject_web_noise(
    data: Dataset,
    outside: Dataset | None,
    embeddings: np.ndarray,
    *,
    noise_rate: float,
    open_fraction: float,
    seed: int,
) -> tuple[Dataset, Truth]:
    """`embeddings` has a row for each image, and serves only to find look-alikes. New classes go at the end."""
    rng = generator(seed, "web noise")
    classes, given = len(data.classes), data.labels
    rates = rng.beta(_CONCENTRATION * noise_rate + 1e-9, _CONCENTRATION * (1 - noise_rate), classes)
    noisy = rng.permutation(np.argsort(rng.random(len(given)) - rates[given])[: share_of(noise_rate, len(given))])
    replaced, flipped = np.split(noisy, [share_of(open_fraction, len(noisy))])

    labels, kinds = given.copy(), np.full(len(given), CLEAN, np.uint8)
    labels[flipped] = _look_alikes(embeddings, given, classes, given[flipped], rng)
    kinds[flipped], kinds[replaced] = CLOSED, OPEN
    labels, person = _split_identities(labels, kinds == CLEAN, classes, rng)
    true = np.select([kinds == CLEAN, kinds == CLOSED], [labels, given], -1)
    names = np.concatenate([data.classes, data.classes[person[classes:]] + " (alias)"])
    images = data.images
    if len(replaced):
        require(
            outside and len(outside) >= len(replaced),
            f"Open-set noise needs {len(replaced):,} outside images, and there are {len(outside or ()):,}. "
            "Point data.outside at more images, or lower data.open_fraction.",
        )
        assert outside
        owners = np.bincount(labels[kinds == CLEAN], minlength=len(person))
        positions = np.arange(len(data))
        positions[replaced] = len(data) + _strangers(labels[replaced], owners, outside.labels, rng)
        images = Selection([images, outside.images], positions)
    return replace(data, images=images, labels=labels, classes=names), Truth(kinds, true, person)


def _split_identities(
    labels: np.ndarray, clean: np.ndarray, classes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Gives half of some folders a new class. Returns the labels, and the first class of each class's person."""
    large = np.flatnonzero(np.bincount(labels[clean], minlength=classes) >= _SPLIT_FROM)
    split = np.sort(rng.permutation(large)[: round(_SPLIT_SHARE * classes)])
    shuffled = rng.permutation(len(labels))
    moved = shuffled[np.isin(labels[shuffled], split) & (rank_in_class((2 * labels + clean)[shuffled]) % 2 == 1)]
    labels = labels.copy()
    labels[moved] = classes + np.searchsorted(split, labels[moved])
    return labels, np.concatenate([np.arange(classes), split])


def _look_alikes(
    embeddings: np.ndarray, labels: np.ndarray, classes: int, sources: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each of `sources`, one of its nearest people. A name with more images draws more wrong ones."""
    centroids = np.zeros((classes, embeddings.shape[1]), np.float32)
    np.add.at(centroids, labels, embeddings)
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(min=1e-9)
    count, nearest = min(_LOOK_ALIKES, classes - 1), []
    for start in range(0, classes, 256):
        scores = centroids[start : start + 256] @ centroids.T
        np.fill_diagonal(scores[:, start:], -2)
        nearest.append(np.argpartition(-scores, count - 1)[:, :count])
    choices = np.sort(np.concatenate(nearest))[sources]
    keys = np.log(np.bincount(labels, minlength=classes)[choices] + 1e-9) + rng.gumbel(size=choices.shape)
    return choices[np.arange(len(sources)), keys.argmax(1)]


def _strangers(folders: np.ndarray, owners: np.ndarray, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A distinct outside image for each slot of `folders`.

    The stranger who recurs has fewer images there than the folder's owner. Otherwise nothing in the faces could
    say whose folder it is.
    """
    slots, photos = np.bincount(folders, minlength=len(owners)), np.bincount(people)
    wanted = np.minimum(np.ceil(_RECURRING * slots).astype(int), owners - 1)
    by_need, by_supply = (np.argsort(-counts - rng.random(len(counts))) for counts in (wanted, photos))
    stranger = np.full(len(owners), -1)
    stranger[by_need[: len(by_supply)]] = by_supply[: len(by_need)]
    wanted = np.where(stranger >= 0, np.minimum(wanted, photos[stranger]), 0)

    rank = rank_in_class(folders)
    recurs = (rank < wanted[folders]) & (wanted[folders] > 1)
    chosen, starts = np.empty(len(folders), np.int64), np.cumsum(photos) - photos
    chosen[recurs] = np.argsort(people, kind="stable")[starts[stranger[folders[recurs]]] + rank[recurs]]
    rest = rng.permutation(np.setdiff1d(np.arange(len(people)), chosen[recurs]))
    chosen[~recurs] = rest[np.argsort(photos[people[rest]] > 1, kind="stable")][: (~recurs).sum()]
    return chosen
