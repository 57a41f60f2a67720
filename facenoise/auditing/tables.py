"""Writes an audit's CSV files, and the stamp and the baseline that tie them to their data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.findings import BASELINE, write_baseline
from facenoise.auditing.reasons import Reason
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_cell, csv_line, new_csv
from facenoise.data.noise_types import CLOSED, NOISE_TYPES
from facenoise.files import sha256_of, write_json

STAMP = "audit.json"
AUDIT_FORMAT = 2  # Format 1 has no new identities.
SAMPLES = "samples.csv"
IDENTITIES = "identities.csv"
DUPLICATES = "duplicates.csv"
_CHUNK = 1 << 14  # Rows that are turned into Python objects at once.


def write_tables(
    folder: Path, audit: Audit, data: Dataset, prefix: str, facts: dict[str, Any], *, bom: bool = False
) -> dict[str, Any]:
    """Write samples.csv, identities.csv, duplicates.csv, baseline.npz and audit.json. Returns what the last holds.

    Args:
        folder: Where they go.
        audit: The verdicts.
        data: The audited data set, for its images' names and checksums.
        prefix: Goes before each image's name. It leads from the path that the user gave to where the names start.
        facts: On the data and the model, for audit.json.
        bom: As for `new_csv`.
    """
    tables = {
        SAMPLES: _samples(audit, data, prefix),
        IDENTITIES: _identities(audit),
        DUPLICATES: _duplicates(audit, data, prefix),
    }
    for name, lines in tables.items():
        with new_csv(folder / name, bom=bom) as file:
            file.writelines(lines)
    write_baseline(folder / BASELINE, audit, data)
    ties = {"fingerprint": data.fingerprint(), "baseline": BASELINE, "samples_sha256": sha256_of(folder / SAMPLES)}
    stamp = ties | facts | audit.summary()
    write_json(folder / STAMP, {"format": AUDIT_FORMAT} | stamp)
    return stamp


def _samples(audit: Audit, data: Dataset, prefix: str) -> Iterator[str]:
    yield "id,path,label,verdict,suggested_label,p_clean,p_closed,p_open,"
    yield "own_cosine,nearest_other,nearest_cosine,reason,borderline\n"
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
        for i, path, label, noise_type, nearest_other, p_clean, p_closed, p_open, own, other, reason, is_unsure in rows:
            suggested = class_cells[nearest_other] if noise_type == CLOSED else ""
            yield (
                f"{i},{csv_cell(prefix + path)},{class_cells[label]},{NOISE_TYPES[noise_type]},{suggested},"
                f"{p_clean:.4f},{p_closed:.4f},{p_open:.4f},{own:.3f},{class_cells[nearest_other]},{other:.3f},"
                f"{reason_cells[reason]},{'yes' if is_unsure else 'no'}\n"
            )


def _identities(audit: Audit) -> Iterator[str]:
    yield "label,images,clean,closed,open,noise_rate,second_person,same_as,drop,note,similarity,near_miss,contested\n"
    for label, (name, counts) in enumerate(zip(audit.classes, audit.counts.tolist(), strict=True)):
        if label >= audit.listed:
            noise_rate = None
            second_person = None
            note = f"new identity: a second person in {audit.classes[audit.found_in[label - audit.listed]]}"
        elif audit.checked[label]:
            noise_rate = round(float(audit.noise_rate[label]), 4)
            second_person = "yes" if audit.second_person[label] else "no"
            note = None
        else:
            noise_rate = None
            second_person = None
            note = Reason.TOO_FEW.text
        main_label = audit.same_as[label]
        same_as = audit.classes[main_label] if main_label >= 0 else None
        drop = "no"  # For the user to change.
        near_miss = audit.classes[audit.near_miss[label]] if audit.near_miss[label] >= 0 else None
        similarity = None if same_as is None and near_miss is None else round(float(audit.similarity[label]), 3)
        findings = [note, similarity, near_miss, "yes" if audit.contested[label] else "no"]
        yield csv_line([name, sum(counts), *counts, noise_rate, second_person, same_as, drop, *findings])


def _duplicates(audit: Audit, data: Dataset, prefix: str) -> Iterator[str]:
    def cells(i: int) -> list[str | float]:
        return [i, prefix + data.images.source_name(i), audit.classes[audit.given[i]]]

    yield "id,path,label,original_id,original_path,original_label\n"
    for copy in map(int, np.flatnonzero(audit.duplicate_of >= 0)):
        original = int(audit.duplicate_of[copy])
        yield csv_line([*cells(copy), *cells(original)])
