"""Carries an earlier audit's decisions into a new audit of data that may have grown, shrunk or been renumbered.

A name may mean another person in the new audit, so folders and identities are recognised by the images that the two
audits share. An identity that is not recognised is created again from its images, so that no decision on it can reach
another person.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facenoise.auditing.known import Known
from facenoise.auditing.names import numbered_names
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.cleaning.decisions import IDENTITY, IMAGE, Decision
from facenoise.cleaning.earlier import open_earlier
from facenoise.cleaning.edits import read_edits
from facenoise.cleaning.outcome import Outcome
from facenoise.cleaning.record import DECISIONS, Entry, Record, images_in, write_entries
from facenoise.data.dataset import Dataset, positions_in
from facenoise.data.formats.text import folded
from facenoise.data.images import TEXT
from facenoise.errors import require
from facenoise.progress import log

_ENOUGH_DROPS = 3  # Fewer images than this may have been dropped for their quality, and not for their person.


class EarlierReview:
    """The decisions on an earlier audit, from its review and from edits of its tables.

    Args:
        folder: The earlier audit's folder, or its decisions.json.
        photos: The data that is to be audited now.

    Raises:
        UserError: If the folder cannot be read, has an edit that `pack` would refuse, or has no decisions.
    """

    def __init__(self, folder: Path, photos: Dataset) -> None:
        folder = self.folder = folder.parent if folder.name == DECISIONS else folder
        stored, data = open_earlier(folder, photos)
        self._record = Record(stored, data, read_edits(stored, data))
        require(
            self._record.edits or self._record.path.exists(),
            f"{folder} has no {DECISIONS}, and its tables were not edited. Give an audit that has been reviewed.",
        )
        self._outcome = Outcome(stored.audit, self._record.decisions)
        self._photos = photos
        # These are the ids, then and now, of the images that both sets have. Exact copies are represented by the first.
        _, self._then, self._now = np.intersect1d(
            stored.checksums, photos.images.contents.checksums, return_indices=True
        )
        self._folders = self._match_folders(data, stored.checksums)

    def evidence(self) -> Known:
        """Return what the decisions say about who owns each folder, and about the face to use in each photo."""
        outcome = self._outcome
        given = outcome.audit.given
        owner = self._owners()[given]
        person = np.where(outcome.placed == NOBODY, NOBODY, outcome.person[outcome.placed])
        shows_owner = (person == owner) & (outcome.labels != NOBODY)
        # An image may be dropped for its quality. That is evidence against it only if the user has rejected all the
        # images that the audit took for the owner.
        was_accepted = outcome.audit.final_labels == given
        is_overturned = was_accepted & ~np.isin(given, given[was_accepted & shows_owner])
        shows_other = (person != owner) & ((person != NOBODY) | is_overturned)
        is_owner = (shows_owner.astype(np.int8) - shows_other) * (owner != NOBODY)

        now = np.full(len(given), NOBODY)
        in_same_folder = self._folders[given[self._then]] == self._photos.labels[self._now]
        now[self._then[in_same_folder]] = self._now[in_same_folder]
        known = Known(np.zeros(len(self._photos), np.int8))
        known.is_owner[now[now != NOBODY]] = is_owner[now != NOBODY]
        for decision in self._record.decisions:
            if decision.action == "face" and now[decision.subject] != NOBODY:
                known.face_boxes[int(now[decision.subject])] = self._record.describe(decision)["box"]
        return known

    def write(self, folder: Path, audit: Audit) -> None:
        """Write the decisions in the `folder` of the new `audit`, under that audit's names."""
        record = self._record
        steps = [list(map(record.describe, record.edits)), *record.entries]
        labels = self._match_identities(audit)
        names = {key: str(audit.classes[label]) for key, label in zip(record.keys, labels, strict=True) if label >= 0}

        missing = self._missing_identities(labels)
        names |= _free_names([record.keys[label] for label in missing], audit.classes)
        steps.insert(0, list(map(record.describe, self._moves_back(audit, labels, missing))))
        translated = [[new for entry in step if (new := self._translated(entry, names))] for step in steps]
        created = [{"identity": names[record.keys[label]], "action": "create"} for label in missing]
        translated[0] = [*created, *self._renames(names), *self._drops(audit, labels), *translated[0]]
        write_entries(folder / DECISIONS, [step for step in translated if step])

        named = {entry[field] for step in steps for entry in step for field in ("identity", "other") if field in entry}
        if gone := sorted(named - names.keys()):
            message = "Decisions were not carried over for identities whose images have all gone: %s, such as %s."
            log.warning(message, f"{len(gone):,}", gone[0])

    def _owners(self) -> np.ndarray:
        """Return the person who owns each earlier folder, or `NOBODY` if the user has decided nothing about it.

        That is the person who now has the folder's name. If none of their images stay, it is the new identity that most
        of the folder's images stay in.
        """
        outcome = self._outcome
        audit = outcome.audit
        is_decided = outcome.by_hand | np.isin(audit.final_labels, self._decided_identities())
        folders = np.setdiff1d(audit.given[is_decided], [audit.unlabelled])
        holders = [outcome.label_of.get(folded(audit.classes[folder]), folder) for folder in folders]
        owners = np.full(audit.listed, NOBODY)
        owners[folders] = outcome.person[np.array(holders, np.int64)]

        has_owner = np.isin(np.arange(audit.listed), audit.given[outcome.labels == owners[audit.given]])
        is_heir = (outcome.labels >= audit.listed) & ((owners != NOBODY) & ~has_owner)[audit.given]
        pairs, sizes = np.unique(np.stack([audit.given[is_heir], outcome.labels[is_heir]]), axis=1, return_counts=True)
        owners[~has_owner] = NOBODY
        for folder, heir in pairs.T[np.argsort(sizes, kind="stable")]:
            owners[folder] = heir
        return owners

    # Recognising folders and identities.

    def _match_folders(self, data: Dataset, checksums: np.ndarray) -> np.ndarray:
        """Return the present label of each earlier folder, or `NOBODY`."""
        photos = self._photos
        folders = np.full(len(data.classes), NOBODY)
        # A picture that is in the set twice could link a folder to either copy's folder, so it gets no vote.
        has_vote = _is_unique(checksums)[self._then] & _is_unique(photos.images.contents.checksums)[self._now]
        _match(folders, data.labels[self._then[has_vote]], photos.labels[self._now[has_vote]])

        # A folder that is left over keeps its name if the folder of that name has any of its pictures.
        namesakes = positions_in(photos.classes, data.classes)
        is_open = (folders == NOBODY) & (namesakes != NOBODY) & ~np.isin(namesakes, folders)
        ids = np.flatnonzero(is_open[data.labels])
        present = photos.images.contents.checksums + photos.labels.astype(np.uint64)
        confirmed = data.labels[ids[np.isin(checksums[ids] + namesakes[data.labels[ids]].astype(np.uint64), present)]]
        folders[confirmed] = namesakes[confirmed]
        return folders

    def _match_identities(self, audit: Audit) -> np.ndarray:
        """Return the label in the new `audit` of each earlier identity, or `NOBODY`."""
        outcome = self._outcome
        labels = np.full(len(outcome.names), NOBODY)
        earlier = outcome.placed[self._then]
        present = audit.final_labels[self._now]
        # The user moved or kept an image against the audit's opinion, which the new audit may repeat. So those images
        # vote only for the identities that the others leave unmatched.
        by_hand = outcome.by_hand[self._then]
        _match(labels, earlier[~by_hand], present[~by_hand])
        _match(labels, earlier, present)

        # An identity that has no accepted image in either audit is known only by its folder.
        listed = np.flatnonzero((labels[: len(self._folders)] == NOBODY) & (self._folders != NOBODY))
        has_votes = np.isin(listed, earlier[present != NOBODY]) | np.isin(self._folders[listed], labels)
        has_other_faces = np.isin(listed, earlier[~by_hand]) & np.isin(self._folders[listed], audit.final_labels)
        by_folder = listed[~has_votes & ~has_other_faces]
        labels[by_folder] = self._folders[by_folder]
        return labels

    def _decided_identities(self) -> np.ndarray:
        """Return the earlier identities that a decision names, or that an image was kept in."""
        given = self._outcome.audit.given
        decisions = self._record.decisions
        named = [d.subject for d in decisions if d.kind == IDENTITY] + [
            d.other for d in decisions if d.needs == IDENTITY
        ]
        named += [given[d.subject] for d in decisions if d.kind == IMAGE and d.action == "keep"]
        return np.unique(np.array(named, np.int64))

    def _missing_identities(self, labels: np.ndarray) -> list[int]:
        """Return the identities that the new audit lacks, although decisions name them and they still have images."""
        decided = self._decided_identities()
        outcome = self._outcome
        placed = outcome.placed[self._then]
        placed = placed[placed != NOBODY]
        # An identity with no images of its own can still be a link in a chain of merges, or lend its name to one.
        has_images = np.isin(outcome.person[decided], outcome.person[placed])
        return decided[(labels[decided] == NOBODY) & has_images].tolist()

    # Writing the decisions under the new names.

    def _moves_back(self, audit: Audit, labels: np.ndarray, missing: list[int]) -> list[Decision]:
        """Return moves that refill the `missing` identities, and that keep every image of a dropped identity in it.

        `labels` holds the label in the new `audit` of each earlier identity.
        """
        outcome = self._outcome
        earlier = outcome.placed[self._then]
        present = audit.final_labels[self._now]
        has_left = (earlier != NOBODY) & (present != NOBODY) & (present != labels[earlier])
        moves_back = np.isin(outcome.placed, missing)
        moves_back[self._then[has_left & outcome.dropped[earlier]]] = True
        ids = np.flatnonzero(moves_back & ~outcome.by_hand)
        return [Decision(IMAGE, i, "move", int(outcome.placed[i])) for i in ids.tolist()]

    def _renames(self, names: dict[str, str]) -> Iterator[Entry]:
        """Yield the decisions that give a created identity its name, and a folder's name back to its earlier holder."""
        keys = self._record.keys
        outcome = self._outcome
        for label in self._decided_identities().tolist():
            is_created = label >= len(outcome.audit.classes)
            wanted = keys[label] if is_created else self._folder_name(keys[label])
            present = names.get(keys[label])
            if present and wanted not in (None, present) and not outcome.dropped[label]:
                yield {"identity": present, "action": "rename", "name": wanted}

    def _drops(self, audit: Audit, labels: np.ndarray) -> Iterator[Entry]:
        """Yield a drop for each new identity of `audit` of which the user has dropped every image that they saw.

        `labels` holds the present labels of the earlier identities, whose own decisions stand.
        """
        outcome = self._outcome
        present = audit.final_labels[self._now]
        is_new = present >= audit.listed
        was_dropped = np.where(outcome.placed == NOBODY, outcome.by_hand, outcome.is_dropped[outcome.placed])[
            self._then
        ]
        stayed = outcome.labels[self._then] != NOBODY
        candidates, drops = np.unique(present[is_new & was_dropped], return_counts=True)
        for label in np.setdiff1d(candidates[drops >= _ENOUGH_DROPS], np.union1d(present[is_new & stayed], labels)):
            yield {"identity": str(audit.classes[label]), "action": "drop"}

    def _folder_name(self, key: str) -> str | None:
        """Return the present name of an earlier folder, or None if it has gone."""
        label = self._record.label_of(key)
        is_known = 0 <= label < len(self._folders) and self._folders[label] != NOBODY
        return str(self._photos.classes[self._folders[label]]) if is_known else None

    def _translated(self, entry: Entry, names: dict[str, str]) -> Entry | None:
        """Return a stored decision under the new `names`, or None if it names an identity that has gone."""
        named = [field for field in ("identity", "other") if field in entry]
        if entry["action"] == "create" or any(entry[field] not in names for field in named):
            return None
        new = entry | {field: names[entry[field]] for field in named}
        if entry["action"] == "rename":  # The name of a folder follows that folder, if the set is renumbered.
            new["name"] = self._folder_name(entry["name"]) or entry["name"]
        if "original" in entry:
            new["original"] = dict(entry["original"])
        for image in images_in(new):
            image["label"] = self._folder_name(image["label"]) or image["label"]
        holder = names.get(entry.get("label", ""))
        if entry["action"] == "keep" and holder and holder != new["label"]:
            new |= {"action": "move", "other": holder}
        return new


def _match(matches: np.ndarray, earlier: np.ndarray, present: np.ndarray) -> None:
    """Match the labels that hold most of each other's images, unless one of the two is matched already.

    Args:
        matches: The present label of each earlier label, or `NOBODY`. It is filled in.
        earlier: (n,) the earlier labels of the shared images. An image with the label `NOBODY` has no vote.
        present: (n,) their present labels.
    """
    has_vote = (earlier != NOBODY) & (present != NOBODY)
    earlier, present = earlier[has_vote].astype(np.int64), present[has_vote]
    width = present.max(initial=0) + 1
    pairs, shared = np.unique(earlier * width + present, return_counts=True)
    old, new = np.divmod(pairs, width)
    is_mutual = (2 * shared > np.bincount(earlier)[old]) & (2 * shared > np.bincount(present)[new])
    is_match = is_mutual & (matches[old] == NOBODY) & ~np.isin(new, matches)
    matches[old[is_match]] = new[is_match]


def _is_unique(values: np.ndarray) -> np.ndarray:
    _, position, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[position] == 1


def _free_names(wanted: list[str], classes: np.ndarray) -> dict[str, str]:
    """Return a name for each of `wanted` that none of the `classes` has. It is the wanted name if that is free."""
    taken = set(map(folded, classes)) if wanted else set()
    clashing = [name for name in wanted if folded(name) in taken]
    numbered = numbered_names(clashing, np.concatenate([classes, np.array(wanted, TEXT)]))
    return {name: name for name in wanted} | dict(zip(clashing, numbered, strict=True))
