"""Writes an audit's folder, for `audit` and at the end of a run."""

from dataclasses import replace
from pathlib import Path

from facenoise.alignment.on_demand import AlignedPhotos, AlignOptions
from facenoise.auditing.tables import write_tables
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.images import FileImages
from facenoise.files import staged
from facenoise.progress import log
from facenoise.report.audit_report import write_audit_report


def write_audit(
    folder: Path, result: Audit, crops: Dataset, source: Path, align_options: AlignOptions | None = None
) -> None:
    """Writes the tables and the report in the new `folder`, which appears when all are whole.

    Args:
        folder: The audit's.
        result: The verdicts.
        crops: The audited data set.
        source: Where the user has it. The tables' paths start from there.
        align_options: Those that made the crops, if the user's images are raw photos.
    """
    data = crops
    aligned_with = None
    if isinstance(crops.images, AlignedPhotos):  # The tables are about the user's own photos.
        data = replace(crops, images=crops.images.photos)
        aligned_with = (align_options or AlignOptions()).given()
    base = source if source.is_dir() else source.parent
    prefix = ""
    if isinstance(data.images, FileImages) and base in data.images.root.parents:
        prefix = f"{data.images.root.relative_to(base).as_posix()}/"

    log.info("Writing the tables and the report.")
    with staged(folder) as scratch:
        scratch.mkdir()
        write_tables(scratch, result, data, prefix, aligned_with)
        write_audit_report(scratch, source.resolve().name, result, crops)
