"""Stores what a user decides in `facenoise review`, in decisions.json, and applies it to an audit's edits.

A decision identifies an image by its path, label and checksum, and an identity by its name. It therefore stays valid in
a later audit, in which the ids differ. The people of a contested folder may swap names in that audit, so a decision
also records one face of each.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facenoise.auditing.findings import StoredAudit
from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.edits import Edits
from facenoise.cleaning.sample_edits import SampleEdits
from facenoise.data.dataset import Dataset
from facenoise.errors import UserError, require
from facenoise.files import read_json, write_json
from facenoise.progress import log

DECISIONS = "decisions.json"
_ACTIONS = {"image": ("keep", "drop", "move"), "identity": ("keep", "drop", "merge", "separate")}
_WITH_OTHER = ("move", "merge", "separate")
_Stored = dict[str, Any]  # This is a decision in the form that the file stores.


class Decision(NamedTuple):
    kind: str  # "image" or "identity"
    subject: int  # The image's id, or the identity's label.
    action: str  # One of the `_ACTIONS` for this kind.
    other: int = NOBODY  # The label to move to, to merge into, or to keep apart from.


class Decisions:
    """The decisions on an audit, grouped in steps that can be undone. Every change is saved at once.

    Args:
        audited: The audit.
        data: The audited data set.

    Raises:
        UserError: If decisions.json is damaged.
    """

    def __init__(self, audited: StoredAudit, data: Dataset) -> None:
        audit = audited.audit
        self.path = audited.folder / DECISIONS
        self._data = data
        self._checksums = audited.checksums
        self._classes = audit.classes
        self._audited_labels = audit.final_labels
        is_second_person = audit.reasons == Reason.SECOND_PERSON
        self._in_contest = np.union1d(data.labels[is_second_person], self._audited_labels[is_second_person])
        self._stored: list[list[_Stored]] = read_steps(self.path) if self.path.exists() else []
        found = [[self._find(stored) for stored in step] for step in self._stored]
        self.steps = [[decision for decision in step if decision] for step in found]
        if lost := sum(step.count(None) for step in found):
            message = "Some decisions in %s do not apply, because their image or identity has changed or gone: %s."
            log.warning(message, self.path, f"{lost:,}")

    def add(self, step: list[Decision]) -> None:
        """Save one step, which consists of one or more decisions.

        Raises:
            UserError: If a decision names an image, an identity or an action that does not exist.
        """
        require(
            step and all(map(self._is_sound, step)),
            "That decision names an image, identity or action that this audit does not have.",
        )
        self._save([*self._stored, [self._describe(decision) for decision in step]])
        self.steps.append(step)

    def undo(self) -> None:
        """Take back the last step, if there is one."""
        self._save(self._stored[:-1])
        del self.steps[-1:]

    def applied_to(self, edits: Edits) -> Edits:
        """Return `edits` as overruled by the decisions. A later decision wins over an earlier one."""
        labels = edits.samples.labels.copy()
        by_hand = edits.samples.by_hand.copy()
        same_as = edits.same_as.copy()
        merged_by_hand = edits.merged_by_hand.copy()
        dropped = edits.dropped.copy()
        for kind, subject, action, other in (decision for step in self.steps for decision in step):
            if kind == "image":
                labels[subject] = self._data.labels[subject] if action == "keep" else other
                by_hand[subject] = True
            elif action in ("keep", "drop"):
                dropped[subject] = action == "drop"
            else:
                for start, end in ((subject, other), (other, subject)):
                    if same_as[start] == end:
                        same_as[start] = NOBODY
                        merged_by_hand[start] = False
                if action == "merge":
                    same_as[subject] = other
                    merged_by_hand[subject] = True
        samples = SampleEdits(labels, by_hand)
        return replace(edits, samples=samples, same_as=same_as, merged_by_hand=merged_by_hand, dropped=dropped)

    def _save(self, stored: list[list[_Stored]]) -> None:
        write_json(self.path, {"steps": stored})
        self._stored = stored

    def _is_sound(self, decision: Decision) -> bool:
        kind, subject, action, other = decision
        classes = len(self._classes)
        has_subject = 0 <= subject < (len(self._data) if kind == "image" else classes)
        has_other = 0 <= other < classes if action in _WITH_OTHER else other == NOBODY
        return action in _ACTIONS.get(kind, ()) and has_subject and has_other and (kind == "image" or other != subject)

    def _describe(self, decision: Decision) -> _Stored:
        kind, subject, action, other = decision
        classes = self._classes
        stored: _Stored = {"action": action, "other": classes[other] if action in _WITH_OTHER else None}
        named = [other, subject] if kind == "identity" else [other]
        for label in np.intersect1d(named, self._in_contest):
            for face in self._faces_of(label)[:1]:
                stored.setdefault("faces", {})[classes[label]] = f"{face:016x}"
        if kind == "identity":
            return {"identity": classes[subject], **stored}
        return {
            "image": self._data.images.source_name(subject),
            "label": classes[self._data.labels[subject]],
            "checksum": f"{self._checksums[subject]:016x}",
            "id": subject,
            **stored,
        }

    # These methods translate the file's names into this data set's numbers.

    def _find(self, stored: _Stored) -> Decision | None:
        kind = "image" if "image" in stored else "identity"
        subject = self._find_image(stored) if kind == "image" else self._find_identity(stored, "identity")
        decision = Decision(kind, subject, stored["action"], self._find_identity(stored, "other"))
        return decision if self._is_sound(decision) else None

    def _find_identity(self, stored: _Stored, key: str) -> int:
        """Return the label of the name under `key`, unless that name now belongs to another face."""
        label = self._labels.get(stored[key], NOBODY)
        face = stored.get("faces", {}).get(stored[key])
        return label if face is None or np.uint64(int(face, 16)) in self._faces_of(label) else NOBODY

    def _faces_of(self, label: int) -> np.ndarray:
        """Return the checksums of the images that the audit gives to the identity."""
        return self._checksums[self._audited_labels == label]

    def _find_image(self, stored: _Stored) -> int:
        """Return the id of the image with the stored bytes and label. If there are several, the path decides."""
        key = (int(stored["checksum"], 16), self._labels.get(stored["label"], NOBODY))
        name_of = self._data.images.source_name
        i = stored["id"]
        if 0 <= i < len(self._data) and key == self._key(i) and name_of(i) == stored["image"]:
            return int(i)
        alike = self._ids_by_key.get(key, [])
        matches = alike if len(alike) == 1 else [i for i in alike if name_of(i) == stored["image"]]
        return matches[0] if matches else NOBODY

    def _key(self, i: int) -> tuple[int, int]:
        return int(self._checksums[i]), int(self._data.labels[i])

    @cached_property
    def _labels(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self._classes.tolist())}

    @cached_property
    def _ids_by_key(self) -> dict[tuple[int, int], list[int]]:
        decided = [int(stored["checksum"], 16) for step in self._stored for stored in step if "image" in stored]
        ids = defaultdict(list)
        for i in np.flatnonzero(np.isin(self._checksums, np.array(decided, np.uint64))).tolist():
            ids[self._key(i)].append(i)
        return ids


def read_steps(path: Path) -> list[list[_Stored]]:
    """Return the steps in a decisions.json.

    Raises:
        UserError: If the file does not have the form that `Decisions` writes.
    """
    steps = read_json(path).get("steps")
    try:
        is_whole = isinstance(steps, list) and all(_is_well_formed(stored) for step in steps for stored in step)
    except (KeyError, TypeError, ValueError):
        is_whole = False
    if not (is_whole and isinstance(steps, list)):
        raise UserError(f"{path} is not as `facenoise review` wrote it. Restore it, or remove it.")
    return steps


def _is_well_formed(stored: _Stored) -> bool:
    kind = "image" if "image" in stored else "identity"
    names = [stored[kind], stored["other"] or ""]
    checksums = list(dict.values(stored.get("faces", {})))
    if kind == "image":
        names.append(stored["label"])
        checksums.append(stored["checksum"])
        if not isinstance(stored["id"], int):
            return False
    return (
        stored["action"] in _ACTIONS[kind]
        and all(isinstance(name, str) for name in names)
        and all(0 <= int(checksum, 16) < 2**64 for checksum in checksums)
    )
