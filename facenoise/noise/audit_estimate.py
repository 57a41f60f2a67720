"""The estimate that an audit uses: from embeddings and labels to the probabilities of each verdict.

The steps' numbers are those of docs/audit.md. Throughout, `weights` is (N,): how far each image is believed to show
its class's own person, and so its say in the class's centroid.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.noise_types import CLEAN
from facenoise.errors import require
from facenoise.noise.evidence import MIN_CLASS_SIZE
from facenoise.noise.expected_scores import expected_shifts
from facenoise.noise.groups import LOOSE, STRICT, FaceGroups
from facenoise.noise.score_mixture import Posterior, Scores, fit_mixture
from facenoise.noise.search import Searcher
from facenoise.noise.split_identities import find_shared_faces, is_split_identity
from facenoise.noise.store import EmbeddingStore
from facenoise.noise.views import even_sample
from facenoise.progress import log

# How often each step repeats. A pass changes less than the one before, and reads all the embeddings several times.
_MERGE_PASSES = 3
_REGROUP_PASSES = 2
_REWEIGHT_PASSES = 3

_CANDIDATES = 4  # The search over all classes is the costly step, so later passes only score so many classes again.
_IMPOSTOR_DRAWS = 4  # Random classes for each sampled image. They fix only a mean and a deviation.
_MIN_WEIGHT = 1e-3  # Added to each, so that a class whose labels all seem wrong still has a centroid.
_TIE_BREAK = 0.01  # Of the earlier weights. Where other classes claim every face, the main face stays as it was.
_P_OWNER_AMONG_STRANGERS = 0.9  # That a class of faces that all differ has its own person among them.


@dataclass(frozen=True)
class AuditEstimate:
    """What an audit finds out about N images and c classes.

    Attributes:
        probabilities: (N, 3) clean, closed-set and open-set.
        reliable: False if the embedder is too weak for them to be believed.
        own_scores: (N,) the cosine to the rest of the given person's images.
        nearest_other: (N,) the nearest class of another person.
        nearest_classes: (N, 2) the two nearest classes, of which the given one may be one.
        checked: (N,) bool: the image is readable, and its person has at least `MIN_CLASS_SIZE` readable images.
        main_class: (c,) the class that stands for each class's person: itself, unless it is a second name.
        stranger_images: (c,) the most of the class's open-set images that are one person. It is a soft count.
    """

    probabilities: Tensor
    reliable: bool
    own_scores: Tensor
    nearest_other: Tensor
    nearest_classes: Tensor
    checked: Tensor
    main_class: Tensor
    stranger_images: Tensor


@dataclass(frozen=True)
class _Pass:
    """The result of steps 4 and 5. Its other fields are as in `AuditEstimate`."""

    posterior: Posterior
    own_scores: Tensor
    nearest_other: Tensor
    checked: Tensor


def estimate_for_audit(
    unit: EmbeddingStore, centred: EmbeddingStore, labels: Tensor, classes: int, searcher: Searcher
) -> AuditEstimate:
    """Estimates which labels are wrong, and which classes are one person.

    Args:
        unit: The `unit_view` of the N embeddings. A zero row marks an unreadable image.
        centred: Their `centred_view`, in which faces are compared.
        labels: (N,) the given labels, from 0 to c − 1, on the CPU.
        classes: c.
        searcher: Finds the nearest classes.

    Raises:
        UserError: If an embedding is not finite, or fewer than 2 classes have a readable image.
    """
    estimator = _Estimator(unit, centred, labels, classes, searcher)

    log.info("Finding each identity's main face.")
    weights = estimator.find_main_faces()
    estimator.search_nearest_classes(weights)

    log.info("Looking for people with two names.")
    weights = estimator.merge_split_identities(weights)

    log.info("Judging the labels.")
    for _ in range(_REGROUP_PASSES):
        weights = estimator.find_main_faces_again(weights)
    for _ in range(_REWEIGHT_PASSES):  # Step 6.
        latest = estimator.score_and_fit(weights)
        p_clean = latest.posterior.probabilities[:, CLEAN]
        weights = (weights + p_clean * estimator.readable) / 2
    return estimator.conclude(latest)


class _Estimator:
    """The steps, and what they share.

    Attributes:
        given_labels: (N,) as they came.
        main_class: (c,) as in `AuditEstimate`, after the merges so far.
        labels: (N,) each image's main class.
        readable: (N,) bool.
        candidates: (N, `_CANDIDATES`) each image's nearest classes, in the latest search.
    """

    candidates: Tensor

    def __init__(
        self, unit: EmbeddingStore, centred: EmbeddingStore, labels: Tensor, classes: int, searcher: Searcher
    ) -> None:
        self.unit = unit
        self.centred = centred
        self.classes = classes
        self.searcher = searcher
        self.given_labels = labels
        self.main_class = torch.arange(classes)
        self.labels = labels
        self.readable = torch.cat([rows.any(1) for _, rows in unit.chunks()])
        are_finite = all(rows.isfinite().all() for _, rows in unit.chunks())
        require(are_finite, "Some embeddings are not finite. Check the model.")
        require(len(labels[self.readable].unique()) >= 2, "An audit needs readable images of at least 2 identities.")
        self.groups = FaceGroups(centred, labels)

    def _class_totals(self, values: Tensor) -> Tensor:
        """(c,) the sum of the (N,) `values` in each main class."""
        return self.labels.bincount(values.float(), self.classes)

    # Step 1: each identity's main face.

    def find_main_faces(self) -> Tensor:
        """The first weights: who is in the largest group of their class."""
        return self.groups.largest(self.labels, self.readable.float(), STRICT)

    def find_main_faces_again(self, weights: Tensor) -> Tensor:
        """New weights. With the faces that other classes claim out of the way, links can be looser."""
        latest = self.score_and_fit(weights)
        posterior = latest.posterior
        sizes = self._class_totals(weights)
        other_is_larger = sizes[latest.nearest_other] > sizes[self.labels]
        p_claimed = posterior.p_belongs_to_other.maximum(posterior.p_matches_other * other_is_larger)
        allowed = (1 - p_claimed) * self.readable + _TIE_BREAK * weights
        return self.groups.largest(self.labels, allowed, LOOSE)

    # Step 2: each image's nearest identities.

    def search_nearest_classes(self, weights: Tensor) -> None:
        """Sets `candidates`."""
        centroids = F.normalize(self.centred.own_sums(self.labels, weights, self.classes))
        search = self.searcher(centroids, _CANDIDATES)
        found = []
        for _, rows in self.centred.chunks():
            _, classes = search(rows)
            found.append(classes.int())
        self.candidates = torch.cat(found)

    # Step 3: two names of one person.

    def merge_split_identities(self, weights: Tensor) -> Tensor:
        """Updates `main_class`, `labels` and `candidates`, and returns new weights."""
        changed = False
        for _ in range(_MERGE_PASSES):  # A class that gives up another's face may then show a third class's.
            lesser, greater = find_shared_faces(self.centred, self.labels, weights, self.classes, self.searcher)
            if not len(lesser):
                break
            posterior = self.score_and_fit(weights).posterior
            if not posterior.reliable:
                break
            weights = self._merge_or_reseed(lesser, greater, weights, posterior)
            changed = True
        if changed:
            self.search_nearest_classes(weights)
        return weights

    def _merge_or_reseed(self, lesser: Tensor, greater: Tensor, weights: Tensor, posterior: Posterior) -> Tensor:
        """Each `lesser` class shows its `greater` class's face. Returns the new weights.

        Either it is a second name of that person, and is merged. Or flipped labels have flooded it, and its own
        person is the largest group among its other faces.
        """
        p_clean, p_closed, p_open = posterior.probabilities.unbind(1)
        flip_odds = float(p_closed.sum() / p_clean.sum().clamp(min=1))
        sizes = self._class_totals(weights)
        images_of_face = sizes + greater.bincount(sizes[lesser], self.classes)
        elsewhere = images_of_face[greater] - sizes[lesser]

        is_involved = torch.isin(self.labels, torch.cat([lesser, greater]))
        unclaimed = p_open * self.readable * is_involved
        runner_up = self.groups.largest(self.labels, unclaimed, STRICT)
        purity = sizes / (sizes + self._class_totals(unclaimed / 2 + runner_up))  # Faces that agree count for more.
        pair_purity = purity[lesser].minimum(purity[greater])  # Either of the two may be the flooded one.
        is_split = is_split_identity(sizes[lesser], elsewhere, pair_purity, flip_odds)

        in_flooded_class = torch.isin(self.labels, lesser[~is_split])
        self.main_class[lesser[is_split]] = greater[is_split]
        self.main_class = follow_to_roots(self.main_class)
        self.labels = self.main_class[self.given_labels]
        return torch.where(in_flooded_class, runner_up, weights)

    # Steps 4 and 5: two scores for each image, allowing for hard faces, and their mixture.

    def score_and_fit(self, weights: Tensor) -> _Pass:
        """Scores every image against the centroids that `weights` give, and fits the mixture to the scores."""
        centroid_weights = weights + _MIN_WEIGHT
        sums = self.centred.own_sums(self.labels, centroid_weights, self.classes)
        centroids = F.normalize(sums)
        own_scores, other_scores, nearest_other = self._score(centroid_weights, sums, centroids)

        checked = self.readable & (self._class_totals(self.readable)[self.labels] >= MIN_CLASS_SIZE)
        support = self._support(weights) * checked
        sizes = self._class_totals(weights)
        own_shift, other_shift = expected_shifts(
            self.unit,
            own_scores,
            weights * support,
            own_sizes=sizes[self.labels] - weights,
            other_sizes=sizes[nearest_other],
        )
        scores = Scores(own_scores, other_scores, support, own_shift, other_shift)
        posterior = fit_mixture(scores, self._impostor_scores(centroids), checked)
        return _Pass(posterior, own_scores, nearest_other, checked)

    def _score(self, weights: Tensor, sums: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(N,) each: the cosine to the rest of the image's class, that to the nearest other class, and that class."""
        own_scores = torch.empty_like(weights)
        other_scores = torch.empty_like(weights)
        nearest_other = torch.empty_like(self.labels)
        for ids, rows in self.centred.chunks():
            labels = self.labels[ids]
            # An image is left out of its own centroid, or a wrong label would confirm itself.
            own_scores[ids] = F.cosine_similarity(rows, sums[labels] - weights[ids, None] * rows)

            candidates = self.main_class[self.candidates[ids]]
            cosines = torch.stack([(centroids[column] * rows).sum(1) for column in candidates.T], dim=1)
            best = cosines.where(candidates != labels[:, None], -1).max(1)
            other_scores[ids] = best.values
            nearest_other[ids] = candidates.gather(1, best.indices[:, None])[:, 0]
        return own_scores, other_scores, nearest_other

    def _support(self, weights: Tensor) -> Tensor:
        """(N,) P(another image of the class shows its person): 1 − Π(1 − weight), over those other images."""
        log_misses = (-weights.clamp(max=1 - 1e-4)).log1p()
        log_all_others_miss = (self._class_totals(log_misses)[self.labels] - log_misses).clamp(max=0)
        return -log_all_others_miss.expm1()

    def _impostor_scores(self, centroids: Tensor) -> Tensor:
        """Cosines of a sample of the images to the classes of random other images."""
        generator = torch.Generator().manual_seed(0)
        ids = even_sample(len(self.labels))
        rows = self.centred.rows(ids)
        scores = []
        for _ in range(_IMPOSTOR_DRAWS):
            drawn = self.labels[torch.randint(len(self.labels), ids.shape, generator=generator)]
            is_impostor = (drawn != self.labels[ids]) & self.readable[ids]
            scores.append((rows * centroids[drawn]).sum(1)[is_impostor])
        return torch.cat(scores)

    # Step 7, after the cases that the mixture cannot decide.

    def conclude(self, latest: _Pass) -> AuditEstimate:
        """The final probabilities, and the second person in each class."""
        p_clean, p_closed, p_open = self._final_probabilities(latest)
        in_stranger_group = self.groups.largest(self.given_labels, p_open * latest.checked, STRICT)
        return AuditEstimate(
            probabilities=torch.stack([p_clean, p_closed, p_open], dim=1),
            reliable=latest.posterior.reliable,
            own_scores=latest.own_scores,
            nearest_other=latest.nearest_other,
            nearest_classes=self.candidates[:, :2].long(),
            checked=latest.checked,
            main_class=self.main_class,
            stranger_images=self.given_labels.bincount(in_stranger_group, self.classes),
        )

    def _final_probabilities(self, latest: _Pass) -> tuple[Tensor, Tensor, Tensor]:
        p_clean, p_closed, _ = latest.posterior.probabilities.unbind(1)

        # Where no two faces of a class agree, at most one is its person, and nothing says which.
        agrees_with_class = latest.own_scores > self.groups.cosine_at(LOOSE)
        class_agrees = self._class_totals(p_clean * agrees_with_class)[self.labels] > 0.5
        possible_owners = self._class_totals(1 - p_closed)[self.labels].clamp(min=1)
        p_owner = _P_OWNER_AMONG_STRANGERS * (1 - p_closed) / possible_owners
        p_clean = torch.where(class_agrees, p_clean, p_owner)

        # A face in a tiny class is wrong only if it is clearly somebody whose class is large enough to check.
        other_is_checked = self._class_totals(latest.checked)[latest.nearest_other] > 0
        can_be_closed = (latest.checked | other_is_checked) & self.readable & (latest.nearest_other != self.labels)
        p_closed = p_closed * can_be_closed
        p_clean = torch.where(latest.checked, p_clean, (1 - p_closed) * self.readable)
        return p_clean, p_closed, (1 - p_clean - p_closed).clamp(min=0)


def follow_to_roots(parents: Tensor) -> Tensor:
    """Where each chain ends, if position i points to `parents[i]` and an end points to itself."""
    while not torch.equal(parents, parents[parents]):
        parents = parents[parents]
    return parents
