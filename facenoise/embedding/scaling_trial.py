"""Finds the order of colours and the scaling that a model was trained with, by trying each on the user's faces.

A wrong pixel format raises no error. It only makes a good model a poor one.

The trial is a race. Every format embeds the same few faces, and is scored by its separation: how many standard
deviations the cosines of one person's pairs lie above the cosines of two people's. Formats that are clearly behind
drop out, and the others go on with twice as many faces. Wrong labels shrink every format's separation alike.
"""

import hashlib
import math
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from facenoise.data.dataset import rank_in_class
from facenoise.data.images import BadImage, Images, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.distributed import gather_json, is_main
from facenoise.embedding.conventions import PixelFormat
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.errors import UserError, require
from facenoise.files import cache_subfolder, read_json, write_json
from facenoise.progress import log, track
from facenoise.seeding import generator

_ROUNDS = (60, 120, 240, 480, 960)  # The number of faces in each round, including those of the earlier rounds.
_MOST_EMBEDDINGS = 1920  # This bounds a round's faces times its formats, so at most 2 formats reach the last round.
_FACES_OF_A_PERSON = 4  # Their six pairs include some right ones, even where half the labels are wrong.
_LEAST_PAIRS = 10  # The trial needs this many pairs of one person, and this many of two people.
_LEAST_PAIRS_TO_REFUSE = 100  # It takes this many pairs of one person to call a model useless.
_STANDARD_ERRORS = 3  # A difference of this many standard errors is not due to chance.
# The likeliest format stays unless another leads it by this many standard errors. This matters only on a few dozen
# faces, where the best score alone would often be an accident.
_ERRORS_TO_OVERRULE = 0.5
_NEGLIGIBLE = 0.005  # A gain in separation below this share is not worth more faces.
_LEAST_VARIANCE = 1e-12  # If the cosines vary less, the model gives every face the same embedding.


def settle_scaling(embedder: object, images: Images, labels: np.ndarray) -> None:
    """Choose the embedder's pixel format if that is unknown, and log how it is fed. Every rank calls this.

    Args:
        embedder: Any model. Only an `ImageEmbedder` has a pixel format.
        images: N crops.
        labels: (N,) numbers from 0 that say who is in each. Many may be wrong.

    Raises:
        UserError: If the scaling is unknown, and the model tells these people apart with none.
    """
    if not isinstance(embedder, ImageEmbedder):
        return
    basis = ""
    if len(embedder.formats) > 1:
        chosen, basis = gather_json(_cached_choice(embedder, images, labels) if is_main() else None)[0]
        require(chosen, basis)
        embedder.formats = [PixelFormat(*chosen)]
        basis = f" {basis} --scaling and --channels overrule this."
    log.info("%s.%s", embedder.describe(), basis)


def _cached_choice(embedder: ImageEmbedder, images: Images, labels: np.ndarray) -> tuple[PixelFormat | None, str]:
    """Return what `_choose` does. A large model takes a minute on a CPU, so a second command reads the cache."""
    pixels, people = _sample(images, labels, embedder.size_for(images))
    digest = hashlib.sha256(f"{embedder.fingerprint()} {embedder.formats}".encode())
    digest.update(pixels.tobytes() + people.tobytes())
    with suppress(UserError, OSError):
        stored = read_json(cache_subfolder("trials") / digest.hexdigest())
        return PixelFormat(*stored["chosen"]), stored["basis"]

    chosen, basis = _choose(embedder, pixels, people)
    if chosen:
        with suppress(UserError, OSError):
            write_json(cache_subfolder("trials") / digest.hexdigest(), {"chosen": chosen, "basis": basis})
    return chosen, basis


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
    turn = rank_in_class(labels[ids]) // _FACES_OF_A_PERSON
    ids = ids[np.lexsort((place[labels[ids]], turn, sizes[labels[ids]] == 1))][: _ROUNDS[-1]]
    decoded = {}
    for i, encoded in images.stream(ids):
        with suppress(BadImage):
            decoded[i] = decode(encoded, size)
    return np.array(list(decoded.values()), np.uint8).reshape(-1, *size[::-1], 3), labels[list(decoded)]


def _choose(embedder: ImageEmbedder, pixels: np.ndarray, people: np.ndarray) -> tuple[PixelFormat | None, str]:
    """Return the best format and a sentence on why, or None and the reason to refuse the model."""
    likeliest = embedder.formats[0]
    if _pair_counts(people)[0] < _LEAST_PAIRS:
        # Few people have two images, so each face is paired with its own mirror image.
        pixels = np.stack([pixels, pixels[:, :, ::-1]], axis=1).reshape(-1, *pixels.shape[1:])
        people = people.repeat(2)
    if min(_pair_counts(people)) < _LEAST_PAIRS:
        return likeliest, "That is a guess, since there are too few labelled people to try it on."

    log.info("Trying %d pixel formats on some of the faces.", len(embedder.formats))
    race = _Race(embedder, pixels, people)
    race.run()
    if race.beats_chance:
        scores = ", ".join(f"{each} {score:.2f}" for each, score in race.finalists().items())
        return race.leader, f"The separation of people on {race.faces} of these faces was: {scores}."
    is_scaling_given = len({each.scaling for each in embedder.formats}) == 1
    is_certain = _pair_counts(people[: race.faces])[0] >= _LEAST_PAIRS_TO_REFUSE or not any(race.finalists().values())
    if is_scaling_given or not is_certain:
        return likeliest, "That is a guess, since no format told these people apart better than chance."
    return None, (
        f"The model tells nobody apart: on {race.faces} of these faces, no scaling or order of colours does better "
        "than chance. Check that it is a face embedder, and that the labels go with the images. "
        "To use it all the same, give --scaling."
    )


class _Race:
    """The state of the trial.

    Attributes:
        faces: How many faces the formats that are still in the race have embedded.
        leader: The best format so far.
        beats_chance: Whether the leader tells people apart.
    """

    def __init__(self, embedder: ImageEmbedder, pixels: np.ndarray, people: np.ndarray) -> None:
        self.embedder = embedder
        self.pixels = pixels
        self.people = people
        self.embeddings = {each: torch.empty(0) for each in embedder.formats}
        self.separations: dict[PixelFormat, _Separation] = {}
        self.faces = 0
        self.leader = embedder.formats[0]
        self.beats_chance = False

    def run(self) -> None:
        """Add faces until one format is left or the faces run out."""
        for faces in sorted({min(faces, len(self.people)) for faces in _ROUNDS}):
            if len(self.embeddings) == 1:
                break
            for each in list(self.finalists())[_MOST_EMBEDDINGS // faces :]:
                self.embeddings.pop(each, None)
            self._embed_up_to(faces)
            if min(_pair_counts(self.people[:faces])) >= _LEAST_PAIRS:
                self._judge()

    def finalists(self) -> dict[PixelFormat, float]:
        """Return the separation of each format in the last round, the best first."""
        return dict(sorted(((each, s.value) for each, s in self.separations.items()), key=lambda item: -item[1]))

    def _embed_up_to(self, faces: int) -> None:
        inputs = to_inputs(torch.from_numpy(self.pixels[self.faces : faces]))
        for each in track(list(self.embeddings), len(self.embeddings), "Trying pixel formats"):
            new = self.embedder.fed_as(each).embed(inputs.to(self.embedder.device)).cpu()
            self.embeddings[each] = torch.cat([self.embeddings[each], new])
        self.faces = faces

    def _judge(self) -> None:
        """Find the leader, and drop the formats that cannot be usefully better than it."""
        self.separations = {
            each: _Separation(rows, self.people[: self.faces]) for each, rows in self.embeddings.items()
        }
        best = max(self.separations, key=lambda each: self.separations[each].value)
        likeliest = next(iter(self.separations))
        lead, error = self.separations[best].lead_over(self.separations[likeliest])
        self.leader = best if lead > _ERRORS_TO_OVERRULE * error else likeliest
        leading = self.separations[self.leader]
        self.beats_chance = self.separations[best].beats_chance()
        if not self.beats_chance:
            return
        for each, separation in self.separations.items():
            lead, error = separation.lead_over(leading)
            if each != self.leader and lead + _STANDARD_ERRORS * error < _NEGLIGIBLE * leading.value:
                del self.embeddings[each]


class _Separation:
    """How well the (n, d) `embeddings` separate the (n,) `people`.

    Attributes:
        value: The mean cosine of one person's pairs minus that of two people's, over the latter's standard deviation.
        without_each: (n,) the same with each face left out in turn. The jackknife's standard errors come from these.
    """

    def __init__(self, embeddings: torch.Tensor, people: np.ndarray) -> None:
        unit = F.normalize(embeddings.double()).numpy()
        self.cosines = unit @ unit.T if np.isfinite(unit).all() else np.zeros((len(unit), len(unit)))
        self.is_other = people[:, None] != people
        self.is_same = ~self.is_other & ~np.eye(len(people), dtype=bool)

        other_mean = _means_over(self.is_other, self.cosines)
        other_variance = _means_over(self.is_other, self.cosines**2) - other_mean**2
        gap = _means_over(self.is_same, self.cosines) - other_mean
        values = np.where(other_variance > _LEAST_VARIANCE, gap / np.sqrt(other_variance.clip(_LEAST_VARIANCE)), 0)
        self.value = float(values[0])
        self.without_each = values[1:]

    def lead_over(self, other: "_Separation") -> tuple[float, float]:
        """Return the difference of the two values, and its standard error. Both must be of the same faces."""
        differences = self.without_each - other.without_each
        return self.value - other.value, math.sqrt((len(differences) - 1) * differences.var())

    def beats_chance(self) -> bool:
        """Return whether the AUC is significantly over 0.5, by the Mann-Whitney test."""
        pairs = np.triu_indices(len(self.cosines), 1)
        is_same = self.is_same[pairs]
        error = math.sqrt((1 / is_same.sum() + 1 / (~is_same).sum()) / 12)
        return self.value > 0 and roc_auc_score(is_same, self.cosines[pairs]) > 0.5 + _STANDARD_ERRORS * error


def _means_over(is_pair: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (1 + n,) means of the symmetric (n, n) `values` where `is_pair`: of all, and then without each face."""
    sums = np.append(0, (values * is_pair).sum(1))
    counts = np.append(0, is_pair.sum(1))
    # A face's pairs are in its row, and again in its column.
    return (sums.sum() - 2 * sums) / (counts.sum() - 2 * counts).clip(1)


def _pair_counts(people: np.ndarray) -> tuple[int, int]:
    """Return the number of pairs that show one person, and the number that show two."""
    sizes = np.unique(people, return_counts=True)[1]
    same = int((sizes * (sizes - 1)).sum()) // 2
    return same, math.comb(len(people), 2) - same
