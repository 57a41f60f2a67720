"""Writes an audit's folder with its tables and its report, for `audit` and at the end of a run."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from facenoise.alignment.aligned_photos import AlignedPhotos
from facenoise.alignment.on_demand import AlignOptions
from facenoise.auditing.tables import write_tables
from facenoise.auditing.verdicts import Audit
from facenoise.auditing.whole_set import with_chosen_faces
from facenoise.cleaning.carrying import EarlierReview
from facenoise.cleaning.opening import open_audit
from facenoise.cleaning.record import Record
from facenoise.data.dataset import Dataset
from facenoise.data.images import FileImages
from facenoise.files import staged
from facenoise.progress import log
from facenoise.report.audit_report import write_audit_report


@dataclass(frozen=True)
class Origin:
    """What an audit was made from.

    Attributes:
        source: The path of the user's data. The paths in the tables start from there.
        model: The name of the model, as the pages show it.
        is_own_model: Whether the model was trained on this data.
        align_options: The options that made the crops, if the user's images are raw photos.
        decisions: The decisions on an earlier audit, which are to be carried over.
        is_applicable: Whether `source` has the audited labels. It does not if a run drew its faces or injected noise.
    """

    source: Path
    model: str
    is_own_model: bool
    align_options: AlignOptions = field(default_factory=AlignOptions)
    decisions: EarlierReview | None = None
    is_applicable: bool = True


def write_audit(folder: Path, result: Audit, crops: Dataset, origin: Origin, *, bom: bool = False) -> None:
    """Write the tables and the report in the new `folder`, which appears only when all its files are complete."""
    data = crops
    source = origin.source
    facts = {"source": str(source.resolve()), "model": origin.model, "own_model": origin.is_own_model}
    if isinstance(crops.images, AlignedPhotos):  # The tables name the user's own photos.
        data = replace(crops, images=crops.images.photos)
        facts["aligned_with"] = origin.align_options.given()
    base = source if source.is_dir() else source.parent
    prefix = ""
    if isinstance(data.images, FileImages) and base in data.images.root.parents:
        prefix = f"{data.images.root.relative_to(base).as_posix()}/"

    log.info("Writing the tables and the report.")
    with staged(folder) as scratch:
        scratch.mkdir()
        stamp = write_tables(scratch, result, data, prefix, facts, bom=bom)
        write_audit_report(
            scratch,
            folder,
            result,
            with_chosen_faces(crops, result.faces),
            stamp | {"is_applicable": origin.is_applicable},
        )
        if origin.decisions:
            origin.decisions.write(scratch, result)
    if origin.decisions:
        carried = Record(open_audit(folder, data), data, edits=[])
        carried.warn_of_lost()
        log.info("Decisions carried over from %s: %s.", origin.decisions.folder, f"{len(carried.decisions):,}")
