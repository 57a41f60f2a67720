"""An audit's report.html. Faces come in shards that load on demand, and the first is in the page itself.

A suspect is an image whose verdict is not clean. An identity's portrait is its most typical image.
audit.js reads what is written here.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.report.html import write_page
from facenoise.report.thumbnails import thumbnails

# These bound the time that the report takes, its size on disk, and what a browser has to load at once.
_MOST_SUSPECTS = 15_000  # Past that, each identity shows its surest ones,
_LEAST_SUSPECTS = 12  # but no fewer than this.
_MOST_FACES = 20_000  # Suspects and portraits. Identities past that are listed without faces.
_MOST_DUPLICATES = 200
_FIRST_SHARD = 2000  # Faces.
_SHARD = 300


def write_audit_report(folder: Path, name: str, audit: Audit, data: Dataset) -> None:
    """Write report.html in `folder`, and in faces/ the shards that do not fit in the page.

    Args:
        folder: The audit's folder.
        name: What the title calls the data.
        audit: The verdicts.
        data: The audited data set, for its images and their names.
    """
    order = _worst_first(audit)
    suspects = _suspects(audit, order)
    suspect_counts = np.bincount(audit.given[suspects], minlength=len(audit.classes))[order]
    shards = _assign_shards(suspect_counts)

    first_shard = {}
    for number, content in _shard_contents(audit, data, _split_by_shard(order, shards, suspects, suspect_counts)):
        if number == 0:
            first_shard = content
            continue
        (folder / "faces").mkdir(exist_ok=True)
        (folder / "faces" / f"{number}.js").write_text(f"receive({number},{json.dumps(content)})", encoding="ascii")

    index = {
        "names": audit.classes.tolist(),
        "order": order.tolist(),
        "shard": shards.tolist(),
        "counts": audit.counts.T.tolist(),
        "sameAs": audit.same_as.tolist(),
        "second": audit.second_person.astype(int).tolist(),
        "checked": audit.checked.astype(int).tolist(),
        "first": first_shard,
        "copies": _duplicate_cards(audit, data),
    }
    write_page(folder / "report.html", "audit", name=f"Audit of {name}", summary=audit.summary(), index=index)


def _worst_first(audit: Audit) -> np.ndarray:
    """The labels that have images: by noise rate, then by number of suspects, then split identities first."""
    wrong = audit.counts[:, 1:].sum(1)
    nothing_to_say = ~audit.checked & (wrong == 0)  # These go to the very end.
    # `lexsort` sorts by its last key first.
    order = np.lexsort((audit.same_as < 0, -wrong, -np.nan_to_num(audit.noise_rate), nothing_to_say))
    return order[audit.counts.sum(1)[order] > 0]


def _suspects(audit: Audit, order: np.ndarray) -> np.ndarray:
    """The ids to show: by identity in `order`, and the surest first."""
    place = np.zeros(len(audit.classes), np.int64)
    place[order] = np.arange(len(order))
    ids = np.flatnonzero(audit.noise_types != CLEAN)
    ids = ids[np.lexsort((audit.probabilities[ids, CLEAN], place[audit.given[ids]]))]
    # Every identity's first suspect, then every identity's second, and so on up to the limit.
    turns = rank_in_class(audit.given[ids])
    is_shown = turns < _LEAST_SUSPECTS
    is_shown[np.argsort(turns, kind="stable")[:_MOST_SUSPECTS]] = True
    return ids[is_shown]


def _portraits(audit: Audit) -> np.ndarray:
    """(c,) each identity's most typical image: a clean one if there is any, and the nearest to the others."""
    order = np.lexsort((-audit.own_scores, audit.noise_types != CLEAN, audit.given))
    class_starts = np.searchsorted(audit.given[order], np.arange(len(audit.classes)))
    return order[class_starts.clip(max=len(order) - 1)]


def _assign_shards(suspect_counts: np.ndarray) -> np.ndarray:
    """The shard of each listed identity, or -1 once there is no more room."""
    faces_so_far = np.cumsum(suspect_counts + 1)  # An identity with no suspect still has its portrait.
    past_first_shard = np.maximum(faces_so_far - _FIRST_SHARD, 0)
    shards = (past_first_shard + _SHARD - 1) // _SHARD
    return np.where(faces_so_far <= _MOST_FACES, shards, -1)


def _split_by_shard(
    order: np.ndarray, shards: np.ndarray, suspects: np.ndarray, suspect_counts: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """(number, labels, suspects' ids) for each shard. `shards` and `suspect_counts` follow `order`."""
    start = 0
    for number in np.unique(shards[shards >= 0]).tolist():
        members = shards == number
        end = start + suspect_counts[members].sum()
        yield number, order[members], suspects[start:end]
        start = end


def _shard_contents(
    audit: Audit, data: Dataset, shards: Iterator[tuple[int, np.ndarray, np.ndarray]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each shard's number, with its suspects' cards by label and the portrait of everyone that it mentions."""
    portrait_ids = _portraits(audit)
    portraits: dict[int, str] = {}  # Kept, since many shards may suggest one identity.
    for number, labels, ids in shards:
        cards: dict[int, list[Any]] = {label: [] for label in labels.tolist()}
        mentioned = {*cards, *(other for other in audit.same_as[labels].tolist() if other >= 0)}
        for i, face in zip(ids.tolist(), thumbnails(data, ids), strict=True):
            noise_type = int(audit.noise_types[i])
            suggested = int(audit.nearest_other[i]) if noise_type == CLOSED else -1
            if suggested >= 0:
                mentioned |= {suggested}
            probability = round(float(audit.probabilities[i, noise_type]), 2)
            cards[int(audit.given[i])].append([data.images.source_name(i), suggested, probability, face])
        new = [label for label in mentioned if label not in portraits]
        portraits.update(zip(new, thumbnails(data, portrait_ids[new]), strict=True))
        yield number, {"cards": cards, "portraits": {label: portraits[label] for label in mentioned}}


def _duplicate_cards(audit: Audit, data: Dataset) -> list[Any]:
    """Pairs of a near-duplicate and its original, each as its name, label and face."""
    copies = np.flatnonzero(audit.duplicate_of >= 0)[:_MOST_DUPLICATES]

    def cards(ids: np.ndarray) -> Iterator[tuple[str, int, str]]:
        return zip(map(data.images.source_name, ids), audit.given[ids].tolist(), thumbnails(data, ids), strict=True)

    return list(zip(cards(copies), cards(audit.duplicate_of[copies]), strict=True))
