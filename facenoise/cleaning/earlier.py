"""Opens an earlier audit without its images, which may have changed or gone."""

import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from facenoise.auditing.findings import FINDINGS, StoredAudit, name_checksums, read_findings
from facenoise.auditing.tables import IDENTITIES, SAMPLES, read_stamp
from facenoise.cleaning.opening import rebuild_findings
from facenoise.cleaning.reading import read_table
from facenoise.data.dataset import Dataset, positions_in, remap
from facenoise.data.formats.text import whole_number
from facenoise.data.images import TEXT, Contents, FileImages
from facenoise.errors import UserError, require
from facenoise.progress import log

_LONGEST_NUMBER = 20  # A spreadsheet strips leading zeros, which are restored up to this length.


def open_earlier(folder: Path, photos: Dataset) -> tuple[StoredAudit, Dataset]:
    """Return the audit in `folder`, and a stand-in for its data that has the paths and labels but no readable image.

    Args:
        folder: The earlier audit's folder.
        photos: The data as it is now.

    Raises:
        UserError: If one of the audit's files is missing or damaged.
    """
    stamp = read_stamp(folder)
    samples = read_table(folder / SAMPLES, "path", "label")
    by_id = np.argsort(samples["id"], kind="stable")
    images = FileImages(folder, np.strings.replace(samples["path"][by_id], "\\", "/"))
    if "baseline" in stamp:
        labels, classes = _labels_of(folder)
        require(len(labels) == len(images), f"{folder / SAMPLES} must have one row for each of {len(labels):,} images.")
        data = Dataset(images, labels, classes)
        return read_findings(folder, stamp, data), data

    log.warning("%s has no %s, so edits of its %s cannot be told from its verdicts.", folder, FINDINGS, SAMPLES)
    # This audit has no checksums either, so an image that still has its path is taken to be unchanged.
    ids = positions_in(np.array(photos.images.source_names(np.arange(len(photos))), TEXT), images.paths)
    images.contents = Contents(*(values[ids] * (ids >= 0) for values in photos.images.contents))
    data = Dataset(images, *remap(samples["label"][by_id]))
    return rebuild_findings(folder, stamp, data), data


def _labels_of(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the audited set's (N,) labels and (c,) names. The findings have only the names' checksums."""
    try:
        with (folder / FINDINGS).open("rb") as file, np.load(file) as findings:
            labels, checksums = findings["given"], findings["name_checksums"]
    except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{folder / FINDINGS} is missing or damaged. Restore it.") from None

    cells = sorted(read_table(folder / IDENTITIES, "label")["label"].tolist())
    is_intact = np.isin(name_checksums(np.array(cells, TEXT)), checksums)
    numbers = {whole_number(cell.strip()) for cell, intact in zip(cells, is_intact, strict=True) if not intact} - {None}
    candidates = cells + [f"{number:0{width}}" for number in numbers for width in range(1, _LONGEST_NUMBER + 1)]
    # Names that have the same checksum are given out in sorted order, which is the order of the labels.
    names_with = defaultdict(list)
    for name, checksum in zip(candidates, name_checksums(np.array(candidates, TEXT)).tolist(), strict=True):
        names_with[checksum].append(name)
    try:
        return labels, np.array([names_with[checksum].pop(0) for checksum in checksums.tolist()], TEXT)
    except IndexError:
        cure = "Restore it. If a spreadsheet changed the name, import the column as text."
        raise UserError(f"{folder / IDENTITIES} has lost the row or the name of an identity. {cure}") from None
