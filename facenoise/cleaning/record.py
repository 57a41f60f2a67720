"""Stores the decisions of a review in decisions.json.

The file identifies an image by its checksum, label and path. It identifies an identity by the name that the audit gave
it or that it was created with, even after it has been renamed. `carrying.py` translates the names for a later audit.
"""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.findings import StoredAudit
from facenoise.auditing.verdicts import NOBODY
from facenoise.cleaning.decisions import ACTIONS, FACE, IDENTITY, IMAGE, NAME, SET, Decision, Step
from facenoise.data.dataset import Dataset
from facenoise.errors import UserError, require
from facenoise.files import read_json, write_json
from facenoise.progress import log

DECISIONS = "decisions.json"
_FORMAT = 2
Entry = dict[str, Any]  # This is a decision, or an image, in the form that the file stores.


class Record:
    """All decisions on an audit: first the `edits` of its tables, and then the steps in its decisions.json.

    Args:
        audited: The audit.
        data: The audited data set.
        edits: The decisions that were made by editing the tables.

    Attributes:
        entries: The steps as the file stores them. Some may be about images that this data set lacks.
        steps: The same steps, with only the decisions that apply.
        keys: The name under which each label is stored.

    Raises:
        UserError: If decisions.json is damaged.
    """

    def __init__(self, audited: StoredAudit, data: Dataset, edits: Step) -> None:
        self.path = audited.folder / DECISIONS
        self.edits = edits
        self._audited = audited
        self._data = data
        self._faces = audited.audit.faces
        self.keys: list[str] = audited.audit.classes.tolist() + [d.name for d in edits if d.action == "create"]
        self._labels = {name: label for label, name in enumerate(self.keys)}
        self.entries = self._read() if self.path.exists() else []
        found = [[self._find(entry) for entry in step] for step in self.entries]
        self.steps = [[decision for decision in step if decision] for step in found]
        self._lost = sum(step.count(None) for step in found)

    @property
    def decisions(self) -> list[Decision]:
        """Return the one list of decisions that `Outcome` applies."""
        return [*self.edits, *(decision for step in self.steps for decision in step)]

    def label_of(self, key: str) -> int:
        """Return the label that is stored under the name `key`, or `NOBODY`."""
        return self._labels.get(key, NOBODY)

    def warn_of_lost(self) -> None:
        """Warn of the stored decisions that do not apply to this data set."""
        if self._lost:
            message = "Some decisions in %s do not apply, because their image or identity has changed or gone: %s."
            log.warning(message, self.path, f"{self._lost:,}")

    def add(self, step: Step) -> None:
        """Save one step. If that fails, nothing changes.

        Raises:
            UserError: If a decision names an image, an identity or an action that does not exist.
        """
        problem = "That decision names an image, identity or action that this audit does not have."
        require(step, problem)
        known = len(self.keys)
        try:
            for decision in step:
                require(self._admit(decision), problem)
            self._save([*self.entries, list(map(self.describe, step))])
        except BaseException:
            self._forget_labels_from(known)
            raise
        self.steps.append(step)

    def undo(self) -> None:
        """Take back the last step, if there is one."""
        if self.steps:
            self._save(self.entries[:-1])
            created = sum(decision.action == "create" for decision in self.steps.pop())
            self._forget_labels_from(len(self.keys) - created)

    def describe(self, decision: Decision) -> Entry:
        """Return the decision as the file stores it."""
        entry: Entry = {"action": decision.action}
        if decision.kind == IMAGE:
            entry |= self._describe_image(decision.subject)
        elif decision.kind == IDENTITY:
            entry["identity"] = self.keys[decision.subject]
        if decision.needs == IDENTITY:
            entry["other"] = self.keys[decision.other]
        elif decision.needs == IMAGE:
            entry["original"] = self._describe_image(decision.other)
        elif decision.needs == FACE and self._faces:
            entry["box"] = self._faces.boxes[self._faces.of(decision.subject)][decision.other].tolist()
        elif decision.action == "rename":
            entry["name"] = decision.name
        return entry

    def _describe_image(self, i: int) -> Entry:
        return {
            "image": self._data.images.source_name(i),
            "label": self.keys[self._data.labels[i]],
            "checksum": f"{self._audited.checksums[i]:016x}",
            "id": i,
        }

    def _save(self, entries: list[list[Entry]]) -> None:
        write_entries(self.path, entries)
        self.entries = entries

    def _admit(self, decision: Decision) -> bool:
        """Return whether everything that the decision names exists. If it creates an identity, add that label."""
        kind, subject, action, other, name = decision
        if action not in ACTIONS.get(kind, ()) or bool(name) != (decision.needs == NAME):
            return False
        if action == "create":
            if subject != len(self.keys) or name in self._labels:
                return False
            self._labels[name] = subject
            self.keys.append(name)
        sizes: dict[str | None, int] = {IMAGE: len(self._data), IDENTITY: len(self.keys), SET: 1}
        if not 0 <= subject < sizes[kind]:
            return False
        sizes[FACE] = self._faces.counts[subject] if self._faces and kind == IMAGE else 0
        has_other = 0 <= other < sizes[decision.needs] if decision.needs in sizes else other == NOBODY
        return has_other and (decision.needs != kind or other != subject)

    def _forget_labels_from(self, first: int) -> None:
        while len(self.keys) > first:
            del self._labels[self.keys.pop()]

    # These methods translate the file's names into this data set's numbers.

    def _find(self, entry: Entry) -> Decision | None:
        kind = kind_of(entry)
        action = entry["action"]
        if action == "create":
            decision = Decision(kind, len(self.keys), action, name=entry["identity"])
        else:
            subject = self._find_image(entry) if kind == IMAGE else self.label_of(entry.get("identity", ""))
            other = self._find_image(entry["original"]) if action == "copy" else NOBODY
            if ACTIONS[kind][action] == IDENTITY:
                other = self.label_of(entry["other"])
            elif action == "face" and self._faces and subject != NOBODY:
                other = self._faces.number_of(subject, entry["box"])
            decision = Decision(kind, 0 if kind == SET else subject, action, other, entry.get("name", ""))
        return decision if self._admit(decision) else None

    def _find_image(self, entry: Entry) -> int:
        """Return the id of the image with the stored bytes and label. If there are several, the path decides."""
        key = (int(entry["checksum"], 16), self.label_of(entry["label"]))
        i = entry["id"]
        if 0 <= i < len(self._data) and key == self._key(i) and self._has_file_name(i, entry):
            return int(i)
        alike = self._ids_by_key.get(key, [])
        matches = alike if len(alike) == 1 else [i for i in alike if self._has_file_name(i, entry)]
        return matches[0] if matches else NOBODY

    def _has_file_name(self, i: int, entry: Entry) -> bool:
        """Compare the last part of the path, which stays the same when the folders are renamed."""
        return bool(self._data.images.source_name(i).rpartition("/")[2] == entry["image"].rpartition("/")[2])

    def _key(self, i: int) -> tuple[int, int]:
        return int(self._audited.checksums[i]), int(self._data.labels[i])

    @cached_property
    def _ids_by_key(self) -> dict[tuple[int, int], list[int]]:
        decided = [int(image["checksum"], 16) for step in self.entries for entry in step for image in images_in(entry)]
        ids = defaultdict(list)
        for i in np.flatnonzero(np.isin(self._audited.checksums, np.array(decided, np.uint64))).tolist():
            ids[self._key(i)].append(i)
        return ids

    def _read(self) -> list[list[Entry]]:
        content = read_json(self.path, _FORMAT)
        try:
            steps = content["steps"]
            if content["format"] == 1:
                steps = [[_upgraded(entry) for entry in step if self._names_same_faces(entry)] for step in steps]
            if isinstance(steps, list) and all(_is_well_formed(entry) for step in steps for entry in step):
                return steps
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            pass
        raise UserError(f"{self.path} is not as `facenoise review` wrote it. Restore it, or remove it.")

    def _names_same_faces(self, entry: Entry) -> bool:
        """Return whether an entry of format 1 applies. It recorded a face for each name in a contested folder."""
        audited = self._audited
        return all(
            np.uint64(int(face, 16)) in audited.checksums[audited.audit.final_labels == self.label_of(name)]
            for name, face in entry.get("faces", {}).items()
        )


def write_entries(path: Path, entries: list[list[Entry]]) -> None:
    """Write a decisions.json that has these steps."""
    write_json(path, {"format": _FORMAT, "steps": entries})


def kind_of(entry: Entry) -> str:
    """Return the kind of subject that a stored decision is about."""
    return next((kind for kind in (IMAGE, IDENTITY) if kind in entry), SET)


def images_in(entry: Entry) -> list[Entry]:
    """Return the parts of a stored decision that describe an image."""
    return [part for part in (entry, entry.get("original", {})) if IMAGE in part]


def _upgraded(entry: Entry) -> Entry:
    """Return an entry of format 1 in format 2. Its "merge" replaced the identity's earlier merge, as "same_as" does."""
    upgraded = {key: value for key, value in entry.items() if key != "faces" and value is not None}
    return upgraded | {"action": "same_as"} if entry["action"] == "merge" else upgraded


def _is_well_formed(entry: Entry) -> bool:
    """Return whether the fields have the right types. A missing field raises `KeyError`."""
    needs = ACTIONS[kind_of(entry)][entry["action"]]
    images = [*([entry] if IMAGE in entry else []), *([entry["original"]] if needs == IMAGE else [])]
    names = [entry.get("identity", ""), entry["other"] if needs == IDENTITY else "", entry.get("name", "")]
    names += [image[field] for image in images for field in ("image", "label")]
    return (
        all(isinstance(name, str) for name in names)
        and all(isinstance(image["id"], int) and 0 <= int(image["checksum"], 16) < 2**64 for image in images)
        and (needs != FACE or np.array(entry["box"], float).shape == (4,))
    )
