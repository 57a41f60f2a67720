"""Chooses the source of landmarks: the built-in RetinaFace, an InsightFace pack, or a landmark file."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from facenoise.alignment.aligner import Photo
from facenoise.alignment.detector import Detector
from facenoise.alignment.insightface_pack import InsightFacePack
from facenoise.alignment.landmarks import LandmarkTable
from facenoise.alignment.retinaface import RetinaFace
from facenoise.alignment.search import Face
from facenoise.alignment.warp import box_around
from facenoise.alignment.weights import load_weights
from facenoise.data.formats.text import printable
from facenoise.devices import pick_device
from facenoise.errors import UserError, require
from facenoise.files import StrPath
from facenoise.progress import log

NOT_LISTED = "is not in the landmark file"


@dataclass(frozen=True)
class Locator:
    """A source of landmarks, which has either a `detector` or a `table`.

    Attributes:
        identity: Text that changes whenever the detector or the table changes. It is the key of the crop cache, and is
            stored with audits and unfinished work.
        former_identity: The identity that earlier versions stored for this source, if it was different.
    """

    identity: str
    detector: Detector | None = None
    table: LandmarkTable | None = None
    former_identity: str | None = None

    def upgrade(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the `stored` options of a journal or an import, with a former identity replaced by the current."""
        return stored | {"faces": self.identity} if stored.get("faces") == self.former_identity else stored

    def look_up(self, photo: Photo, *names: str) -> Photo:
        """Return `photo`. With a landmark file, fill in the face of the first listed of `names`, or a problem."""
        if self.table:
            points = self.table.find(*names)
            if points is None:
                photo.problem = NOT_LISTED
            else:
                photo.faces = [Face(points, box_around(points), score=math.nan)]
        return photo

    def require_match(self, names: Iterable[str], place: Path | str) -> None:
        """Raise `UserError` if the landmark file lists none of `names`, which are the photos in `place`."""
        if self.table and all(self.table.find(*listed_names(name)) is None for name in names):
            raise UserError(
                f"No photo in {place} is in {self.table.path}, which has names such as {self.table.example()}. "
                "Give the folder that those names start from."
            )


def listed_names(path: str) -> tuple[str, str]:
    """Return the two names that a landmark file may use for a photo: its path without and with the suffix."""
    name = printable(path)
    return str(PurePosixPath(name).with_suffix("")), name


def open_locator(weights: StrPath | None, detector: StrPath | None, landmarks: StrPath | None = None) -> Locator:
    """Open the source of landmarks that a command's options select. The default is RetinaFace, downloaded once.

    Args:
        weights: A file of RetinaFace's weights.
        detector: An InsightFace pack's name or folder.
        landmarks: A landmark file.

    Raises:
        UserError: If more than one source is given, or the source cannot be loaded.
    """
    given = [option for option in (weights, detector, landmarks) if option]
    require(len(given) <= 1, "Give only one of --weights, --detector and --landmarks.")
    if landmarks:
        table = LandmarkTable(Path(landmarks))
        return Locator(f"landmarks {table.sha256[:12]}", table=table)
    device = pick_device()
    if device.type == "cuda":
        # A bare "cuda" would mean GPU 0 in the aligner's threads, whichever GPU this rank has claimed.
        device = torch.device("cuda", torch.cuda.current_device())
    if detector:
        pack = InsightFacePack(str(detector), device)
        return Locator(f"insightface {pack.sha256[:12]}", pack, former_identity=f"insightface {Path(detector).name}")
    model = RetinaFace(load_weights(Path(weights) if weights else None), device)
    log.info("Detecting with RetinaFace on %s.", device)
    return Locator("retinaface", model)  # `load_weights` accepts only one SHA-256, so the name fixes the content.
