"""From embeddings and labels to a verdict on each label. docs/audit.md gives the steps and their reasons."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.errors import require
from facenoise.noise.evidence import MIN_CLASS_SIZE
from facenoise.noise.expected_scores import expected_ease
from facenoise.noise.groups import LOOSE, STRICT, Groups
from facenoise.noise.score_mixture import Kinds, Scores, infer_kinds
from facenoise.noise.search import Searcher
from facenoise.noise.space import Space
from facenoise.noise.split_identities import find_twins, is_second_name
from facenoise.progress import log

_CANDIDATES = 4  # The search over all classes is the costly step, so later passes only score these again.
_NULL_DRAWS = 4


@dataclass(frozen=True)
class Judgement:
    kinds: Kinds
    own: Tensor  # (N,) the cosine to the rest of the person's images
    rival: Tensor  # (N,) the nearest class of another person
    nearest: Tensor  # (N, 2) the nearest classes of all
    person: Tensor  # (c,) the class that stands for each class's person: itself, unless it is a second name
    judged: Tensor  # (N,) bool: readable, and in a class that is large enough
    second: Tensor  # (c,) how many of the class's open-set images are one person


class Judge:
    """`weights` are each sample's say in its class's centroid."""

    def __init__(self, space: Space, labels: Tensor, classes: int, searcher: Searcher) -> None:
        self.searcher = searcher
        self.space, self.given, self.classes = space, labels, classes
        self.readable = torch.cat([space.unit(at).any(1) for at in space.spans()])
        require(
            all(space.unit(at).isfinite().all() for at in space.spans()),
            "Some embeddings are not finite. Check the model.",
        )
        require(len(labels[self.readable].unique()) >= 2, "An audit needs readable images of at least 2 identities.")
        self.groups, self.person, self.labels = Groups(space, labels), torch.arange(classes), labels

    def run(self) -> Judgement:
        log.info("Finding each identity's main face.")
        weights = self.groups.largest(self.labels, self.readable.float(), STRICT)
        self._search(weights)
        log.info("Looking for people with two names.")
        changed = False
        for _ in range(3):  # A class that gives up another's face may show a further twin.
            if (settled := self._settle_twins(weights)) is None:
                break
            weights, changed = settled, True
        if changed:
            self._search(weights)
        log.info("Judging the labels.")
        for _ in range(2):  # With the faces that other classes claim out of the way, links can be looser.
            judgement, totals = self._judge(weights), self._total(weights)
            outweighed = totals[judgement.rival] > totals[self.labels]
            claimed = judgement.kinds.rival_is_true.maximum(judgement.kinds.rival_matches * outweighed)
            weights = self.groups.largest(self.labels, (1 - claimed) * self.readable + 0.01 * weights, LOOSE)
        for _ in range(3):
            judgement = self._judge(weights)
            weights = (weights + judgement.kinds.probabilities[:, 0] * self.readable) / 2
        return self._concluded(judgement)

    def _total(self, values: Tensor) -> Tensor:
        return self.labels.bincount(values.float(), self.classes)

    def _search(self, weights: Tensor) -> None:
        search = self.searcher(F.normalize(self.space.sums(self.labels, weights, self.classes)), _CANDIDATES)
        self.candidates = torch.cat([search(rows)[1].int() for _, rows in self.space.chunks()])

    def _judge(self, weights: Tensor) -> Judgement:
        floored = weights + 1e-3  # So that a class doubted as a whole still has a centroid.
        sums = self.space.sums(self.labels, floored, self.classes)
        centroids, rival = F.normalize(sums), torch.empty_like(self.labels)
        own, score = torch.empty_like(weights), torch.empty_like(weights)
        for at, rows in self.space.chunks():
            # A sample is left out of its own centroid, or a wrong label would confirm itself.
            own[at] = F.cosine_similarity(rows, sums[self.labels[at]] - floored[at, None] * rows)
            people = self.person[self.candidates[at]]
            scores = torch.stack([(centroids[column] * rows).sum(1) for column in people.T], 1)
            score[at], column = scores.where(people != self.labels[at, None], -1).max(1)
            rival[at] = people.gather(1, column[:, None])[:, 0]
        judged = self.readable & (self._total(self.readable)[self.labels] >= MIN_CLASS_SIZE)
        absent = (-weights.clamp(max=1 - 1e-4)).log1p()
        support = -(self._total(absent)[self.labels] - absent).clamp(max=0).expm1() * judged
        totals = self._total(weights)
        ease = expected_ease(self.space, own, weights * support, totals[self.labels] - weights, totals[rival])
        evidence = Scores(own, score, support, *ease)
        kinds = infer_kinds(evidence, self._null(centroids), judged)
        return Judgement(
            kinds, own, rival, self.candidates[:, :2].long(), self.person, judged, torch.zeros(self.classes)
        )

    def _null(self, centroids: Tensor) -> Tensor:
        """Scores of samples against the classes of random other samples."""
        ids, generator = self.space.sample, torch.Generator().manual_seed(0)
        rows, scores = self.space.rows(ids), []
        for _ in range(_NULL_DRAWS):
            drawn = self.labels[torch.randint(len(self.labels), ids.shape, generator=generator)]
            scores.append((rows * centroids[drawn]).sum(1)[(drawn != self.labels[ids]) & self.readable[ids]])
        return torch.cat(scores)

    def _settle_twins(self, weights: Tensor) -> Tensor | None:
        """A class with another's face is a second name; or is flooded by flips, with its own person among the rest.

        Returns the new weights, or None if there is nothing to settle.
        """
        lesser, greater = find_twins(self.space, self.labels, weights, self.classes, self.searcher)
        if not len(lesser) or not (kinds := self._judge(weights).kinds).reliable:
            return None
        clean, closed, outside = kinds.probabilities.unbind(1)
        totals, flip_odds = self._total(weights), float(closed.sum() / clean.sum().clamp(min=1))
        elsewhere = (totals + greater.bincount(totals[lesser], self.classes))[greater] - totals[lesser]
        unclaimed = outside * self.readable * torch.isin(self.labels, torch.cat([lesser, greater]))
        runner_up = self.groups.largest(self.labels, unclaimed, STRICT)
        purity = totals / (totals + self._total(unclaimed / 2 + runner_up))  # Faces that agree count for more.
        # Either of the two may be the flooded one.
        merged = is_second_name(totals[lesser], elsewhere, purity[lesser].minimum(purity[greater]), flip_odds)
        weights = runner_up.where(torch.isin(self.labels, lesser[~merged]), weights)
        self.person[lesser[merged]] = greater[merged]
        while not torch.equal(self.person, self.person[self.person]):
            self.person = self.person[self.person]
        self.labels = self.person[self.given]
        return weights

    def _concluded(self, judgement: Judgement) -> Judgement:
        clean, closed, _ = judgement.kinds.probabilities.unbind(1)
        # Where no two faces of a class agree, at most one is its person, and nothing says which.
        agreed = self._total(clean * (judgement.own > self.groups.cosine_at(LOOSE)))[self.labels] > 0.5
        shared = 0.9 * (1 - closed) / self._total(1 - closed)[self.labels].clamp(min=1)
        # A face in a tiny class is wrong only if it is clearly somebody who can be judged.
        claims = judgement.judged | (self._total(judgement.judged)[judgement.rival] > 0)
        closed = closed * claims * self.readable * (judgement.rival != self.labels)
        clean = clean.where(agreed, shared).where(judgement.judged, (1 - closed) * self.readable)
        outside = (1 - clean - closed).clamp(min=0)
        second = self.given.bincount(self.groups.largest(self.given, outside * judgement.judged, STRICT), self.classes)
        kinds = replace(judgement.kinds, probabilities=torch.stack([clean, closed, outside], 1))
        return replace(judgement, kinds=kinds, second=second)
