"""Reads, detects, warps and encodes a stream of photos on every core, in order and in bounded memory."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from facenoise.alignment.detector import Detector
from facenoise.alignment.photos import read_photo
from facenoise.alignment.search import MIN_SCORE, Face, find_faces
from facenoise.alignment.warp import crop_face
from facenoise.data.images import BadImage, encode_jpeg, encode_png
from facenoise.devices import cores

# A detector's last bits depend on its batch. So batches never cross chunks, and work resumes on a chunk's edge.
CHUNK = 32
_HELD_PIXELS = 16_000_000  # By each thread, and one more photo.


@dataclass
class Photo:
    """A job for the aligner, which fills in `crop` or `problem`."""

    name: str  # How a list of rejects names it.
    source: Path | bytes
    target: str = ""  # The crop's path, or its class.
    position: int = 0  # Where its stream stands after it.
    face: Face | None = None
    crop: bytes | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Aligner:
    detector: Detector | None  # None if every photo comes with its face or its problem.
    lossless: bool = False
    min_score: float = MIN_SCORE

    def chunks(self, photos: Iterable[Photo]) -> Iterator[list[Photo]]:
        stream, threads, workers = iter(photos), torch.get_num_threads(), cores()
        pending: deque[Future[list[Photo]]] = deque()
        torch.set_num_threads(1)  # Our threads already fill the cores.
        try:
            # Pillow warns of large photos and odd metadata. We have our own limit, and a list of rejects.
            with ThreadPoolExecutor(workers) as pool, warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")
                while chunk := list(islice(stream, CHUNK)):
                    pending.append(pool.submit(self._align, chunk))
                    if len(pending) > workers + 1:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
        finally:
            torch.set_num_threads(threads)

    def _align(self, chunk: list[Photo]) -> list[Photo]:
        held: list[tuple[Photo, np.ndarray]] = []
        for photo in chunk:
            try:
                if not photo.problem:
                    held.append((photo, read_photo(photo.source)))
            except BadImage as error:
                photo.problem = str(error)
            if photo is chunk[-1] or sum(pixels.size for _, pixels in held) > 3 * _HELD_PIXELS:
                self._crop(held)
                held.clear()
        return chunk

    def _crop(self, held: list[tuple[Photo, np.ndarray]]) -> None:
        if self.detector:
            faces = find_faces(self.detector, [pixels for _, pixels in held], self.min_score)
            for (photo, _), face in zip(held, faces, strict=True):
                # Rounded as landmarks.csv will have them, so that the file gives the same crops again.
                photo.face = face and face._replace(landmarks=face.landmarks.round(2))
        for photo, pixels in held:
            try:
                if not photo.face:
                    raise BadImage("has no face that the detector could find")
                photo.crop = (encode_png if self.lossless else encode_jpeg)(crop_face(pixels, photo.face.landmarks))
            except BadImage as error:
                photo.problem = str(error)
