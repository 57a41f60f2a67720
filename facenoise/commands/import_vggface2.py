import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from facenoise.alignment.aligner import Aligner, Photo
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
    """Align raw photos, in one folder for each person, straight into RecordIO. Run it again to resume."""
    check_folders(Path(source), Path(destination))
    root = unwrap(Path(source))
    require(subfolders(root), f"{root} has no folders. Give VGGFace2's train folder, with one folder for each person.")
    require(
        not {"train", "test"} <= {folder.name for folder in subfolders(root)},
        f"{root} holds both of VGGFace2's splits. Give {root / 'train'}.",
    )
    locator = open_locator(weights, detector, landmarks)
    locator.require_match(root)
    listing, total = hashlib.sha256(), 0
    for name in walk_files(root):
        listing.update(ascii(name).encode())
        total += 1

    def stream(position: int) -> Iterator[Photo]:
        names = track(islice(walk_files(root), position, None), total - position, "Importing")
        for done, name in enumerate(names, position + 1):
            person, slash, _ = name.partition("/")
            photo = locator.look_up(Photo(name, root / name, printable(person), position=done), *listed_names(name))
            if not slash:
                photo.problem = "is in no person's folder"
            yield photo

    job = {"source": listing.hexdigest(), "faces": locator.name}
    return import_records(stream, Aligner(locator.detector), job, Path(destination))
