"""The noise model of the audit and of training: which labels are wrong, from embeddings and given labels alone.

The steps' numbers are those of docs/noise-model.md. Each rank works on the embeddings of its own classes, and all get
the same results.
"""

import numpy as np
import torch
from torch import Tensor

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.distributed import from_main
from facenoise.noise.candidates import SURE, is_exhaustive, nearest_classes
from facenoise.noise.groups import FaceGroups
from facenoise.noise.hard_faces import face_shifts
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.noise.score_mixture import Evidence, Mixture, Posterior
from facenoise.noise.scores import Centroids, Scores, class_totals
from facenoise.noise.split_identities import ClassNeighbours, follow_to_roots, is_split_identity
from facenoise.noise.store import EmbeddingStore
from facenoise.noise.whitening import whitened

MIN_CLASS_SIZE = 3  # Of two images that disagree, nothing says which is wrong.
# Past this overlap, a set with 40% of wrong labels has about one verdict in ten wrong.
MAX_OVERLAP = 0.25
_MIN_SIGNAL = 5  # Standard errors. Chance gives one set in 3 million so much.
_FITTED_ON = 30_000  # Ample for a mixture of eight numbers, and for a slope in each of 512 directions.
_MERGE_PASSES = 3  # A class that gives up another's face may then show a third class's.
_LAST_PASSES = 2
_CONTEST_POWER = 4  # A stranger with half the owner's images leaves 94% for the owner, and with as many, 50%.
_TIE_BREAK = 0.01  # Of the earlier beliefs. Where other classes claim every face, the main face stays as it was.


def estimate_labels(
    embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator
) -> LabelEstimate:
    """Estimates, for each image, whether its label is right, and if not, whose face it is.

    It needs no noise rate and no threshold. Every rank must call it.

    Args:
        embeddings: N unit vectors, from a `run.scan` of all samples. A zero vector marks an unreadable image.
        labels: (N,) the given labels, from 0 to c − 1.
        classes: c.
        rng: `run.rng`.

    Returns:
        The probabilities of clean, closed-set and open-set, the evidence for them, and whether they are reliable.
    """
    with whitened(embeddings, labels, classes, rng) as faces:
        return Estimator(faces, labels, classes, rng).run()


class Estimator:
    """Steps 2 to 7, and what they share. After `run`, the attributes are its findings.

    Args:
        faces: N `whitened` embeddings.
        labels: (N,) the given labels.
        classes: c.
        rng: The same on every rank.
        silenced: (N,) bool, images that are judged but have no say, such as those with no face.

    Attributes:
        votes: (N,) 1, or 1/k for each of k copies in a class, or 0.
        beliefs: (N,) how far each image is believed to show its class's person.
        main_class: (c,) as in `LabelEstimate`, after the merges so far.
        merge_similarity: (c,) of a second name to its person.
        labels: (N,) each image's main class.
        strangers: (N,) how far each image is of the commonest unlisted person in its given class.
        candidates: (N, a few) each image's nearest classes, in the latest search.
    """

    # Of the latest pass.
    candidates: Tensor
    scores: Scores
    posterior: Posterior

    def __init__(
        self,
        faces: EmbeddingStore,
        labels: Tensor,
        classes: int,
        rng: np.random.Generator,
        silenced: Tensor | None = None,
    ) -> None:
        self.faces = faces
        self.given_labels = labels
        self.classes = classes
        self.rng = rng
        self.labels = labels
        self.main_class = torch.arange(classes, device=labels.device)
        self.merge_similarity = torch.zeros(classes, device=labels.device)
        self.sample_ids, self.sample_rows = faces.sample(_FITTED_ON, rng)
        self.readable = faces.for_each_row(lambda _, rows: rows.any(1).float()) > 0

        # Step 2.
        self.groups = FaceGroups(faces, labels, rng)
        has_say = (self.readable if silenced is None else self.readable & ~silenced).float()
        self.votes = has_say / self.groups.copies(has_say).clamp(min=1)
        self.beliefs = self.groups.largest(has_say, self.votes)

        self.mixture = Mixture.first(self.groups.same_person, labels.device)
        self.shifts = torch.zeros_like(self.beliefs)
        self.p_closed = torch.zeros_like(self.beliefs)
        self.strangers = torch.zeros_like(self.beliefs)
        self.overlap = 1.0

    def run(self) -> LabelEstimate:
        """Takes the steps in order."""
        self.candidates = nearest_classes(self.centroids(), self._worth_a_search(self.beliefs))
        if not self._can_judge():
            return self._believe_all()
        has_changed = False
        for _ in range(_MERGE_PASSES):
            self._judge()
            if self.reliable:
                has_changed |= self._merge_or_reseed()
        self._search_again(has_changed=has_changed)
        self._judge()
        if self.reliable:
            self._find_main_faces_again()
        for _ in range(_LAST_PASSES):
            self._judge()
        return self._conclude()

    @property
    def reliable(self) -> bool:
        return self.overlap < MAX_OVERLAP

    @property
    def checked(self) -> Tensor:
        """(N,) as in `LabelEstimate`."""
        return self.readable & (self.totals(torch.ones_like(self.votes))[self.labels] > MIN_CLASS_SIZE - 0.5)

    def centroids(self) -> Centroids:
        """Those that the present beliefs give."""
        return Centroids(self.faces, self.labels, self.classes, self.beliefs, self.votes)

    def totals(self, values: Tensor) -> Tensor:
        """(c,) the sum of the (N,) `values` in each main class, with copies counted once."""
        return class_totals(self.labels, values * self.votes, self.classes)

    def _can_judge(self) -> bool:
        """Whether there is a class to check, another to compare it with, and any sign that the labels mean anything."""
        has_two_classes = int((self.totals(self.beliefs) > 0).sum()) >= 2
        return has_two_classes and bool(self.checked[self.sample_ids].any()) and self.groups.signal > _MIN_SIGNAL

    def _worth_a_search(self, p_placed: Tensor) -> Tensor:
        """(N,) the images whose person is in doubt, and those that the mixture is fitted on."""
        return (p_placed < SURE).index_fill_(0, self.sample_ids, True) & self.readable

    def _search_again(self, *, has_changed: bool) -> None:
        """For the classes that have changed, and in a large set for the images that have come into doubt."""
        centroids = self.centroids()
        if has_changed or not is_exhaustive(centroids):
            p_placed = from_main(self.beliefs + self.posterior.p_nearest)
            self.candidates = nearest_classes(centroids, self._worth_a_search(p_placed), self.candidates)

    # Steps 3 to 5.

    def _judge(self) -> None:
        """One pass: scores every image, fits the mixture, and moves the beliefs half way to its verdicts."""
        ids = self.sample_ids
        centroids = self.centroids()
        self.scores = centroids.score(self.candidates, self.main_class)
        weights = (self.votes * self.checked)[ids]
        impostor_scores = centroids.impostor_scores(ids, self.sample_rows, self.rng)
        if not len(impostor_scores):  # Merges have left one person.
            return

        unclaimed = 1 - self.p_closed
        rivals = (self.totals(unclaimed)[self.labels] - unclaimed).clamp(min=0)
        evidence = Evidence(self.scores, self.shifts, rivals)
        sampled = evidence.select(ids)
        self.mixture = self.mixture.fit(sampled, impostor_scores, self.beliefs[ids], weights)
        self.posterior = self.mixture.posterior(evidence)
        overlap = self.mixture.overlap(sampled.scores, weights * self.posterior.p_genuine[ids] + 1e-9 * weights)
        self.overlap = float(from_main(overlap))

        probabilities = from_main(self.posterior.probabilities)
        self.p_closed = probabilities[:, CLOSED]
        # Where most faces are clear, a doubtful one is likely a look-alike, who would pull the centroid over.
        target = probabilities[:, CLEAN].square() if self.reliable else probabilities[:, CLEAN]
        self.beliefs = (self.beliefs + target) / 2  # A whole step could swing to and fro.
        surprises = self.mixture.surprises(sampled.scores)
        self.shifts = face_shifts(
            self.faces, self.labels, ids, self.sample_rows, surprises, weights * self.posterior.p_genuine[ids]
        )

    # Step 6.

    def _merge_or_reseed(self) -> bool:
        """Deals with each *lesser* class, which shows the face of a *greater*. Returns whether there was any.

        Either it is a second name of that person, and is merged. Or flipped labels have flooded it, and its own
        person is the largest group among its other faces.
        """
        centroids = self.centroids()
        sizes = centroids.sizes
        greatest, similarity = ClassNeighbours.of(centroids, self.mixture).greatest_with_same_face(sizes)
        is_lesser = from_main(greatest) != torch.arange(self.classes, device=sizes.device)
        lesser = is_lesser.nonzero()[:, 0]
        if not len(lesser):
            return False
        greater = greatest[lesser]

        probabilities = self.posterior.probabilities
        unclaimed = probabilities[:, OPEN] * (self.votes > 0) * torch.isin(self.labels, torch.cat([lesser, greater]))
        runner_up = self.groups.largest(unclaimed, self.votes)
        purity = sizes / (sizes + self.totals(unclaimed / 2 + runner_up))  # Faces that agree count for more.
        totals = self.votes @ probabilities
        is_split = is_split_identity(
            here=sizes[lesser],
            elsewhere=class_totals(greatest, sizes, self.classes)[greater] - sizes[lesser],
            purity=purity[lesser].minimum(purity[greater]),  # Either of the two may be the flooded one.
            flip_odds=totals[CLOSED] / totals[CLEAN].clamp(min=1),
        )
        is_split = from_main(is_split.long()) > 0

        self.beliefs = runner_up.where(torch.isin(self.labels, lesser[~is_split]), self.beliefs)
        self.main_class[lesser[is_split]] = greater[is_split]
        self.merge_similarity[lesser[is_split]] = similarity[lesser[is_split]]
        self.main_class = follow_to_roots(self.main_class)
        self.labels = self.main_class[self.given_labels]
        return True

    def _find_main_faces_again(self) -> None:
        """Step 2 once more, without the faces that other classes claim."""
        sizes = self.totals(self.beliefs)
        other_is_larger = sizes[self.scores.nearest_other] > sizes[self.labels]
        p_claimed = self.posterior.p_nearest.maximum(self.posterior.p_matches_other * other_is_larger)
        allowed = (1 - p_claimed + _TIE_BREAK * self.beliefs).clamp(0, 1) * (self.votes > 0)
        self.beliefs = self.groups.largest(allowed, self.votes)

    # Step 7.

    def _conclude(self) -> LabelEstimate:
        checked = self.checked
        nearest_other = self.scores.nearest_other
        p_clean, p_closed, p_open = self.posterior.probabilities.unbind(1)

        # A stranger who nearly outnumbers a class's person may be its real owner. No face is moved there for sure.
        self.strangers = self.groups.largest(p_open.where(checked & (p_open > 0.5), 0) * (self.votes > 0), self.votes)
        contest = self.totals(self.strangers) / self.totals(p_clean).clamp(min=1)
        p_owner_is_right = 1 / (1 + contest**_CONTEST_POWER)

        # A face in a tiny class is wrong only if it is clearly somebody whose class is large enough to check.
        other_is_checked = self.totals(checked)[nearest_other] > 0
        can_move = (checked | other_is_checked) & self.readable & (nearest_other != self.labels)
        p_nearest = from_main(self.posterior.p_nearest * p_owner_is_right[nearest_other] * can_move)
        p_closed = from_main(p_closed.where(checked, p_nearest))
        p_clean = from_main(p_clean.where(checked, (1 - p_nearest) * self.readable))
        return self._estimate(p_clean, p_closed, p_nearest)

    def _believe_all(self) -> LabelEstimate:
        self.scores = self.centroids().score(self.candidates, self.main_class)
        never = torch.zeros_like(self.beliefs)
        return self._estimate(self.readable.float(), never, never)

    def _estimate(self, p_clean: Tensor, p_closed: Tensor, p_nearest: Tensor) -> LabelEstimate:
        checked = self.checked
        return LabelEstimate(
            p_clean=p_clean,
            p_closed=p_closed,
            p_open=(1 - p_clean - p_closed).clamp(min=0),
            p_nearest=p_nearest,
            nearest_other=self.scores.nearest_other,
            own_scores=self.scores.own,
            other_scores=self.scores.other,
            checked=checked,
            main_class=self.main_class,
            noise_rate=float(from_main(((1 - p_clean) * checked).sum() / checked.sum().clamp(min=1))),
            overlap=self.overlap,
            reliable=self.reliable,
        )
