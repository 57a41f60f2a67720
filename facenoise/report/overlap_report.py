"""Writes an overlap's report.html, which shows the shared people and pictures side by side."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.overlaps.matching import Overlap
from facenoise.report.audit_views import AuditViews
from facenoise.report.html import beside, name_of_set, shell_command, write_page
from facenoise.report.thumbnails import thumbnails

_MOST_PAIRS = 300  # The most pairs in each section. It keeps the page under about 30 MB.
_FACES = 4  # The number of faces that are shown of each person.


class PicturedSet:
    """Provides the faces and captions of one of the two sets."""

    def __init__(self, data: Dataset, audit: Audit) -> None:
        self.data = data
        self._views = AuditViews(audit, data)

    def person(self, label: int) -> tuple[str, list[str]]:
        """Return a caption, and a selection of the identity's accepted faces that starts with the most typical."""
        members = self._views.members(label)
        accepted = self._views.accepted(label, _FACES)
        faces = thumbnails(self.data, accepted if len(accepted) else members[:1])
        return f"{self.data.classes[label]} ({len(members):,})", faces

    def image(self, i: int) -> tuple[str, list[str]]:
        return self.data.images.source_name(i), thumbnails(self.data, np.array([i]))


class _Pair(NamedTuple):
    sides: list[tuple[str, list[str]]]  # The caption and the faces, for A and then for B.
    score: float | None = None


def write_overlap_report(
    scratch: Path, folder: Path, overlap: Overlap, a: PicturedSet, b: PicturedSet, summary: dict[str, Any]
) -> None:
    """Write the page in `scratch`, which will become `folder`. `summary` is what `facenoise overlap --json` prints."""

    def people(rows: np.ndarray) -> dict[str, Any]:
        pairs = [
            _Pair([a.person(overlap.people[row, 0]), b.person(overlap.people[row, 1])], overlap.similarity[row])
            for row in rows[:_MOST_PAIRS]
        ]
        return {"total": len(rows), "pairs": pairs}

    copies = [_Pair([a.image(in_a), b.image(in_b)]) for in_a, in_b in overlap.duplicates[:_MOST_PAIRS].tolist()]
    strays_in_a, strays_in_b = (rows[: _MOST_PAIRS // 2].tolist() for rows in overlap.strays)
    strays = [_Pair([a.image(i), b.person(label)]) for i, label in strays_in_a]
    strays += [_Pair([a.person(label), b.image(i)]) for i, label in strays_in_b]
    sections = [
        {
            "title": "People in both sets",
            "advice": "The least sure come first. A score is about 1 for one person, and about 0 for two. "
            "Where these are two people, set same to no in people.csv.",
            **people(np.flatnonzero(overlap.is_same)[::-1]),
        },
        {
            "title": "Near misses",
            "advice": "These are unusually alike, but not surely the same. pack leaves them out, and never merges "
            "them. Where you can tell, set same to yes or no in people.csv.",
            **people(np.flatnonzero(~overlap.is_same)),
        },
        {
            "title": "Pictures in both sets",
            "advice": "Where these are two pictures, delete their row in duplicates.csv.",
            "total": len(overlap.duplicates),
            "pairs": copies,
        },
        {
            "title": "Strays",
            "advice": "These mislabelled images seem to show a person of the other set. pack leaves them out. "
            "To keep one, delete its row in strays.csv.",
            "total": summary["strays"],
            "pairs": strays,
        },
    ]
    left, right = (Path(summary[side]["path"]) for side in ("a", "b"))
    merging = ("pack", left, beside(left, "merged"), "--overlap", folder, "--merge", right)
    leaving_out = ("pack", left, beside(left, "without-overlap"), "--overlap", folder)
    commands = {
        "join two training sets, with one label for each person": shell_command(*merging),
        "write the left set without the people and pictures of the right one": shell_command(*leaving_out),
    }
    name = f"Overlap of {name_of_set(left)} and {name_of_set(right)}"
    write_page(scratch / "report.html", "overlap", name=name, summary=summary, sections=sections, commands=commands)
