"""Aligns a stream of photos on all cores. The photos keep their order, and memory use is bounded."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from facenoise.alignment.detector import Detector
from facenoise.alignment.photos import read_photo
from facenoise.alignment.search import MIN_SCORE, Face, find_faces
from facenoise.alignment.warp import crop_face
from facenoise.data.images import CANNOT_OPEN, BadImage, encode_jpeg, encode_png
from facenoise.devices import cores, tensor_float_32

# The number of photos that one thread aligns at a time. A detector's rounding errors depend on its batch. To keep
# results reproducible, a batch never spans two chunks, and stopped work resumes at the start of a chunk.
CHUNK = 32
NO_FACE = "has no face that the detector could find"
_HELD_BYTES = 3 * 16_000_000  # A thread detects and crops as soon as it holds more than 16 million decoded RGB pixels.


@dataclass
class Photo:
    """One job for the aligner, which fills in either `crops` or `problem`.

    Attributes:
        name: The photo's name in the list of rejects.
        source: The photo's file, or its bytes.
        target: The crop's path in the output folder, or its class name in records.
        position: The position at which the stream of photos resumes once this photo is stored.
        faces: The photo's faces, from a landmark file or from the detector. The main face is the first.
        crops: The encoded 112×112 crop of the main face, or of each face.
        problem: The reason why there is no crop, worded to follow `name`, as in "is not an image".
    """

    name: str
    source: Path | bytes
    target: str = ""
    position: int = 0
    faces: list[Face] = field(default_factory=list)
    crops: list[bytes] = field(default_factory=list)
    problem: str | None = None

    @property
    def crop(self) -> bytes | None:
        """The crop of the main face."""
        return self.crops[0] if self.crops else None


def is_temporary(problem: str | None) -> bool:
    """Return whether the system and not the photo caused a `Photo.problem`, so that a later try may succeed."""
    return bool(problem and problem.startswith(CANNOT_OPEN))


@dataclass(frozen=True)
class Aligner:
    """A pipeline that turns photos into aligned crops.

    Attributes:
        detector: The face detector, or None if every photo already has its `faces` or its `problem`.
        lossless: Whether to encode crops as PNG in place of JPEG.
        min_score: The detector's score that a face must exceed.
        every_face: Whether to crop every usable face, and not only the main face.
    """

    detector: Detector | None
    lossless: bool = False
    min_score: float = MIN_SCORE
    every_face: bool = False

    def each(self, photos: Iterable[Photo]) -> Iterator[Photo]:
        """Yield `photos` in their order, each with its crop or its problem filled in."""
        yield from chain.from_iterable(self.chunks(photos))

    def chunks(self, photos: Iterable[Photo]) -> Iterator[list[Photo]]:
        """Yield the photos of `each` in lists of up to `CHUNK`."""
        stream = iter(photos)
        workers = cores()
        pending: deque[Future[list[Photo]]] = deque()
        with (
            _one_torch_thread(),
            tensor_float_32(False),  # TF32 would make a GPU's landmarks differ from a CPU's.
            ThreadPoolExecutor(workers) as pool,
            warnings.catch_warnings(),
        ):
            # Pillow warns of large photos and unusual metadata. `read_photo` has its own limits, and reports rejects.
            warnings.filterwarnings("ignore", module="PIL")
            while chunk := list(islice(stream, CHUNK)):
                pending.append(pool.submit(self._align, chunk))
                if len(pending) > workers + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _align(self, chunk: list[Photo]) -> list[Photo]:
        held: list[tuple[Photo, np.ndarray]] = []
        for photo in chunk:
            if not photo.problem:
                try:
                    held.append((photo, read_photo(photo.source)))
                except BadImage as error:
                    photo.problem = str(error)
            held_bytes = sum(pixels.nbytes for _, pixels in held)
            if held_bytes > _HELD_BYTES or photo is chunk[-1]:
                self._detect(held)
                self._crop(held)
                held.clear()
        return chunk

    def _detect(self, held: list[tuple[Photo, np.ndarray]]) -> None:
        if not self.detector:
            return
        found = find_faces(self.detector, [pixels for _, pixels in held], self.min_score, every_face=self.every_face)
        for (photo, _), faces in zip(held, found, strict=True):
            # landmarks.csv stores two decimals. Rounding here lets that file reproduce the same crops.
            photo.faces = [face._replace(landmarks=face.landmarks.round(2)) for face in faces]

    def _crop(self, held: list[tuple[Photo, np.ndarray]]) -> None:
        encode = encode_png if self.lossless else encode_jpeg
        for photo, pixels in held:
            problem = NO_FACE
            cropped = []
            for face in photo.faces if self.every_face else photo.faces[:1]:
                try:
                    photo.crops.append(encode(crop_face(pixels, face.landmarks)))
                    cropped.append(face)
                except BadImage as error:
                    problem = str(error)
            if self.every_face:
                photo.faces = cropped
            if not cropped:
                photo.problem = problem


def committing(chunks: Iterable[list[Photo]], commit: Callable[[], None], seconds: float) -> Iterator[list[Photo]]:
    """Yield `chunks` to be stored. Call `commit`, which waits for the disk, every `seconds` and at the end."""
    last_commit = time.monotonic()
    for chunk in chunks:
        yield chunk
        if time.monotonic() - last_commit >= seconds:
            commit()
            last_commit = time.monotonic()
    commit()


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Limit PyTorch to one thread during the block, because the aligner's threads already use every core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
