from pathlib import Path

from facenoise.alignment.folder import align_folder, check_folders, write_lists
from facenoise.alignment.locator import open_locator
from facenoise.errors import require
from facenoise.files import StrPath, remove_partials
from facenoise.report.contact_sheet import write_contact_sheet


def align(
    source: StrPath,
    destination: StrPath,
    *,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
    png: bool = False,
) -> dict[str, int]:
    """Crop the face of every photo below `source` into `destination`, or carry on doing so.

    Returns the numbers `aligned` and `rejected`.
    """
    source, destination = Path(source), Path(destination)
    check_folders(source, destination)
    locator = open_locator(weights, detector, landmarks)
    locator.require_match(source)
    journal = align_folder(source, destination, locator, ".png" if png else ".jpg")
    remove_partials(destination)
    counts = write_lists(journal, destination)
    write_contact_sheet(destination, journal, counts)
    require(counts["aligned"], f"No photo could be aligned. {destination / 'rejects.csv'} says why.")
    return counts
