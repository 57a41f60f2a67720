"""Step 2 of docs/noise-model.md: finds copies, and groups of similar faces, within each class.

It compares pairs of images, because a class's centroid would blur two people into one.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from facenoise.data.dataset import rank_in_class
from facenoise.distributed import all_sum, from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.scores import class_totals

# All pairs in a class are compared, so a larger class is split at random into pieces of at most this many images.
_PIECE = 256
_WINDOWS = {"cpu": 128, "cuda": 2048}  # Roughly this many images, in whole pieces, are compared in one matrix product.
# The number of pairs that are sampled within classes, and also across them. It is ample to fit three parameters.
_PAIRS = 20_000
_EM_STEPS = 20
# The bounds on the share of within-class pairs that show one person, which is (1 − noise rate)².
_SAME_PERSON_SHARES = (0.15, 0.9)
# The deviation of cosines between one person's photos, as a multiple of the deviation between different people.
_PAIR_SPREAD = 1.3
# On a scale where a random pair's cosine is 0 and one person's mean cosine is 1, two faces are *linked* above this
# level. A level above 0.5 keeps look-alikes out of a group. Later steps let the person's hard photos back in.
_LINK_LEVEL = 0.65
_LONE_LINK = 0.1  # The floor on an image's link to itself, which gives a centroid to a class whose faces all differ.
_SAME_PICTURE = 0.999  # Pairs above this cosine are identical, and say nothing about how alike two photos are.
# Two images are copies if their distance is below this share of the distance between two photos of a person.
_COPY_DISTANCE = 0.15
_MIN_COPY_COSINE = 0.9  # Copies must also pass this cosine, even if a weak embedder puts a person's photos far apart.
# On a scale where one person's mean cosine is 0 and identical pictures have 1, a group above this level counts as the
# frames of one video. A lower level would also discount people whose photos are merely uniform.
_FRAME_LEVEL = 0.4
# A class's second group is *foreign*, meaning another person, if its mean cosine to the main group is below this share
# of the mean cosine among its own members. One person's profiles or masked photos also form a group, but that usually
# stays above this level.
_OTHER_PERSON_LEVEL = 0.3
# The least soft count of photos in a second group. Two hard photos of the main person can be alike by chance.
_MIN_SECOND_GROUP = 2.5
# A photo that a user has confirmed adds this many photos to its group, and one of somebody else takes as many away.
# With more, confirming two hard photos would hand them the folder.
KNOWN_WEIGHT = 4
_COHERENT_DEVIATIONS = 3  # A second group's mean cosine must also be this many deviations above that of random pairs.


def copy_cosine(usual_cosine: float) -> float:
    """Return the cosine above which two images are one picture, given the mean cosine between a person's photos."""
    return max(1 - _COPY_DISTANCE * (1 - usual_cosine), _MIN_COPY_COSINE)


class FaceGroups:
    """Finds groups of similar faces within the given classes. What counts as similar is measured on the set itself.

    Args:
        faces: N whitened embeddings. All the embeddings of a class must be on one rank.
        labels: (N,) the given labels.
        rng: The generator that splits large classes and samples the pairs.

    Attributes:
        random_cosine: The median cosine of pairs from different classes.
        deviation: The standard deviation of those cosines.
        same_person: The mean cosine between two photos of a person, minus `random_cosine`.
        signal: The z-score by which within-class pairs are more alike than other pairs. It is near 0 if the embeddings
            are unrelated to the labels, even when groups form by chance.
        usual_cosine: The mean cosine between two photos of a person.
        copy_cosine: The threshold above which two images are the same picture.
    """

    def __init__(self, faces: EmbeddingStore, labels: Tensor, rng: np.random.Generator) -> None:
        self.faces = faces
        self._labels = labels
        shuffled = torch.from_numpy(rng.permutation(len(labels))).to(labels.device)
        by_class = shuffled[labels[shuffled].argsort(stable=True)]
        self._pieces = _cut_into_pieces(labels, by_class)
        measured = _measure_pairs(*_sample_pairs(faces, labels, by_class, rng))
        self.random_cosine, self.deviation, self.same_person, self.signal = from_main(measured).tolist()
        self.usual_cosine = min(self.random_cosine + self.same_person, 0.99)
        self.copy_cosine = copy_cosine(self.usual_cosine)
        self._frame_cosine = 1 - (1 - _FRAME_LEVEL) * (1 - self.usual_cosine)

    def weigh(self, allowed: Tensor) -> tuple[Tensor, Tensor]:
        """Weigh the images so that repeating a picture, or filming a face, does not multiply its influence.

        Args:
            allowed: (N,) 1 for the images that count, and 0 for the others.

        Returns:
            votes: (N,) 1/k for each of k copies of a picture in a class, and 0 for an image that is not allowed.
            photo_weights: (N,) the votes, reduced further for the frames of a video. Summed over a group, this is
                the effective number of independent photos: n frames with the correlation ρ are worth
                n / (1 + (n − 1)ρ).
        """
        votes = torch.zeros_like(allowed)
        photo_weights = torch.zeros_like(allowed)
        for ids, cosines, same_piece in self._windows(allowed):
            is_copy = same_piece & (cosines > self.copy_cosine)
            own_votes = allowed[ids] / (is_copy.float() @ allowed[ids]).clamp(min=1)
            # Negative correlations are kept in the sum, so that the spread of ordinary photos cancels out.
            correlations = (cosines - self._frame_cosine) / (1 - self._frame_cosine)
            redundancy = (self._links(cosines, same_piece) * ~is_copy * correlations) @ own_votes
            votes[ids] = own_votes
            photo_weights[ids] = own_votes / (1 + redundancy.clamp(min=0))
        return all_sum(votes), all_sum(photo_weights)

    def largest(self, allowed: Tensor, photo_weights: Tensor, is_owner: Tensor | None = None) -> Tensor:
        """Return how far each image belongs to the largest group of like faces in its class.

        Args:
            allowed: (N,) from 0 to 1, how far each image may be in a group.
            photo_weights: (N,) how much each image counts towards a group's size.
            is_owner: (N,) 1 if the image is known to show its class's person, −1 if it is known not to, and else 0.

        Returns:
            (N,) from 0 to `allowed`. If the embedder cannot recognise people, it is nearly uniform within a class.
        """
        membership = torch.zeros_like(allowed)
        pull = photo_weights if is_owner is None else photo_weights * (1 + KNOWN_WEIGHT * is_owner)
        for ids, cosines, same_piece in self._windows(allowed):
            links = self._links(cosines, same_piece)
            say = allowed[ids] * photo_weights[ids]
            support = allowed[ids] * (links @ (allowed[ids] * pull[ids])).clamp(min=0)
            best_linked = (same_piece * (support + 1e-9)).argmax(1)
            group = say * links.gather(1, best_linked[:, None])[:, 0]
            # One link may be chance, so membership goes by the share of the group that a face links to.
            membership[ids] = allowed[ids] * (links @ group) / (same_piece.float() @ group).clamp(min=1e-6)
        return self._same_person_in_all_pieces(all_sum(membership), allowed, photo_weights)

    def foreign_group(self, main: Tensor, allowed: Tensor, photo_weights: Tensor) -> Tensor:
        """Return (N,) whether each image belongs to a second group in its class that is clearly another person.

        Judged one by one, the faces of somebody who slightly resembles the main person could pass for hard photos. Each
        one that passed would pull the centroid towards the others. Judged as a group, they do not pass.

        Args:
            main: (N,) how far each image belongs to its class's largest group.
            allowed: (N,) from 0 to 1, how far each image may be in a group.
            photo_weights: (N,) how much each image counts towards a group's size.
        """
        classes = int(self._labels.max()) + 1
        second = self.largest(allowed * (main < 0.5), photo_weights) * photo_weights
        second_photos = class_totals(self._labels, second, classes)
        has_second_group = (second_photos > _MIN_SECOND_GROUP)[self._labels]

        # Compute each image's mean cosine to the main group and to the second group, minus a random pair's cosine.
        weights = torch.stack([main * photo_weights, second], dim=1)
        excess = torch.zeros_like(weights)
        for ids, cosines, same_piece in self._windows(allowed * has_second_group):
            others = (same_piece & (cosines <= self.copy_cosine)).float()
            totals = (others * (cosines - self.random_cosine)) @ weights[ids]
            excess[ids] = totals / (others @ weights[ids]).clamp(min=1e-6)
        to_main, to_second = all_sum(excess).unbind(1)

        across, within = (
            class_totals(self._labels, second * values, classes) / second_photos.clamp(min=1e-6)
            for values in (to_main, to_second)
        )
        is_coherent = within > _COHERENT_DEVIATIONS * self.deviation
        is_another_person = is_coherent & (across < _OTHER_PERSON_LEVEL * within.clamp(max=self.same_person))
        is_member = to_second > to_main.clamp(min=_OTHER_PERSON_LEVEL * self.same_person)
        return is_another_person[self._labels] & is_member

    def _same_person_in_all_pieces(self, membership: Tensor, allowed: Tensor, photo_weights: Tensor) -> Tensor:
        """Return the (N,) `membership`, in which every large class follows the piece that has its largest group.

        If a class holds two people in similar numbers, its pieces may each have chosen a different one.
        """
        is_large = self._labels.bincount() > _PIECE
        if not is_large.any():
            return membership
        in_large_class = is_large[self._labels]
        large_classes = int(is_large.sum())
        large_class = (is_large.cumsum(0) - 1)[self._labels].clamp(min=0)

        weights = membership * photo_weights * in_large_class
        group_sizes = class_totals(self._pieces, weights, int(self._pieces.max()) + 1)
        rank_of_piece = group_sizes.argsort(stable=True).argsort()[self._pieces] * in_large_class
        best_rank = rank_of_piece.new_zeros(large_classes).scatter_reduce_(0, large_class, rank_of_piece, "amax")
        weights = weights * (rank_of_piece == best_rank[large_class])
        means = self.faces.sums(large_class, weights, large_classes)
        means /= class_totals(large_class, weights, large_classes).clamp(min=1e-6)[:, None]

        mean_cosines = self.faces.for_each_row(lambda ids, rows: (rows * means[large_class[ids]]).sum(1))
        return (allowed * self._p_same_person(mean_cosines)).where(in_large_class, membership)

    def _p_same_person(self, cosines: Tensor) -> Tensor:
        return _log_odds(cosines - self.random_cosine, self.same_person, self.deviation, _LINK_LEVEL).sigmoid()

    def _links(self, cosines: Tensor, same_piece: Tensor) -> Tensor:
        """Return (n, n) the probability that each pair of images shows one person.

        An image always resembles itself and its copies, which proves nothing. So those entries are replaced by its
        strongest link to a different picture.
        """
        is_copy = same_piece & (cosines > self.copy_cosine)
        links = self._p_same_person(cosines) * (same_piece & ~is_copy)
        return torch.where(is_copy, links.amax(1, keepdim=True).clamp(min=_LONE_LINK), links)

    def _windows(self, allowed: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield this rank's `allowed` images in batches: (n,) ids, (n, n) cosines, and (n, n) whether in one piece."""
        is_allowed = allowed > 0
        sizes = self._pieces[is_allowed].bincount(minlength=int(self._pieces.max()) + 1)
        window_of_piece = (sizes.cumsum(0) - sizes) // _WINDOWS[allowed.device.type]
        for ids, rows in self.faces.own_groups(window_of_piece[self._pieces].where(is_allowed, -1)):
            yield ids, rows @ rows.T, self._pieces[ids, None] == self._pieces[ids]


def _cut_into_pieces(labels: Tensor, by_class: Tensor) -> Tensor:
    """Return (N,) the number of each image's piece. `by_class` holds the ids, sorted by label."""
    sizes = labels.bincount()
    counts = (sizes + _PIECE - 1) // _PIECE
    ranks = torch.empty_like(labels)
    ranks[by_class] = torch.from_numpy(rank_in_class(labels[by_class].cpu().numpy())).to(labels.device)
    return (counts.cumsum(0) - counts)[labels] + ranks % counts[labels]


def _sample_pairs(
    faces: EmbeddingStore, labels: Tensor, by_class: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the cosines of random pairs of different, readable pictures: first within a class, then across two."""
    count = len(labels)

    def cosines(first: np.ndarray, second: np.ndarray, *, classmates: bool) -> Tensor:
        first_ids, second_ids = by_class[torch.from_numpy(np.stack([first, second % count])).to(labels.device)]
        values = (faces.rows(first_ids) * faces.rows(second_ids)).sum(1)
        is_wanted = (labels[first_ids] == labels[second_ids]) == classmates
        return values[is_wanted & (values != 0) & (values < _SAME_PICTURE)]

    # In `by_class`, the next three images after an image are usually in its class. No pair is drawn twice.
    first, step = np.divmod(rng.choice(3 * count, min(3 * count, _PAIRS), replace=False), 3)
    of_one_class = cosines(first, first + step + 1, classmates=True)
    return of_one_class, cosines(first, rng.integers(count, size=len(first)), classmates=False)


def _measure_pairs(classmates: Tensor, random: Tensor) -> Tensor:
    """Return (4,) `random_cosine`, `deviation`, `same_person` and `signal` of `FaceGroups`.

    Within-class pairs are a mixture of random pairs and pairs of one person, which EM separates.
    """
    if not len(classmates) or len(random) < 2:
        return classmates.new_tensor([0, 1, 0.5, 0])
    deviation = random.std().clamp(min=1e-3)
    excess = classmates - random.median()
    standard_error = deviation * math.sqrt(1 / len(classmates) + 1 / len(random))
    signal = (classmates.mean() - random.mean()) / standard_error

    share = excess.new_tensor(sum(_SAME_PERSON_SHARES) / 2)
    same_person = (excess.mean() / share).minimum(excess.quantile(0.9)).clamp(min=0.01)
    for _ in range(_EM_STEPS):
        is_same = (_log_odds(excess, same_person, deviation, level=0.5) + share.logit()).sigmoid() + 1e-9
        share = is_same.mean().clamp(*_SAME_PERSON_SHARES)
        same_person = (is_same @ excess / is_same.sum()).clamp(min=0.01)
    return torch.stack([random.median(), deviation, same_person, signal])


def _log_odds(excess: Tensor, same_person: Tensor | float, deviation: Tensor | float, level: float) -> Tensor:
    """Return the log odds that a pair shows one person, from the `excess` of its cosine over a random pair's.

    The odds are even at `level` × `same_person`. For two Gaussians with equal priors, the level is 0.5.
    """
    return (excess - level * same_person) * same_person / (_PAIR_SPREAD * deviation) ** 2
