"""Finds the channel order and the scaling that a model was trained with, by trying each on the user's faces.

A wrong pixel format raises no error. It only makes a good model a poor one.

The trial is a race. Every format embeds the same few faces, and is scored by its separation: the number of
standard deviations by which the cosines of genuine pairs exceed the cosines of impostor pairs. Formats that are clearly
behind drop out, and the others go on with twice as many faces. Wrong labels shrink every format's separation alike.
"""

import hashlib
import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from facenoise.caching import cache_subfolder
from facenoise.data.dataset import Dataset, rank_in_class, unlabelled_class
from facenoise.data.images import BadImage, Images, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.distributed import gather_json, is_main
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.errors import UserError, require
from facenoise.files import read_json, write_json
from facenoise.networks.inputs import PixelFormat
from facenoise.progress import log, track
from facenoise.seeding import generator

_ROUNDS = (60, 120, 240, 480, 960)  # The number of faces in each round, including the earlier rounds' faces.
_MAX_EMBEDDINGS = 1920  # This bounds a round's faces times its formats, so at most 2 formats reach the last round.
_FACES_PER_TURN = 4  # Four faces give six pairs, some of them genuine even if half the labels are wrong.
_MIN_PAIRS = 10  # The trial needs this many genuine pairs, and this many impostor pairs.
_MIN_PAIRS_TO_REFUSE = 100  # It takes this many genuine pairs to call a model useless.
_STANDARD_ERRORS = 3  # A difference of this many standard errors is not due to chance.
# The first of the formats is the likeliest before any trial.
# The likeliest format stays unless another leads it by this many standard errors. This matters only on a few dozen
# faces, where the best score alone would often be an accident.
_ERRORS_TO_OVERRULE = 0.5
_NEGLIGIBLE = 0.005  # A gain in separation below this share is not worth more faces.
_MIN_VARIANCE = 1e-12  # If the cosines vary less, the model gives every face the same embedding.


class Choice(NamedTuple):
    """The result of the trial.

    Attributes:
        pixels: The format to use.
        reason: A sentence that tells the user why.
        is_measured: Whether the format separated the people better than chance, on pairs of different images.
    """

    pixels: PixelFormat
    reason: str
    is_measured: bool = False


def find_pixel_format(embedder: ImageEmbedder, data: Dataset) -> Choice:
    """Return the best of `embedder.formats` on the crops in `data`, whose labels may be noisy. Every rank calls this.

    Raises:
        UserError: If the scaling is unknown, and the model separates these people with no format.
    """
    pixels, *rest = gather_json(_cached_choice(embedder, data) if is_main() else None)[0]
    return Choice(PixelFormat(*pixels), *rest)


def _cached_choice(embedder: ImageEmbedder, data: Dataset) -> Choice:
    """Return the result of `_choose`. It is cached, because a large model's trial takes a minute on a CPU."""
    # Each image without a label counts as a person of its own.
    is_loose = data.labels == unlabelled_class(data.classes)
    labels = np.where(is_loose, len(data.classes) + is_loose.cumsum(), data.labels)
    pixels, people = _sample(data.images, labels, embedder.size_for(data.images))
    digest = hashlib.sha256(f"{embedder.fingerprint()} {embedder.formats} {Choice._fields}".encode())
    digest.update(pixels.tobytes() + people.tobytes())
    with suppress(UserError, OSError):
        return Choice(*read_json(cache_subfolder("trials") / digest.hexdigest())["choice"])

    choice = _choose(embedder, pixels, people)
    with suppress(UserError, OSError):
        write_json(cache_subfolder("trials") / digest.hexdigest(), {"choice": choice})
    return choice


def _sample(images: Images, labels: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, H, W, 3) random faces and their (n,) labels, ordered so that every round has pairs of both kinds.

    The people who have two or more images take turns to give a few faces. The people with one image come last.
    """
    rng = generator(0, "scaling")
    sizes = np.bincount(labels)
    people = np.concatenate([rng.permutation(np.flatnonzero(has)) for has in (sizes > 1, sizes == 1)])[: _ROUNDS[-1]]
    place = np.full(len(sizes), -1)
    place[people] = np.arange(len(people))
    ids = rng.permutation(np.flatnonzero(place[labels] >= 0))
    turn = rank_in_class(labels[ids]) // _FACES_PER_TURN
    ids = ids[np.lexsort((place[labels[ids]], turn, sizes[labels[ids]] == 1))][: _ROUNDS[-1]]
    decoded = {}
    for i, encoded in images.stream(ids):
        with suppress(BadImage):
            decoded[i] = decode(encoded, size)
    return np.array(list(decoded.values()), np.uint8).reshape(-1, *size[::-1], 3), labels[list(decoded)]


def _choose(embedder: ImageEmbedder, pixels: np.ndarray, people: np.ndarray) -> Choice:
    """Run the trial on the (n, H, W, 3) faces in `pixels`, which show the (n,) `people`."""
    likeliest = embedder.formats[0]
    has_pairs = _pair_counts(people)[0] >= _MIN_PAIRS
    if not has_pairs:
        # Few people have two images, so each face is paired with its mirror image.
        pixels = np.stack([pixels, pixels[:, :, ::-1]], axis=1).reshape(-1, *pixels.shape[1:])
        people = people.repeat(2)
    if min(_pair_counts(people)) < _MIN_PAIRS:
        return Choice(likeliest, "That is a guess, since there are too few labelled people to try it on.")

    log.info("Trying %d pixel formats on some of the faces.", len(embedder.formats))
    leader, finalists, faces = _race(embedder, pixels, people)
    if leader:
        scores = ", ".join(f"{each} {score:.2f}" for each, score in finalists.items())
        return Choice(
            leader, f"On {faces} faces, the separation of people (higher is better) was: {scores}.", has_pairs
        )
    is_scaling_given = len({each.scaling for each in embedder.formats}) == 1
    is_certain = _pair_counts(people[:faces])[0] >= _MIN_PAIRS_TO_REFUSE or not any(finalists.values())
    require(
        is_scaling_given or not is_certain,
        f"The model tells nobody apart: on {faces} of these faces, no scaling or channel order does better "
        "than chance. Check that it is a face embedder, and that the labels belong to the images. "
        "To use it anyway, give --scaling.",
    )
    return Choice(likeliest, "That is a guess, since no format told these people apart better than chance.")


def _race(
    embedder: ImageEmbedder, pixels: np.ndarray, people: np.ndarray
) -> tuple[PixelFormat | None, dict[PixelFormat, float], int]:
    """Add faces until one format is left or the faces run out.

    Returns:
        The winner, or None if no format beats chance; the separation of each format in the last round, the best
        first; and the number of faces in that round.
    """
    embeddings = {each: torch.empty(0) for each in embedder.formats}  # Only the remaining formats have an entry.
    leader = None
    finalists: dict[PixelFormat, float] = {}
    done = 0
    for faces in sorted({min(faces, len(people)) for faces in _ROUNDS}):
        if len(embeddings) == 1:
            break
        for each in list(finalists)[_MAX_EMBEDDINGS // faces :]:
            embeddings.pop(each, None)
        inputs = to_inputs(torch.from_numpy(pixels[done:faces])).to(embedder.device)
        for each in track(list(embeddings), len(embeddings), "Trying pixel formats"):
            embeddings[each] = torch.cat([embeddings[each], embedder.fed_as(each).embed(inputs).cpu()])
        done = faces
        if min(_pair_counts(people[:faces])) >= _MIN_PAIRS:
            separations = {each: _Separation(rows, people[:faces]) for each, rows in embeddings.items()}
            ranking = sorted(separations, key=lambda each: -separations[each].value)
            finalists = {each: separations[each].value for each in ranking}
            leader = _leader(separations, best=ranking[0])
            if leader:
                embeddings = {
                    each: rows
                    for each, rows in embeddings.items()
                    if each == leader or not separations[each].cannot_beat(separations[leader])
                }
    return leader, finalists, done


def _leader(separations: "dict[PixelFormat, _Separation]", best: PixelFormat) -> PixelFormat | None:
    """Return the `best` format if it clearly leads the likeliest, and otherwise the likeliest. None means no format."""
    if not separations[best].beats_chance():
        return None
    likeliest = next(iter(separations))
    lead, error = separations[best].lead_over(separations[likeliest])
    return best if lead > _ERRORS_TO_OVERRULE * error else likeliest


class _Separation:
    """A measure of how well the (n, d) `embeddings` separate the (n,) `people`.

    Attributes:
        value: The mean genuine cosine minus the mean impostor cosine, divided by the impostors' standard deviation.
        without_each: (n,) the value with each face left out in turn, for the jackknife's standard errors.
    """

    def __init__(self, embeddings: torch.Tensor, people: np.ndarray) -> None:
        unit = F.normalize(embeddings.double()).numpy()
        self.cosines = unit @ unit.T if np.isfinite(unit).all() else np.zeros((len(unit), len(unit)))
        self.is_other = people[:, None] != people
        self.is_same = ~self.is_other & ~np.eye(len(people), dtype=bool)

        other_mean = _means_over(self.is_other, self.cosines)
        other_variance = _means_over(self.is_other, self.cosines**2) - other_mean**2
        gap = _means_over(self.is_same, self.cosines) - other_mean
        values = np.where(other_variance > _MIN_VARIANCE, gap / np.sqrt(other_variance.clip(_MIN_VARIANCE)), 0)
        self.value = float(values[0])
        self.without_each = values[1:]

    def lead_over(self, other: "_Separation") -> tuple[float, float]:
        """Return the difference of the two values, and its standard error. Both must come from the same faces."""
        differences = self.without_each - other.without_each
        return self.value - other.value, math.sqrt((len(differences) - 1) * differences.var())

    def cannot_beat(self, other: "_Separation") -> bool:
        """Return whether more faces are unlikely to put this value above the `other` by a useful amount."""
        lead, error = self.lead_over(other)
        return lead + _STANDARD_ERRORS * error < _NEGLIGIBLE * other.value

    def beats_chance(self) -> bool:
        """Return whether the AUC is significantly over 0.5, by the Mann-Whitney test."""
        pairs = np.triu_indices(len(self.cosines), 1)
        is_same = self.is_same[pairs]
        error = math.sqrt((1 / is_same.sum() + 1 / (~is_same).sum()) / 12)
        return self.value > 0 and roc_auc_score(is_same, self.cosines[pairs]) > 0.5 + _STANDARD_ERRORS * error


def _means_over(is_pair: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (1 + n,) means of the symmetric (n, n) `values` where `is_pair`: overall, then without each face."""
    sums = np.append(0, (values * is_pair).sum(1))
    counts = np.append(0, is_pair.sum(1))
    # A face's pairs are in its row, and again in its column.
    return (sums.sum() - 2 * sums) / (counts.sum() - 2 * counts).clip(1)


def _pair_counts(people: np.ndarray) -> tuple[int, int]:
    """Return the number of genuine pairs, and the number of impostor pairs."""
    sizes = np.unique(people, return_counts=True)[1]
    same = int((sizes * (sizes - 1)).sum()) // 2
    return same, math.comb(len(people), 2) - same
