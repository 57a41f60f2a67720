"""contact_sheet.html: a quick look at what `align` made."""

import heapq
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from facenoise.alignment.journal import Entry, Journal
from facenoise.report.html import data_url, write_page

_SPREAD, _DOUBTFUL = 80, 30


def write_contact_sheet(folder: Path, journal: Journal, counts: dict[str, int]) -> None:
    def crops() -> Iterable[Entry]:
        return (entry for entry in journal.entries() if entry.landmarks and (folder / entry.crop).is_file())

    def cards(entries: Iterable[Entry]) -> list[dict[str, Any]]:
        kind = {"jpg": "image/jpeg", "png": "image/png"}
        return [{"url": data_url(kind[e.crop[-3:]], (folder / e.crop).read_bytes()), **e._asdict()} for e in entries]

    doubtful = (entry for entry in crops() if (entry.score or 0) < 0.99)
    sections = {
        "A spread of the crops": cards(islice(crops(), 0, None, counts["aligned"] // _SPREAD + 1)),
        "The detector's least sure": cards(heapq.nsmallest(_DOUBTFUL, doubtful, key=lambda entry: entry.score or 0)),
        "Chosen from several faces": cards(islice((entry for entry in crops() if entry.others), _DOUBTFUL)),
    }
    write_page(folder / "contact_sheet.html", "contact_sheet", name="Contact sheet", counts=counts, sections=sections)
