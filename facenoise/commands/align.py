"""`facenoise align` turns a folder of photos into a folder of aligned crops."""

from pathlib import Path

from facenoise.alignment.folder import align_folder, check_folders, write_lists
from facenoise.alignment.journal import require_own
from facenoise.alignment.locator import open_locator
from facenoise.data.formats.folders import walk_files
from facenoise.errors import require
from facenoise.files import StrPath, locked, remove_partials
from facenoise.report.contact_sheet import write_contact_sheet


def align(
    source: StrPath,
    destination: StrPath,
    *,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
    png: bool = False,
    bom: bool = False,
) -> dict[str, int]:
    """Crop the main face of every photo below `source` to 112×112. Call it again to resume, or to add new photos.

    Landmarks come from RetinaFace, whose weights are downloaded once, unless one of `weights`, `landmarks` and
    `detector` is given.

    Args:
        source: A folder of photos, in any layout. It is never changed.
        destination: A new folder, or the output of an earlier call with the same options. It receives the crops in the
            source's layout, as well as landmarks.csv, rejects.csv and contact_sheet.html.
        weights: A file of RetinaFace's weights, to use in place of the download.
        landmarks: A file of five landmarks for each photo, such as VGGFace2's, CelebA's or RFW's, to use in place of a
            detector.
        detector: The folder or name of an InsightFace pack, such as "buffalo_l", to use in place of RetinaFace.
        png: Whether to write lossless PNG crops in place of JPEG at quality 95.
        bom: Whether to start the CSV files with a byte-order mark, which Excel needs to read accented letters.

    Returns:
        The numbers of photos `aligned` and `rejected`, including the photos of earlier calls.

    Raises:
        UserError: If either folder is unsuitable, the source of landmarks cannot be used, or no photo gives a crop.
    """
    source = Path(source)
    destination = Path(destination)
    check_folders(source, destination)
    require_own(destination)
    locator = open_locator(weights, detector, landmarks)
    locator.require_match(walk_files(source), source)
    with locked(destination):
        journal = align_folder(source, destination, locator, ".png" if png else ".jpg")
        remove_partials(destination)
        counts = write_lists(journal, destination, bom=bom)
        write_contact_sheet(source, destination, journal, counts)
    require(counts["aligned"], f"No photo could be aligned. {destination / 'rejects.csv'} says why.")
    return counts
