"""Writes an audit's report.html, a summary that opens offline.

Its faces are stored in shards. The first shard is inside the page, and the others are loaded on demand. audit_stored.js
reads what is written here.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.on_demand import AlignedPhotos
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.images import FileImages, Images
from facenoise.data.noise_types import CLOSED
from facenoise.report.audit_views import SUSPECTS_SHOWN, AuditViews
from facenoise.report.html import write_page
from facenoise.report.thumbnails import thumbnails

# These limits bound the time to write the report, its size on disk, and what a browser must load at once.
# The faces of the worst identities are pictured up to this total. Further identities are only listed.
_MOST_IDENTITY_FACES = 10_000
_MOST_PAIRS = 200  # The most pairs of identities that are pictured side by side, of each kind.
_MOST_BORDERLINE = 600
_MOST_COPIES = 2500
_PICTURED_WHOLE = 3000  # In a set of up to this many images, every image is pictured.
_LISTED_WHOLE = 50_000  # In a set of up to this many images, a search finds the verdict of any image.
_SHARD = 500  # The number of faces in a shard.

_Section = tuple[np.ndarray, np.ndarray]  # A section holds the ids of an identity's accepted faces and of its suspects.


def write_audit_report(folder: Path, name: str, audit: Audit, data: Dataset, stamp: dict[str, Any]) -> None:
    """Write report.html in `folder`, and write the shards that do not fit in the page in its subfolder faces/.

    Args:
        folder: The audit's folder.
        name: The name of the data set, for the title.
        audit: The verdicts.
        data: The audited data set, which supplies the images and their names.
        stamp: The content of audit.json.
    """
    views = AuditViews(audit, data)
    sections = _sections(views)
    borderline = views.borderline[:_MOST_BORDERLINE]
    copies = views.copies[:_MOST_COPIES]
    pictured = _pictured(views, sections, borderline, copies)
    stored = {
        "cards": views.cards(np.arange(len(data)) if len(data) <= _LISTED_WHOLE else np.sort(pictured)),
        "sections": {label: [ids.tolist() for ids in section] for label, section in sections.items()},
        "borderline": borderline.tolist(),
        "copies": copies.tolist(),
        "totals": {name: stamp[name] for name in ("images", "borderline", "duplicates")},
        "pictured": pictured.tolist(),
        "root": _way_to_files(folder, data.images),
        "shardSize": _SHARD,
        "firstShard": thumbnails(data, pictured[:_SHARD]),
    }
    for number, start in enumerate(range(_SHARD, len(pictured), _SHARD), 1):
        (folder / "faces").mkdir(exist_ok=True)
        faces = json.dumps(thumbnails(data, pictured[start : start + _SHARD]))
        (folder / "faces" / f"{number}.js").write_text(f"receive({number},{faces})", encoding="ascii")
    values = {"summary": stamp, "index": views.index(), "stored": stored}
    write_page(folder / "report.html", "audit_report", name=f"Audit of {name}", **values)


def _way_to_files(folder: Path, images: Images) -> str | None:
    """Return the relative path from `folder` to the images' root folder, or None if the images are not files."""
    files = images.photos if isinstance(images, AlignedPhotos) else images
    return Path(os.path.relpath(files.root.resolve(), folder)).as_posix() if isinstance(files, FileImages) else None


def _sections(views: AuditViews) -> dict[int, _Section]:
    """Return the sections by label, for the worst identities and for those that are shown in pairs."""
    sections = {}
    faces = 0
    for label in views.worst_first.tolist():
        sections[label] = (views.accepted(label), views.suspects(label)[:SUSPECTS_SHOWN])
        faces += sum(map(len, sections[label]))
        if faces >= _MOST_IDENTITY_FACES:
            break
    audit = views.audit
    found_in = np.concatenate([np.full(audit.listed, -1), audit.found_in])
    for others in (found_in, audit.same_as, audit.near_miss):
        paired = np.flatnonzero(others >= 0)
        paired = paired[np.argsort(-audit.similarity[paired], kind="stable")[:_MOST_PAIRS]]
        for label in np.union1d(paired, others[paired]).tolist():
            sections.setdefault(label, (views.accepted(label), np.empty(0, np.int64)))
    return sections


def _pictured(
    views: AuditViews, sections: dict[int, _Section], borderline: np.ndarray, copies: np.ndarray
) -> np.ndarray:
    """Return the ids of the images to picture, in the order in which a reader is likely to reach them."""
    audit = views.audit

    def with_portraits(ids: np.ndarray) -> list[np.ndarray]:
        return [ids, views.portraits[audit.given[ids]], views.portraits[audit.nearest_other[ids]]]

    parts = []
    for accepted, suspects in sections.values():
        moved = suspects[audit.noise_types[suspects] == CLOSED]
        parts += [accepted, suspects, views.portraits[audit.nearest_other[moved]]]
    parts += [*with_portraits(borderline), copies.ravel()]
    if len(audit.given) <= _PICTURED_WHOLE:
        parts.append(np.arange(len(audit.given)))
    ids = np.concatenate(parts)
    return ids[np.sort(np.unique(ids, return_index=True)[1])]
