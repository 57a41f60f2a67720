"""Works out what becomes of each image under a list of decisions. `pack` writes this, and the review displays it."""

from collections.abc import Iterable
from functools import cache, cached_property
from itertools import count, pairwise

import numpy as np

from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.cleaning.decisions import IDENTITY, IMAGE, Decision
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT
from facenoise.noise.split_identities import follow_to_roots

_folded_once = cache(folded)  # A review works out the outcome again after each step, with the same names.


class Outcome:
    """The result of an audit of N images after `decisions`, of which a later one overrules an earlier one.

    Args:
        audit: The verdicts.
        decisions: The decisions, in order.
        drop_duplicates: Whether to drop near-duplicates, whatever the decisions say about the set.

    Attributes:
        names: (c,) the present names of the data's identities, the audit's new identities and the user's.
        placed: (N,) each image's identity, or `NOBODY`, before identities are merged or dropped.
        by_hand: (N,) whether the user has kept, dropped or moved the image.
        same_as: (c,) the identity that each identity is merged into, or `NOBODY`. It never forms a loop.
        merged_by_hand: (c,) whether the user has made or confirmed that merge.
        dropped: (c,) whether the user has dropped the identity.
        originals: (N,) the image that each image is a near-duplicate of, or `NOBODY`.
        copy_by_hand: (N,) whether the user has named that original.
        faces: The faces in the photos, with the user's choices, or None if the audit did not record them.
        drops_copies: Whether the audit's near-duplicates are dropped.
        person: (c,) the identity that each identity ends up in, after any chain of merges.
        is_spare_copy: (N,) whether the image is a near-duplicate whose original stays under the same label.
        is_dropped_copy: (N,) whether the image is dropped for that reason.
        labels: (N,) each image's final label, or `NOBODY`.
    """

    def __init__(self, audit: Audit, decisions: Iterable[Decision], *, drop_duplicates: bool = False) -> None:
        decisions = list(decisions)
        created = np.array([decision.name for decision in decisions if decision.action == "create"], TEXT)
        self.audit = audit
        self.names = np.concatenate([audit.classes.astype(TEXT), created])
        self.placed = audit.final_labels.copy()
        self.by_hand = np.zeros(len(self.placed), bool)
        self.same_as = np.pad(audit.same_as, (0, len(created)), constant_values=NOBODY)
        self.merged_by_hand = np.zeros(len(self.names), bool)
        self.dropped = np.zeros(len(self.names), bool)
        self.originals = audit.duplicate_of.copy()
        self.copy_by_hand = np.zeros(len(self.placed), bool)
        self.drops_copies = False
        self._is_kept = np.zeros(len(self.placed), bool)
        self._break_loops()

        chosen = {decision.subject: decision.other for decision in decisions if decision.action == "face"}
        self.faces = audit.faces.choosing([*chosen], [*chosen.values()]) if audit.faces and chosen else audit.faces
        for decision in decisions:
            if decision.kind == IMAGE:
                self._decide_image(decision)
            elif decision.kind == IDENTITY:
                self._decide_identity(decision)
            else:
                self.drops_copies = decision.action == "drop_copies"
        self.drops_copies |= drop_duplicates

        self.person = follow_to_roots(np.where(self.same_as == NOBODY, np.arange(len(self.names)), self.same_as))
        labels = np.where(self.is_dropped[self.placed] | (self.placed == NOBODY), NOBODY, self.person[self.placed])
        labels[labels == audit.unlabelled] = NOBODY
        self.is_spare_copy = (self.originals != NOBODY) & (labels != NOBODY) & (labels[self.originals] == labels)
        self.is_dropped_copy = self.is_spare_copy & (self.copy_by_hand | self.drops_copies) & ~self._is_kept
        self.labels = np.where(self.is_dropped_copy, NOBODY, labels)

    @cached_property
    def is_dropped(self) -> np.ndarray:
        """Return (c,) whether each identity is dropped, or is merged into one that is."""
        return self.dropped | self.dropped[self.person]

    @cached_property
    def label_of(self) -> dict[str, int]:
        """Return the label that has each `folded` name."""
        return {_folded_once(name): label for label, name in enumerate(self.names.tolist())}

    def _decide_image(self, decision: Decision) -> None:
        _, i, action, other, _ = decision
        if action in ("keep", "drop", "move"):
            self.placed[i] = self.audit.given[i] if action == "keep" else other
            self.by_hand[i] = True
            self._is_kept[i] = action == "keep"
        elif action in ("copy", "distinct"):
            if action == "copy" and i in _chain(self.originals, other):  # Copies of each other would all be dropped.
                self.originals[other] = NOBODY
            self.originals[i] = other
            self.copy_by_hand[i] = action == "copy"
            self._is_kept[i] &= action != "copy"

    def _decide_identity(self, decision: Decision) -> None:
        _, label, action, other, name = decision
        if action in ("keep", "drop"):
            self.dropped[label] = action == "drop"
        elif action == "merge":
            self._make_root(other)
            if _chain(self.same_as, label)[-1] != other:
                self._make_root(label)
                self._link(label, other)
            self.merged_by_hand[label] = True
        elif action == "same_as":
            self._link(label, other)
        elif action == "separate":
            self._separate(label, other)
        elif action == "rename":
            self._rename(label, name)

    def _link(self, label: int, other: int) -> None:
        """Merge `label` into `other`. If that closes a loop, undo one of its merges, preferably one of the audit's."""
        chain = _chain(self.same_as, other)
        if label in chain:
            loop = chain[: chain.index(label)]
            self._unlink(next((each for each in loop if not self.merged_by_hand[each]), other))
        self.same_as[label] = other
        self.merged_by_hand[label] = True

    def _unlink(self, label: int) -> None:
        self.same_as[label] = NOBODY
        self.merged_by_hand[label] = False

    def _make_root(self, label: int) -> None:
        """Give the name of `label` to all identities that are merged with it, by reversing its chain of merges."""
        chain = _chain(self.same_as, label)
        self._unlink(label)
        for child, parent in pairwise(chain):
            self.same_as[parent] = child
            self.merged_by_hand[parent] = True

    def _separate(self, label: int, other: int) -> None:
        """Undo a merge on the path between two identities, if there is such a path."""
        chain_of_other = _chain(self.same_as, other)
        if label in chain_of_other:
            self._unlink(other)
        elif _chain(self.same_as, label)[-1] == chain_of_other[-1]:
            self._unlink(label)

    def _break_loops(self) -> None:
        """Undo one merge of each loop. Only an audit from the first release has any, from edits of its tables."""
        every_label = np.arange(len(self.same_as))
        while True:
            ends = follow_to_roots(np.where(self.same_as == NOBODY, every_label, self.same_as))
            in_loop = ends[self.same_as[ends] != NOBODY]
            if not len(in_loop):
                return
            self._unlink(int(in_loop.max()))

    def _rename(self, label: int, name: str) -> None:
        label_of = self.label_of
        label_of.pop(folded(self.names[label]), None)
        holder = label_of.get(folded(name))
        if holder is not None:
            numbered = (f"{name} ({number})" for number in count(2))
            self.names[holder] = next(each for each in numbered if folded(each) not in label_of)
            label_of[folded(self.names[holder])] = holder
        self.names[label] = name
        label_of[folded(name)] = label


def _chain(links: np.ndarray, start: int) -> list[int]:
    """Return `start`, and every position that following the `links` from it leads through."""
    chain = [start]
    while links[chain[-1]] != NOBODY:
        chain.append(int(links[chain[-1]]))
    return chain
