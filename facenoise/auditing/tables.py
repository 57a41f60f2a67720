"""Writes an audit's CSV tables, and its audit.json, which ties them to the audited data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.auditing.findings import FINDINGS, write_findings
from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_cell, csv_line, new_csv
from facenoise.data.noise_types import CLOSED, NOISE_TYPES
from facenoise.errors import require
from facenoise.files import read_json, sha256_of, write_json

STAMP = "audit.json"
AUDIT_FORMAT = 2  # Format 1 has no new identities.
SAMPLES = "samples.csv"
IDENTITIES = "identities.csv"
DUPLICATES = "duplicates.csv"
# The columns of each table, in order, with the type of their values.
COLUMNS: dict[str, dict[str, type]] = {
    SAMPLES: {"id": int, "path": str, "label": str, "verdict": str, "suggested_label": str}
    | {"p_clean": float, "p_closed": float, "p_open": float}
    | {"own_cosine": float, "nearest_other": str, "nearest_cosine": float, "reason": str, "borderline": bool}
    | {"faces": int, "box": str, "face_size": float, "sharpness": float, "detector_score": float},
    IDENTITIES: {"label": str, "images": int, "clean": int, "closed": int, "open": int, "noise_rate": float}
    | {"second_person": bool, "same_as": str, "drop": bool}
    | {"note": str, "similarity": float, "near_miss": str, "contested": bool},
    DUPLICATES: {"id": int, "path": str, "label": str, "original_id": int, "original_path": str, "original_label": str},
}
_ORIGINS = {
    Reason.SECOND_PERSON: "a second person in {}",
    Reason.RECURRING_STRANGER: "a recurring stranger, found mostly in {}",
    Reason.UNLABELLED_NEW: "found among the images that have no label",
}
_CHUNK = 1 << 14  # Only this many rows exist as Python objects at any time.


def write_tables(
    folder: Path, audit: Audit, data: Dataset, prefix: str, facts: dict[str, Any], *, bom: bool = False
) -> dict[str, Any]:
    """Write the three tables, baseline.npz and audit.json, and return the content of audit.json.

    Args:
        folder: The folder to write them in.
        audit: The verdicts.
        data: The audited data set, which supplies the images' names and checksums.
        prefix: The text to put before each image's name, so that paths start from the folder that the user gave.
        facts: Further fields for audit.json, which describe the data and the model.
        bom: Whether the tables start with a byte-order mark.
    """
    tables = {
        SAMPLES: _samples(audit, data, prefix),
        IDENTITIES: _identities(audit),
        DUPLICATES: _duplicates(audit, data, prefix),
    }
    for name, lines in tables.items():
        with new_csv(folder / name, bom=bom) as file:
            file.write(",".join(COLUMNS[name]) + "\n")
            file.writelines(lines)
    write_findings(folder, audit, data)
    ties = {"fingerprint": data.fingerprint(), "baseline": FINDINGS, "samples_sha256": sha256_of(folder / SAMPLES)}
    stamp = ties | facts | audit.summary()
    write_json(folder / STAMP, {"format": AUDIT_FORMAT} | stamp)
    return stamp


def read_stamp(folder: Path) -> dict[str, Any]:
    """Return the content of the audit.json in an audit's `folder`."""
    require((folder / STAMP).is_file(), f"{folder} has no {STAMP}. Give a folder that `facenoise audit` wrote.")
    return read_json(folder / STAMP, AUDIT_FORMAT)


def _samples(audit: Audit, data: Dataset, prefix: str) -> Iterator[str]:
    reason_cells = [csv_cell(reason.text) for reason in Reason]
    class_cells = [csv_cell(name) for name in audit.classes]
    for start in range(0, len(data), _CHUNK):
        ids = np.arange(start, min(start + _CHUNK, len(data)))
        rows = zip(
            ids.tolist(),
            data.images.source_names(ids),
            audit.given[ids].tolist(),
            audit.noise_types[ids].tolist(),
            audit.nearest_other[ids].tolist(),
            *audit.probabilities[ids].T.tolist(),
            audit.own_scores[ids].tolist(),
            audit.other_scores[ids].tolist(),
            audit.reasons[ids].tolist(),
            audit.borderline[ids].tolist(),
            strict=True,
        )
        for row, about_face in zip(rows, _face_cells(audit.faces, ids), strict=True):
            i, path, label, noise_type, nearest_other, p_clean, p_closed, p_open, own, other, reason, is_unsure = row
            suggested = class_cells[nearest_other] if noise_type == CLOSED else ""
            yield (
                f"{i},{csv_cell(prefix + path)},{class_cells[label]},{NOISE_TYPES[noise_type]},{suggested},"
                f"{p_clean:.4f},{p_closed:.4f},{p_open:.4f},{own:.3f},{class_cells[nearest_other]},{other:.3f},"
                f"{reason_cells[reason]},{'yes' if is_unsure else 'no'},{about_face}\n"
            )


def _face_cells(faces: PhotoFaces | None, ids: np.ndarray) -> list[str]:
    """Return the cells from `faces` to `detector_score` for each of the images `ids`. An unknown value is empty."""
    if faces is None:
        return [",,,,"] * len(ids)
    columns = (faces.counts, faces.chosen_boxes, faces.chosen_sizes, faces.chosen_sharpness, faces.chosen_scores)
    return [
        f"{count},{' '.join(map(str, box)) if any(box) else ''},{size:.0f},{sharpness:.1f},{score:.3f}".replace(
            "nan", ""
        )
        for count, box, size, sharpness, score in zip(*(column[ids].tolist() for column in columns), strict=True)
    ]


def _identities(audit: Audit) -> Iterator[str]:
    for label, (name, counts) in enumerate(zip(audit.classes, audit.counts.tolist(), strict=True)):
        if label >= audit.listed:
            noise_rate = None
            second_person = None
            new = label - audit.listed
            note = "new identity: " + _ORIGINS[audit.origins[new]].format(audit.classes[audit.found_in[new]])
        elif audit.checked[label]:
            noise_rate = round(float(audit.noise_rate[label]), 4)
            second_person = "yes" if audit.second_person[label] else "no"
            note = None
        else:
            noise_rate = None
            second_person = None
            note = "images that have no label" if label == audit.unlabelled else Reason.TOO_FEW.text
        main_label = audit.same_as[label]
        same_as = audit.classes[main_label] if main_label >= 0 else None
        drop = "no"  # This column exists for the user to edit.
        near_miss = audit.classes[audit.near_miss[label]] if audit.near_miss[label] >= 0 else None
        similarity = None if same_as is None and near_miss is None else round(float(audit.similarity[label]), 3)
        findings = [note, similarity, near_miss, "yes" if audit.contested[label] else "no"]
        yield csv_line([name, sum(counts), *counts, noise_rate, second_person, same_as, drop, *findings])


def _duplicates(audit: Audit, data: Dataset, prefix: str) -> Iterator[str]:
    def cells(i: int) -> list[str | float]:
        return [i, prefix + data.images.source_name(i), audit.classes[audit.given[i]]]

    for copy in map(int, np.flatnonzero(audit.duplicate_of >= 0)):
        original = int(audit.duplicate_of[copy])
        yield csv_line([*cells(copy), *cells(original)])
