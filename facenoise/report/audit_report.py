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
from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.report.audit_views import SUSPECTS_SHOWN, AuditViews
from facenoise.report.html import name_of_set, shell_command, write_page
from facenoise.report.thumbnails import thumbnails

# These limits bound the time to write the report, its size on disk, and what a browser must load at once.
# The faces of the worst identities are pictured up to this total. Further identities are only listed.
_MOST_IDENTITY_FACES = 10_000
# The most contests, the most merges and near misses, and the most new identities that are pictured.
_MOST_PAIRS = 400
_MOST_BORDERLINE = 600
_MOST_LISTED = 300  # The most images in each of the other lists, such as the least sharp.
_MOST_COPIES = 2500
_PICTURED_WHOLE = 3000  # In a set of up to this many images, every image is pictured.
_LISTED_WHOLE = 50_000  # In a set of up to this many images, a search finds the verdict of any image.
_SHARD = 500  # The number of faces in a shard.

_Section = tuple[np.ndarray, np.ndarray]  # A section holds the ids of an identity's accepted faces and of its suspects.


def write_audit_report(scratch: Path, folder: Path, audit: Audit, data: Dataset, stamp: dict[str, Any]) -> None:
    """Write report.html, and write the shards that do not fit in the page in the subfolder faces/.

    Args:
        scratch: The folder to write in.
        folder: The audit's folder, which `scratch` will become.
        audit: The verdicts.
        data: The audited data set, which supplies the images and their names.
        stamp: The content of audit.json.
    """
    views = AuditViews(audit, data)
    sections = _sections(views)
    whole_lists = views.lists | {"copies": views.copies}
    limits = {"borderline": _MOST_BORDERLINE, "copies": _MOST_COPIES}
    lists = {view: ids[: limits.get(view, _MOST_LISTED)] for view, ids in whole_lists.items()}
    pictured = _pictured(views, sections, lists)
    cards = views.cards(np.arange(len(data)) if len(data) <= _LISTED_WHOLE else np.sort(pictured))
    stored = {
        "cards": cards,
        "sections": {label: [ids.tolist() for ids in section] for label, section in sections.items()},
        "lists": {view: ids.tolist() for view, ids in lists.items()},
        "totals": {view: len(ids) for view, ids in whole_lists.items()} | {"images": len(data)},
        "pictured": pictured.tolist(),
        "root": _way_to_files(folder, data.images),
        "shardSize": _SHARD,
        "firstShard": thumbnails(data, pictured[:_SHARD]),
    }
    for number, start in enumerate(range(_SHARD, len(pictured), _SHARD), 1):
        (scratch / "faces").mkdir(exist_ok=True)
        faces = json.dumps(thumbnails(data, pictured[start : start + _SHARD]))
        (scratch / "faces" / f"{number}.js").write_text(f"receive({number},{faces})", encoding="ascii")
    source = Path(stamp["source"])
    values = views.page_values(source, folder, paths=(path for _, path, *_ in cards))
    values |= {"summary": stamp, "stored": stored, "review_command": shell_command("review", folder)}
    write_page(scratch / "report.html", "audit_report", name=f"Audit of {name_of_set(source)}", **values)


def _way_to_files(folder: Path, images: Images) -> str | None:
    """Return the relative path from `folder` to the images' root folder, or None if the images are not files."""
    files = images.photos if isinstance(images, AlignedPhotos) else images
    return (
        Path(os.path.relpath(files.root.resolve(), folder.resolve())).as_posix()
        if isinstance(files, FileImages)
        else None
    )


def _sections(views: AuditViews) -> dict[int, _Section]:
    """Return the sections by label, for the worst identities and for those that are shown in pairs."""
    sections = {}
    faces = 0
    for label in views.worst_first.tolist():
        sections[label] = (views.accepted(label), views.suspects(label)[:SUSPECTS_SHOWN])
        faces += sum(map(len, sections[label]))
        if faces >= _MOST_IDENTITY_FACES:
            break
    for labels in (views.contests, views.pairs, views.proposed):
        for label in np.unique(labels[:_MOST_PAIRS]).tolist():
            sections.setdefault(label, (views.accepted(label), np.empty(0, np.int64)))
    return sections


def _pictured(views: AuditViews, sections: dict[int, _Section], lists: dict[str, np.ndarray]) -> np.ndarray:
    """Return the ids of the images to picture, in the order in which a reader is likely to reach them."""
    audit = views.audit
    parts = []
    for accepted, suspects in sections.values():
        moved = suspects[audit.noise_types[suspects] == CLOSED]
        parts += [accepted, suspects, views.portraits[audit.nearest_other[moved]]]
    for ids in map(np.ravel, lists.values()):
        doubted = ids[audit.borderline[ids] | (audit.noise_types[ids] != CLEAN)]
        parts += [ids, views.portraits[audit.given[ids]], views.portraits[audit.nearest_other[doubted]]]
    if len(audit.given) <= _PICTURED_WHOLE:
        parts.append(np.arange(len(audit.given)))
    ids = np.concatenate(parts)
    return ids[np.sort(np.unique(ids, return_index=True)[1])]
