"""`facenoise import-vggface2` turns raw photos, in one folder for each person, into aligned RecordIO."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from facenoise.alignment.aligner import Photo
from facenoise.alignment.folder import check_folders
from facenoise.alignment.importer import import_records
from facenoise.alignment.locator import listed_names, open_locator
from facenoise.data.formats.folders import subfolders, unwrap, walk_files
from facenoise.data.formats.text import printable
from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.progress import track


def import_vggface2(
    source: StrPath,
    destination: StrPath,
    *,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
) -> dict[str, int]:
    """Align raw photos, in one folder for each person, straight into RecordIO. Call it again to resume.

    Landmarks come from RetinaFace, whose weights are downloaded once, unless one of `weights`, `landmarks` and
    `detector` is given.

    Args:
        source: VGGFace2's train folder, or any folder with one folder for each person.
        destination: A new folder, which appears when the import is complete. Its rejects.csv lists each file that
            gave no crop.
        weights: A file of RetinaFace's weights, to use in place of the download.
        landmarks: A file such as VGGFace2's loose_landmark_train.csv, to use in place of a detector.
        detector: The folder or name of an InsightFace pack, such as "buffalo_l", to use in place of RetinaFace.

    Returns:
        The numbers of `images`, `classes` and `rejected` files.

    Raises:
        UserError: If either folder is unsuitable, the source of landmarks cannot be used, or no photo gives a crop.
    """
    check_folders(Path(source), Path(destination))
    root = _folder_of_people(Path(source))
    locator = open_locator(weights, detector, landmarks)
    locator.require_match(walk_files(root), root)
    digest, total = _digest_and_count(root)

    def photos_after(position: int) -> Iterator[Photo]:
        remaining = islice(walk_files(root), position, None)
        for done, name in enumerate(track(remaining, total - position, "Importing"), position + 1):
            person, slash, _ = name.partition("/")
            photo = Photo(name, root / name, target=printable(person), position=done)
            photo = locator.look_up(photo, *listed_names(name))
            if not slash:
                photo.problem = "is in no person's folder"
            yield photo

    return import_records(photos_after, locator, {"source": digest}, Path(destination))


def _folder_of_people(source: Path) -> Path:
    root = unwrap(source)
    names = {folder.name for folder in subfolders(root)}
    require(names, f"{root} has no folders. Give VGGFace2's train folder, with one folder for each person.")
    require(not {"train", "test"} <= names, f"{root} holds both of VGGFace2's splits. Give {root / 'train'}.")
    return root


def _digest_and_count(root: Path) -> tuple[str, int]:
    """Return a digest of the names of the files below `root`, and the number of files."""
    digest = hashlib.sha256()
    count = 0
    for name in walk_files(root):
        digest.update(ascii(name).encode())
        count += 1
    return digest.hexdigest(), count
