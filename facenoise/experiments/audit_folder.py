"""Writes an audit's folder, for `audit` and at the end of a run."""

from pathlib import Path

from facenoise.auditing.tables import write_tables
from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset
from facenoise.data.images import FileImages
from facenoise.progress import log
from facenoise.report.audit_report import write_audit_report


def write_audit(folder: Path, result: Audit, data: Dataset, source: Path) -> None:
    """Fills `folder` with the tables and the report. The tables' paths start from `source`, which the user gave."""
    log.info("Writing the tables and the report.")
    base = source if source.is_dir() else source.parent
    prefix = ""
    if isinstance(data.images, FileImages) and base in data.images.root.parents:
        prefix = f"{data.images.root.relative_to(base).as_posix()}/"
    write_tables(folder, result, data, prefix)
    write_audit_report(folder, source.resolve().name, result, data)
