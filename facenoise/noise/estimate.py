"""Estimates which labels are wrong, from embeddings and given labels alone. Audits and training both use it.

The steps are numbered as in docs/noise-model.md. Each rank works on the embeddings of its own classes, and all ranks
get the same results.

These terms are used throughout the package:

    - A person is *listed* if a class is named after them, and is otherwise a *stranger*.
    - A class's *owner* is the person that it is named after. Its *main face* is the most frequent face in it.
    - A class is *flooded* if wrong labels have made somebody else its main face. It is then *re-seeded*: its centroid
        starts again from the *runner-up*, the largest group of its faces that matches no other class.
    - A *second name* is a further class of a person who already has one.
"""

import numpy as np
import torch
from torch import Tensor

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.distributed import from_main
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.candidates import SURE, is_exhaustive, nearest_classes
from facenoise.noise.groups import FaceGroups
from facenoise.noise.hard_faces import face_shifts
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.noise.score_mixture import Evidence, Mixture, Posterior
from facenoise.noise.scores import Centroids, Scores, class_totals
from facenoise.noise.split_identities import (
    ClassNeighbours,
    best_in_group,
    follow_to_roots,
    is_comparable,
    is_likely_owner,
    is_split_identity,
)
from facenoise.noise.whitening import whitened

# A class needs this many pictures to be checked. If only two images disagree, nothing says which is wrong.
MIN_CLASS_SIZE = 3
# The estimate is reliable while the score overlap is below this limit. The score overlap is the share of right labels
# that score below the 99th percentile of impostors. At the limit, a set with 40% wrong labels gets about one verdict in
# ten wrong.
MAX_OVERLAP = 0.25
# The least `FaceGroups.signal` at which labels are judged. Meaningless labels reach it in one set of 3 million.
_MIN_SIGNAL = 5
# The size of the sample that the mixture and the regression of step 4 are fitted on.
_FITTED_ON = 30_000
# Classes are compared several times, because a class that gives up one intruder may then reveal another.
_MERGE_PASSES = 3
_LAST_PASSES = 2  # These let the beliefs converge after the main faces have been found again.
# The odds that a stranger owns a class are the ratio of their photos to the main person's, to this power. Half as many
# photos give a probability of 6%, and equally many give 50%.
_CONTEST_POWER = 4
# When main faces are sought again, this weight of the previous P(clean) breaks the tie in a class whose faces all seem
# to belong to other classes.
_TIE_BREAK = 0.01
# This is added to the count of a rival owner's photos, so that the ratio to it is finite if there is no rival.
_PRIOR_OWNER_PHOTOS = 0.25
# This many wrong images are added to each of a person's classes when the purest name is chosen. Otherwise a tiny class
# would often win.
_PRIOR_WRONG_IMAGES = 8


def estimate_labels(
    embeddings: EmbeddingStore, labels: Tensor, classes: int, rng: np.random.Generator
) -> LabelEstimate:
    """Estimate whether each image's label is right, and if it is not, whose face the image shows.

    No noise rate or threshold is needed. Every rank must call this.

    Args:
        embeddings: N unit vectors from a `run.scan` of all samples. A row of zeros marks an unreadable image.
        labels: (N,) the given labels, from 0 to c − 1.
        classes: The number of classes, c.
        rng: The run's generator, `run.rng`.

    Returns:
        The probabilities of clean, closed-set and open-set, the scores behind them, and whether they are reliable.
    """
    with whitened(embeddings, labels, classes, rng) as faces:
        return Estimator(faces, labels, classes, rng).run()


class Estimator:
    """Runs steps 2 to 7 of the noise model. After `run`, its attributes hold the findings.

    Args:
        faces: N `whitened` embeddings.
        labels: (N,) the given labels.
        classes: The number of classes, c.
        rng: A generator that is in the same state on every rank.
        silenced: (N,) bool, the images that get a verdict but must not influence any centroid, such as blank ones.
        faces_tried: (N,) the number of faces in each photo from which the embedded face was chosen.
        is_owner: (N,) 1 if a user has said that the image shows its class's person, −1 if somebody else, and else 0.

    Attributes:
        votes: (N,) 1 for an ordinary image, 1/k for each of k copies in a class, and 0 for a silenced image.
        photo_weights: (N,) the votes, reduced further for the frames of a video. It decides who owns a class.
        beliefs: (N,) the current probability that each image shows its class's person.
        is_in_foreign_group: (N,) whether the image is in a group of faces that is clearly not its class's main person.
        main_class: (c,) the class that represents each class's person, after the merges so far.
        merge_similarity: (c,) the similarity of each second name to the class that it was merged with.
        shared_a_face: (c,) whether the class has had the same main face as another class.
        labels: (N,) the main class of each image.
        shifts: (N,) how much higher than usual each face is expected to score, from step 4.
        strangers: (N,) how far each image belongs to the most frequent unlisted person in its given class.
        candidates: (N, k) the nearest classes of each image, from the latest search.
    """

    # Each pass replaces these.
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
        faces_tried: Tensor | None = None,
        is_owner: Tensor | None = None,
    ) -> None:
        self.faces = faces
        self.given_labels = labels
        self.classes = classes
        self.rng = rng
        self.faces_tried = (
            torch.ones(1, device=labels.device).expand(len(labels)) if faces_tried is None else faces_tried
        )
        self.is_owner = is_owner
        self.labels = labels
        self.main_class = torch.arange(classes, device=labels.device)
        self.merge_similarity = torch.zeros(classes, device=labels.device)
        self.shared_a_face = torch.zeros(classes, dtype=torch.bool, device=labels.device)
        self.sample_ids, self.sample_rows = faces.sample(_FITTED_ON, rng)
        self.readable = faces.for_each_row(lambda _, rows: rows.any(1).float()) > 0

        # Step 2.
        self.groups = FaceGroups(faces, labels, rng)
        has_say = (self.readable if silenced is None else self.readable & ~silenced).float()
        self.votes, self.photo_weights = self.groups.weigh(has_say)
        self.is_evicted = torch.zeros_like(self.readable)  # The images of a face that was found to own no class.
        self._find_main_faces(has_say)

        self.mixture = Mixture.first(self.groups.same_person, labels.device)
        self.shifts = torch.zeros_like(self.beliefs)
        self.p_closed = torch.zeros_like(self.beliefs)
        self.strangers = torch.zeros_like(self.beliefs)
        self.overlap = 1.0

    def run(self) -> LabelEstimate:
        """Run the steps in order, and return the estimate."""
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
        """Return (N,) whether each image is readable, and is in a class that is large enough to check."""
        return self.readable & (self.totals(torch.ones_like(self.votes))[self.labels] > MIN_CLASS_SIZE - 0.5)

    def centroids(self) -> Centroids:
        """Return the class centroids under the current beliefs."""
        return Centroids(self.faces, self.labels, self.classes, self.beliefs, self.votes)

    def compare(self, centroids: Centroids) -> ClassNeighbours:
        """Return the nearest classes of each of the `centroids`, as the current mixture judges them."""
        return ClassNeighbours.of(centroids, self.mixture.same_person, self.mixture.impostor.deviation)

    def totals(self, values: Tensor) -> Tensor:
        """Return (c,) the sum of the (N,) `values` in each main class, with copies counted once."""
        return class_totals(self.labels, values * self.votes, self.classes)

    def photos(self, values: Tensor) -> Tensor:
        """Return (c,) the sum of the (N,) `values` in each main class, in independent photos."""
        return class_totals(self.labels, values * self.photo_weights, self.classes)

    def _find_main_faces(self, allowed: Tensor) -> None:
        """Start the beliefs from each class's largest group of the images that are (N,) `allowed`."""
        self.beliefs = self.groups.largest(allowed, self.photo_weights, self.is_owner)
        self.is_in_foreign_group = self.groups.foreign_group(self.beliefs, allowed, self.photo_weights)

    def _can_judge(self) -> bool:
        """Return whether there are two classes, one of them large enough to check, and labels that mean something."""
        has_two_classes = int((self.totals(self.beliefs) > 0).sum()) >= 2
        return has_two_classes and bool(self.checked[self.sample_ids].any()) and self.groups.signal > _MIN_SIGNAL

    def _worth_a_search(self, p_placed: Tensor) -> Tensor:
        """Return (N,) whether each image's person is in doubt, or the image is in the sample that the mixture fits."""
        return (p_placed < SURE).index_fill_(0, self.sample_ids, True) & self.readable

    def _search_again(self, *, has_changed: bool) -> None:
        """Update the candidates if classes have changed, or, in a large set, for images that have come into doubt."""
        centroids = self.centroids()
        if has_changed or not is_exhaustive(centroids):
            p_placed = from_main(self.beliefs + self.posterior.p_nearest)
            self.candidates = nearest_classes(centroids, self._worth_a_search(p_placed), self.candidates)

    # Steps 3 to 5.

    def _judge(self) -> None:
        """Run one pass: score every image, fit the mixture, and move the beliefs half way towards its posterior."""
        ids = self.sample_ids
        centroids = self.centroids()
        self.scores = centroids.score(self.candidates, self.main_class)
        weights = (self.votes * self.checked)[ids]
        impostor_scores = centroids.impostor_scores(ids, self.sample_rows, self.rng)
        if not len(impostor_scores):  # The merges have left only one person.
            return

        unclaimed = 1 - self.p_closed
        rivals = (self.totals(unclaimed)[self.labels] - unclaimed).clamp(min=0)
        evidence = Evidence(
            self.scores, self.shifts, rivals, self.is_in_foreign_group | self.is_evicted, self.faces_tried
        )
        sampled = evidence.select(ids)
        self.mixture = self.mixture.fit(sampled, impostor_scores, self.beliefs[ids], weights)
        self.posterior = self.mixture.posterior(evidence)
        overlap = self.mixture.overlap(sampled.scores, weights * self.posterior.p_genuine[ids] + 1e-9 * weights)
        self.overlap = float(from_main(overlap))

        probabilities = from_main(self.posterior.probabilities)
        self.p_closed = probabilities[:, CLOSED]
        # With a good embedder, a doubtful face is probably a look-alike. Squaring keeps it from pulling the centroid
        # over.
        target = probabilities[:, CLEAN].square() if self.reliable else probabilities[:, CLEAN]
        self.beliefs = (self.beliefs + target) / 2  # A full step could oscillate.
        residuals = self.mixture.residuals(sampled.scores)
        self.shifts = face_shifts(
            self.faces, self.labels, ids, self.sample_rows, residuals, weights * self.posterior.p_genuine[ids]
        )

    # Step 6.

    def _merge_or_reseed(self) -> bool:
        """Resolve each group of classes that have the same main face, and return whether there was any such group.

        One class of the group keeps the face. Each of the others is either a second name of that person, and is merged,
        or it was flooded with that person's images, and is re-seeded.
        """
        centroids = self.centroids()
        sizes = centroids.sizes
        neighbours = self.compare(centroids)
        group = from_main(neighbours.same_face_groups(sizes))
        shares_a_face = group.bincount(minlength=self.classes)[group] > 1
        if not shares_a_face.any():
            return False
        self.shared_a_face |= shares_a_face

        # Find the runner-up of every class. The classes that share no face show how often a stranger recurs in this
        # set.
        probabilities = self.posterior.probabilities
        p_open = from_main(probabilities[:, OPEN])
        unclaimed = p_open.where(shares_a_face[self.labels] | (p_open > 0.5), 0) * (self.votes > 0) * ~self.is_evicted
        runner_up = self.groups.largest(unclaimed, self.photo_weights)
        runner_up_photos = self.photos(runner_up)
        main_photos = self.photos(self.beliefs)
        is_ordinary = ~shares_a_face & (self.totals(self.checked) > 0)
        has_owner = shares_a_face & is_likely_owner(runner_up_photos, main_photos, is_ordinary)

        # The face stays in the class where it has the least competition from a likely owner. If it has a comparable
        # rival even there, every class is re-seeded, and the face is treated as a stranger's.
        keeper = best_in_group(group, sizes / (runner_up_photos * has_owner + _PRIOR_OWNER_PHOTOS))
        owns_no_class = (has_owner & is_comparable(runner_up_photos, main_photos))[keeper]
        gives_up_face = owns_no_class | (keeper != torch.arange(self.classes, device=sizes.device))

        # An unclaimed face adds 0.5 to a class's impurity, and about 1 more if it belongs to the runner-up.
        purity = sizes / (sizes + self.totals(unclaimed / 2 + runner_up))
        totals = self.votes @ probabilities
        is_split = is_split_identity(
            here=sizes,
            elsewhere=class_totals(group, sizes, self.classes)[group] - sizes,
            purity=purity.minimum(purity[keeper]),  # Either of the two may be the flooded one.
            flip_odds=totals[CLOSED] / totals[CLEAN].clamp(min=1),
        )
        is_second_name = from_main((gives_up_face & is_split & ~has_owner & ~owns_no_class).long()) > 0

        self.is_evicted |= owns_no_class[self.labels] & (self.beliefs > 0.5)
        is_reseeded = (gives_up_face & ~is_second_name)[self.labels]
        self.beliefs = runner_up.where(is_reseeded, self.beliefs)
        self.is_in_foreign_group &= ~is_reseeded
        self._merge(is_second_name, keeper, sizes, neighbours)
        return True

    def _merge(self, is_second_name: Tensor, keeper: Tensor, sizes: Tensor, neighbours: ClassNeighbours) -> None:
        """Merge each second name with its `keeper`. The tensors are (c,).

        The name that stays is that of the purest class, because an impure one may be named after somebody else.
        """
        every_class = torch.arange(self.classes, device=sizes.device)
        share_of_person = sizes / (self.totals(torch.ones_like(self.votes)) + _PRIOR_WRONG_IMAGES)
        name = best_in_group(keeper.where(is_second_name, every_class), share_of_person)
        is_renamed = name != every_class
        self.merge_similarity = neighbours.similarity_to(name).where(is_renamed, self.merge_similarity)
        self.main_class = follow_to_roots(name.where(is_renamed, self.main_class))
        self.labels = self.main_class[self.given_labels]

    def _find_main_faces_again(self) -> None:
        """Repeat step 2 without the faces that belong to other classes."""
        sizes = self.totals(self.beliefs)
        other_is_larger = sizes[self.scores.nearest_other] > sizes[self.labels]
        p_claimed = self.posterior.p_nearest.maximum(self.posterior.p_matches_other * other_is_larger)
        allowed = (1 - p_claimed + _TIE_BREAK * self.beliefs).clamp(0, 1) * (self.votes > 0) * ~self.is_evicted
        self._find_main_faces(allowed)

    # Step 7.

    def _conclude(self) -> LabelEstimate:
        checked = self.checked
        nearest_other = self.scores.nearest_other
        p_clean, p_closed, p_open = self.posterior.probabilities.unbind(1)

        # A stranger with nearly as many photos as a class's main person may be its real owner. That lowers the
        # confidence of every move into the class.
        unclaimed = p_open.where(checked & (p_open > 0.5), 0) * (self.votes > 0)
        self.strangers = self.groups.largest(unclaimed, self.photo_weights)
        contest = self.photos(self.strangers) / self.photos(p_clean).clamp(min=1)
        p_owner_is_right = 1 / (1 + contest**_CONTEST_POWER)

        # In a class that is too small to check, a label is wrong only if the face clearly matches a class that can be
        # checked.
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
