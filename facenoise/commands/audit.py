from pathlib import Path
from typing import Any

from facenoise.auditing.tables import write_tables
from facenoise.auditing.verdicts import Audit, judge_labels
from facenoise.data.dataset import Dataset
from facenoise.data.formats.sources import open_crops
from facenoise.data.images import FileImages
from facenoise.data.loading.loader import explain_dead_workers
from facenoise.devices import pick_device
from facenoise.files import StrPath, require_new, staged
from facenoise.models.embedding import embed_set, open_embedder
from facenoise.progress import log
from facenoise.report.audit_report import write_audit_report


def audit(data: StrPath, *, model: StrPath, out: StrPath) -> dict[str, Any]:
    """Judge every label of a data set with `model`, and write the new folder `out`. Returns the summary."""
    source, device = Path(data), pick_device()
    require_new(Path(out))
    dataset, embedder = open_crops(source), open_embedder(Path(model), device)
    with staged(Path(out)) as scratch, explain_dead_workers():
        scratch.mkdir()
        result = judge_labels(embed_set(embedder, dataset.images, device, scratch), dataset.labels, dataset.classes)
        write_audit(scratch, result, dataset, source)
    return result.summary()


def write_audit(folder: Path, result: Audit, data: Dataset, source: Path) -> None:
    log.info("Writing the tables and the report.")
    base, prefix = source if source.is_dir() else source.parent, ""
    if isinstance(data.images, FileImages) and base in data.images.root.parents:
        prefix = f"{data.images.root.relative_to(base).as_posix()}/"
    write_tables(folder, result, data, prefix)
    write_audit_report(folder, source.resolve().name, result, data)
