"""Writes an audit's CSV files, and the stamp that ties them to their data."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_cell, csv_line
from facenoise.data.noise_types import CLOSED, NOISE_TYPES
from facenoise.files import write_json

STAMP, SAMPLES, IDENTITIES, DUPLICATES = "audit.json", "samples.csv", "identities.csv", "duplicates.csv"
TOO_FEW = "too few images to judge"
_CHUNK = 1 << 14


def write_tables(folder: Path, audit: Audit, data: Dataset, prefix: str = "") -> None:
    """`prefix` leads from the path that the user gave to where the images' names start."""
    for name, lines in (
        (SAMPLES, _samples(audit, data, prefix)),
        (IDENTITIES, _identities(audit)),
        (DUPLICATES, _duplicates(audit, data, prefix)),
    ):
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
    write_json(folder / STAMP, {"fingerprint": data.fingerprint(), **audit.summary()})


def _samples(audit: Audit, data: Dataset, prefix: str) -> Iterator[str]:
    yield "id,path,label,verdict,suggested_label,p_clean,p_closed,p_open\n"
    names = [csv_cell(name) for name in audit.classes]
    for ids in np.split(np.arange(len(data)), range(_CHUNK, len(data), _CHUNK)):
        columns = (ids, data.images.names(ids), audit.given[ids], audit.kinds[ids], audit.rival[ids])
        for (i, path, label, kind, rival), (clean, closed, outside) in zip(
            zip(*(column.tolist() for column in columns), strict=True), audit.probabilities[ids].tolist(), strict=True
        ):
            verdict = f"{NOISE_TYPES[kind]},{names[rival] if kind == CLOSED else ''}"
            yield f"{i},{csv_cell(prefix + path)},{names[label]},{verdict},{clean:.4f},{closed:.4f},{outside:.4f}\n"


def _identities(audit: Audit) -> Iterator[str]:
    yield "label,images,clean,closed,open,noise_rate,second_person,same_as,drop,note\n"
    for label, (name, counts) in enumerate(zip(audit.classes, audit.counts.tolist(), strict=True)):
        judged, twin = audit.judged[label], audit.same_as[label]
        yield csv_line([
            name,
            sum(counts),
            *counts,
            round(float(audit.noise_rate[label]), 4) if judged else None,
            ("yes" if audit.second_person[label] else "no") if judged else None,
            audit.classes[twin] if twin >= 0 else None,
            "no",
            None if judged else TOO_FEW,
        ])  # fmt: skip


def _duplicates(audit: Audit, data: Dataset, prefix: str) -> Iterator[str]:
    yield "id,path,label,original_id,original_path,original_label\n"
    for copy in np.flatnonzero(audit.duplicate_of >= 0):
        pair = (int(copy), int(audit.duplicate_of[copy]))
        yield csv_line(c for i in pair for c in (i, prefix + data.images.name(i), audit.classes[audit.given[i]]))
