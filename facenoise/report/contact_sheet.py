"""Writes contact_sheet.html, a page for checking the output of `align` by eye."""

import heapq
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from facenoise.alignment.journal import Entry, Journal
from facenoise.report.html import beside, data_url, name_of_set, shell_command, write_page
from facenoise.report.thumbnails import shrunk_photo

_SPREAD = 80  # The size of the evenly spaced sample of crops. It is small enough to check at a glance.
_FLAGGED = 30  # The most photos to show in each of the other sections.
_BEYOND_DOUBT = 0.99  # A face with at least this score is never shown among the lowest scores.
_MEDIA_TYPES = {"jpg": "image/jpeg", "png": "image/png"}
_PHOTO_SIDE = 224
_RING_RGB = (0, 200, 255)


def write_contact_sheet(source: Path, folder: Path, journal: Journal, counts: dict[str, int]) -> None:
    """Write contact_sheet.html in `folder`, beside the crops of the photos in `source`.

    `counts` holds the numbers of `aligned` and `rejected` photos.
    """

    def crops() -> Iterable[Entry]:
        return (entry for entry in journal.entries() if entry.landmarks and (folder / entry.crop).is_file())

    def flagged(entries: Callable[[], Iterable[Entry]]) -> dict[str, Any]:
        shown = heapq.nsmallest(_FLAGGED, entries(), key=_score)
        cards = [_card(folder, entry) | {"photo": _photo_url(source, entry)} for entry in shown]
        return {"cards": cards, "total": sum(1 for _ in entries())}

    spread = islice(crops(), 0, None, counts["aligned"] // _SPREAD + 1)
    sections = {
        "Rejected": flagged(lambda: (entry for entry in journal.entries() if not entry.landmarks)),
        "Chosen from several faces": flagged(lambda: (entry for entry in crops() if entry.others)),
        "Lowest detector scores": flagged(lambda: (entry for entry in crops() if _score(entry) < _BEYOND_DOUBT)),
        "A sample of all crops": {"cards": [_card(folder, entry) for entry in spread], "total": counts["aligned"]},
    }
    name = f"Crops of {name_of_set(source)}"
    audit_command = shell_command("audit", source, "--out", beside(source, "audit"))
    values = {"counts": counts, "sections": sections, "audit_command": audit_command}
    write_page(folder / "contact_sheet.html", "contact_sheet", name=name, **values)


def _score(entry: Entry) -> float:
    return entry.score or 0


def _card(folder: Path, entry: Entry) -> dict[str, Any]:
    if not entry.landmarks:
        return entry._asdict()
    media_type = _MEDIA_TYPES[entry.crop.rpartition(".")[2]]
    return {"url": data_url(media_type, (folder / entry.crop).read_bytes()), **entry._asdict()}


def _photo_url(source: Path, entry: Entry) -> str | None:
    """Return a data URL of the shrunken photo with a ring around the chosen face, or None if it is unreadable."""
    photo = shrunk_photo(source / entry.source, _PHOTO_SIDE)
    if photo is None:
        return None
    if entry.landmarks:
        points = np.reshape(entry.landmarks, (-1, 2)) * photo.pixels.shape[1] / photo.original_size[0]
        radius = 1.3 * np.ptp(points, axis=0).max()
        cv2.circle(photo.pixels, points.mean(0).astype(int).tolist(), int(radius), _RING_RGB, 2, cv2.LINE_AA)
    return photo.url()
