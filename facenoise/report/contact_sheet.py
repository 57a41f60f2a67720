"""contact_sheet.html: a quick look at what `align` made."""

import heapq
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from facenoise.alignment.journal import Entry, Journal
from facenoise.report.html import data_url, write_page

# Few enough crops to take in at a glance.
_SPREAD = 80
_FLAGGED = 30  # Of the least sure, and of those chosen from several faces.
_BEYOND_DOUBT = 0.99  # A face with this score is never shown among the least sure.
_MEDIA_TYPES = {"jpg": "image/jpeg", "png": "image/png"}


def write_contact_sheet(folder: Path, journal: Journal, counts: dict[str, int]) -> None:
    """Write contact_sheet.html in `folder`, beside the crops. `counts` has the numbers `aligned` and `rejected`."""

    def crops() -> Iterable[Entry]:
        return (entry for entry in journal.entries() if entry.landmarks and (folder / entry.crop).is_file())

    step = counts["aligned"] // _SPREAD + 1
    unsure = (entry for entry in crops() if _score(entry) < _BEYOND_DOUBT)
    from_crowds = (entry for entry in crops() if entry.others)
    shown = {
        "A spread of the crops": islice(crops(), 0, None, step),
        "The detector's least sure": heapq.nsmallest(_FLAGGED, unsure, key=_score),
        "Chosen from several faces": islice(from_crowds, _FLAGGED),
    }
    sections = {title: [_card(folder, entry) for entry in entries] for title, entries in shown.items()}
    write_page(folder / "contact_sheet.html", "contact_sheet", name="Contact sheet", counts=counts, sections=sections)


def _score(entry: Entry) -> float:
    return entry.score or 0


def _card(folder: Path, entry: Entry) -> dict[str, Any]:
    media_type = _MEDIA_TYPES[entry.crop.rpartition(".")[2]]
    return {"url": data_url(media_type, (folder / entry.crop).read_bytes()), **entry._asdict()}
