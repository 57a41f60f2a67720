"""Puts the state of a review into the words that its page shows. The page works out nothing for itself."""

from itertools import groupby
from typing import Any

import numpy as np

from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.decisions import IDENTITY, IMAGE, SET, Decision, Step
from facenoise.cleaning.outcome import Outcome
from facenoise.cleaning.reviewing import Review
from facenoise.report.audit_views import AuditViews, transliterations
from facenoise.report.html import counted

_PHRASES = {
    "keep": "kept {subject}",
    "drop": "dropped {subject}",
    "move": "moved {subject} to {other}",
    "copy": "marked {subject} as a near-duplicate",
    "distinct": "marked {subject} as not a near-duplicate",
    "face": "chose another face in {subject}",
    "merge": "merged {subject} into {other}",
    "same_as": "merged {subject} into {other}",
    "separate": "kept {subject} apart from {other}",
    "create": "created {name}",
    "rename": "renamed {subject} to {name}",
    "drop_copies": "dropped all spare copies",
    "keep_copies": "kept all spare copies",
}
_MOST_PHRASES = 3  # A step with more kinds of decision is only counted.
_MOST_NAMES = 3  # The most identities that one line names.

_Json = dict[str, Any]


class ReviewState:
    """Describes what `pack` would now do, what is left to decide, and what a step has done."""

    def __init__(self, review: Review, views: AuditViews) -> None:
        self._review = review
        self._views = views

    def describe(self, ids: list[int], labels: list[int], pairs: list[list[int]]) -> _Json:
        """Return the state of the whole review, and the fate of some images, identities and pairs of identities.

        A fate has a `text`, and says whether the subject is `decided` and whether it is `dropped`.
        """
        review = self._review
        outcome = review.outcome
        audited = len(review.audit.classes)
        stays = outcome.labels != NOBODY
        stays[list(review.without_crop)] = False
        sizes = np.bincount(outcome.labels[stays], minlength=len(outcome.names))
        decided = self._decided_identities()
        labels = [label for label in labels if label < len(outcome.names)]  # An undo may have removed an identity.
        is_pair_decided = self._decided_pairs(np.array(pairs, np.int64).reshape(-1, 2)).tolist()

        renamed = np.flatnonzero(outcome.names[:audited] != review.audit.classes).tolist()
        names = {label: str(outcome.names[label]) for label in [*renamed, *range(audited, len(outcome.names))]}
        portraits = self._portraits_of_created()
        counts = review.changes.counts()
        written = (
            f"{counted(int(sizes.sum()), 'image')} of {counted(int(np.count_nonzero(sizes)), 'identity', 'identities')}"
        )
        changed = "It would drop {dropped:,}, relabel {relabelled:,} and merge {merged:,}.".format(**counts)
        return {
            "images": {i: self._image_fate(i) for i in ids},
            "identities": {label: self._identity_fate(label, int(sizes[label]), decided[label]) for label in labels},
            "pairs": {
                f"{first},{second}": self._pair_fate(first, second, is_decided)
                for (first, second), is_decided in zip(pairs, is_pair_decided, strict=True)
            },
            "created": list(zip(review.record.keys[audited:], portraits.tolist(), strict=True)),
            "renamed": names,
            "letters": transliterations(names.values()),
            "faces": {d.subject: d.other for d in review.record.decisions if d.action == "face"},
            "dropped": np.flatnonzero(outcome.is_dropped).tolist(),
            "queues": {name: {"total": len(done), "left": int(np.sum(~done))} for name, done in self._queues().items()},
            "steps": len(review.record.steps),
            "counts": counts,
            "outcome": f"As things stand, pack would write {written}. {changed}",
        }

    def next_undecided(self, queue: str, after: int) -> _Json:
        """Return the next item that needs a decision: in `queue` if it has any, and there past the place `after`."""
        queues = self._queues()
        for name in sorted(queues, key=lambda name: name != queue):
            places = np.flatnonzero(~queues[name])
            later = places[places > after] if name == queue else places
            if len(places):
                return {"queue": name, "place": int((later if len(later) else places)[0])}
        return {"queue": None}

    def announce(self, step: Step, before: Outcome) -> str:
        """Return a sentence about the step that was just made, and about any images that it drops besides."""
        review = self._review
        outcome = review.outcome
        subjects = [decision.subject for decision in step if decision.kind == IMAGE]
        is_lost = (before.labels != NOBODY) & (outcome.labels == NOBODY)
        is_lost[subjects] = False
        placed = [decision.subject for decision in step if decision.kind == IMAGE and decision.action != "drop"]
        sentences = [f"You {self._phrase(step, before)}."]
        if lost := int(is_lost.sum()):
            sentences.append(f"That drops {counted(lost, 'image')}.")
        if in_vain := [i for i in set(placed) if outcome.labels[i] == NOBODY or i in review.without_crop]:
            fate = self._image_fate(in_vain[0])["text"]
            sentences.append(f"But pack will not write {counted(len(in_vain), 'image')} ({fate}).")
        return " ".join(sentences)

    def announce_undo(self) -> str:
        """Return a sentence about the step that is about to be undone."""
        record = self._review.record
        if not record.steps:
            return "There is nothing to undo."
        step = record.steps[-1]
        if not step:
            return "Undone: a step that does not apply to this data."
        return f"Undone: you had {self._phrase(step, Outcome(self._review.audit, record.decisions[: -len(step)]))}."

    def _phrase(self, step: Step, before: Outcome) -> str:
        """Return a step in words, with the names that the identities had `before` it."""

        def name_of(label: int) -> str:
            return str((before if label < len(before.names) else self._review.outcome).names[label])

        def phrase(decisions: list[Decision]) -> str:
            first = decisions[0]
            if first.kind == IMAGE:
                path = self._review.data.images.source_name(first.subject)
                subject = path if len(decisions) == 1 else counted(len(decisions), "image")
            else:
                subject = name_of(first.subject) if len(decisions) == 1 else f"{len(decisions):,} identities"
            other = name_of(first.other) if first.needs == IDENTITY else ""
            return _PHRASES[first.action].format(subject=subject, other=other, name=first.name)

        groups = [list(alike) for _, alike in groupby(step, lambda d: (d.kind, d.action, d.other, d.name))]
        return " and ".join(map(phrase, groups)) if len(groups) <= _MOST_PHRASES else f"made {len(step):,} decisions"

    # The fates.

    def _image_fate(self, i: int) -> _Json:
        review = self._review
        outcome = review.outcome
        label = outcome.labels[i]
        is_decided = bool(outcome.by_hand[i])
        if i in review.without_crop:
            return _fate("Left out: it has no face to crop", is_decided, dropped=True)
        if outcome.is_dropped_copy[i]:
            return _fate("Dropped as a copy", decided=True, dropped=True)
        if label == NOBODY:
            placed = outcome.placed[i]
            if placed == NOBODY or not outcome.is_dropped[placed]:
                return _fate("Dropped", is_decided, dropped=True)
            cause = placed if outcome.dropped[placed] else outcome.person[placed]
            return _fate(f"Dropped with {outcome.names[cause]}", is_decided, dropped=True)
        if outcome.names[label] != review.audit.classes[review.audit.given[i]]:
            return _fate(f"To {outcome.names[label]}", is_decided)
        return _fate("Kept", is_decided)

    def _identity_fate(self, label: int, size: int, is_decided: bool) -> _Json:
        outcome = self._review.outcome
        person = outcome.person[label]
        if person != label and not outcome.dropped[label]:
            if outcome.dropped[person]:
                return _fate(f"Merged into {outcome.names[person]}, and dropped with it", is_decided, dropped=True)
            return _fate(f"Merged into {outcome.names[person]}", is_decided)
        merged = np.setdiff1d(np.flatnonzero(outcome.person == label), [label])
        others = ", ".join(outcome.names[merged[:_MOST_NAMES]]) + (" and others" if len(merged) > _MOST_NAMES else "")
        if outcome.dropped[label]:
            return _fate(f"Dropped, and so are the images of {others}" if others else "Dropped", True, dropped=True)
        return _fate(f"Will have {counted(size, 'image')}" + (f", merged with {others}" if others else ""), is_decided)

    def _pair_fate(self, first: int, second: int, is_decided: bool) -> _Json:
        outcome = self._review.outcome
        person = outcome.person[first]
        return _fate(
            f"Merged as {outcome.names[person]}" if person == outcome.person[second] else "Kept apart", is_decided
        )

    def _portraits_of_created(self) -> np.ndarray:
        """Return the first image of each identity that the user created, or `NOBODY`."""
        outcome = self._review.outcome
        audited = len(outcome.audit.classes)
        ids = np.flatnonzero(outcome.placed >= audited)
        labels, first = np.unique(outcome.placed[ids], return_index=True)
        portraits = np.full(len(outcome.names) - audited, NOBODY)
        portraits[labels - audited] = ids[first]
        return portraits

    # The progress.

    def _queues(self) -> dict[str, np.ndarray]:
        """Return whether each item of each queue is decided. The queues are in the order of their importance."""
        views = self._views
        outcome = self._review.outcome
        identities = self._decided_identities()
        open_contests = views.contests[~self._decided_pairs(views.contests)]

        def decided_images(ids: np.ndarray) -> np.ndarray:
            placed = outcome.placed[ids]
            return outcome.by_hand[ids] | ((placed != NOBODY) & outcome.is_dropped[placed])

        copies, originals = views.copies.T
        # A pair needs no decision once one of its two images is dropped for any reason.
        has_lost_one = (outcome.labels[views.copies] == NOBODY).any(1)
        spares_are_decided = any(decision.kind == SET for decision in self._review.record.decisions)
        return {
            "contested": ~np.isin(views.contested, open_contests[:, 1]),
            "split": self._decided_pairs(views.pairs),
            "borderline": decided_images(views.lists["borderline"]),
            "proposed": identities[views.proposed],
            "copies": has_lost_one
            | outcome.by_hand[copies]
            | (outcome.originals[copies] != originals)
            | (outcome.is_spare_copy[copies] & spares_are_decided),
        }

    def _decided_identities(self) -> np.ndarray:
        """Return (c,) whether the user has decided on each identity, or on every image that the audit gave it."""
        outcome = self._review.outcome
        identities = len(outcome.names)
        audited = outcome.audit.final_labels
        by_hand = np.bincount(audited[outcome.by_hand] + 1, minlength=identities + 1)[1:]
        decided = (by_hand > 0) & (by_hand == np.bincount(audited + 1, minlength=identities + 1)[1:])
        for decision in self._review.record.decisions:
            if decision.kind == IDENTITY and decision.action != "separate":
                decided[decision.subject] = True
        return decided

    def _decided_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """Return whether the user has decided on each of the (m, 2) pairs of identities, or has dropped one side."""
        outcome = self._review.outcome
        audit = outcome.audit
        decisions = self._review.record.decisions
        named = {frozenset((d.subject, d.other)) for d in decisions if d.kind == IDENTITY and d.needs == IDENTITY}
        is_named = np.array([frozenset(pair) in named for pair in pairs.tolist()], bool)
        # A merge with a third identity may have joined or parted the two.
        has_changed = np.equal(*outcome.person[pairs].T) != np.equal(*audit.person[pairs].T)
        is_contest = np.isin(pairs[:, 0], self._views.contests[:, 0]) & audit.contested[pairs[:, 1]]
        has_owner = is_contest & self._decided_identities()[pairs].any(1)
        return is_named | has_changed | has_owner | outcome.is_dropped[pairs].any(1)


def _fate(text: str, decided: bool, *, dropped: bool = False) -> _Json:
    return {"text": text, "decided": bool(decided), "dropped": dropped}
