"""Loads a model for use from Python, and embeds single images with it."""

import io
from collections.abc import Iterable
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from facenoise.alignment.aligned_photos import align_images, result_of
from facenoise.alignment.crop_cache import Result
from facenoise.alignment.locator import listed_names
from facenoise.alignment.on_demand import AlignOptions, as_crops, has_misplaced_faces
from facenoise.caching import cache_job
from facenoise.data.dataset import Dataset
from facenoise.data.formats.opening import open_photos
from facenoise.data.images import CROP, Images, MemoryImages, decoding_error, read_file
from facenoise.data.placement import is_assumed_aligned, sample_placement
from facenoise.devices import pick_device
from facenoise.distributed import alone
from facenoise.embedding.conventions import SCALINGS, ModelOptions
from facenoise.embedding.embedded_set import NOT_FINITE, embed_batches
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.precomputed import is_precomputed
from facenoise.errors import UserError, require
from facenoise.files import StrPath
from facenoise.progress import log, track
from facenoise.weights.pretrained import DEFAULT_PACK

AnyImage = StrPath | Image.Image | np.ndarray
_CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.
# Fewer images than this say little about how a set was aligned, so a detector that the user gave checks each of them.
_MIN_SAMPLE = 16


def load_model(
    model: StrPath = DEFAULT_PACK,
    *,
    channels: str | None = None,
    scaling: str | None = None,
    embedding: str | None = None,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
    data: StrPath | None = None,
) -> "FaceModel":
    """Load a model, whose `embed` method turns images into unit vectors.

    Another trainer's model rarely states its pixel format, and a wrong format gives poor vectors with no error. Such a
    model therefore needs either `channels` and `scaling`, or `data`.

    Args:
        model: A run folder, a checkpoint, arcface_torch's weights, an ONNX embedder, or the name of an InsightFace
            pack. A pack is downloaded once, and is for non-commercial research.
        channels: The channel order that another trainer's model takes: "rgb" or "bgr".
        scaling: The model's pixel scaling: "-1..1", "0..1", "0..255" or "imagenet".
        embedding: The name of the model's output, if several outputs could be the embedding.
        weights: A copy of RetinaFace's weights, for aligning photos. By default they are downloaded when first needed.
        landmarks: A landmark file to use instead of a detector.
        detector: The name or folder of an InsightFace pack, whose detector is used instead of RetinaFace.
        data: A labelled data set on which to try each pixel format, as the commands do.

    Raises:
        UserError: If the model cannot be loaded, is an .npz, or has an unknown pixel format.
    """
    require(
        not is_precomputed(Path(model)),
        f"{model} holds the embeddings of one data set, and cannot embed other images. Read it with numpy.load, or "
        "give the model that made it.",
    )
    align_options = AlignOptions(weights, landmarks, detector)

    def labelled_crops() -> Dataset:
        if data is None:
            raise UserError(
                f"{model} does not state its pixel format. Give both channels= (rgb or bgr) and scaling= "
                f"({', '.join(SCALINGS)}), or give data=, a labelled data set on which to find the format."
            )
        return as_crops(open_photos(Path(data)), align_options)

    device = pick_device()
    with alone(), cache_job():
        options = ModelOptions(channels, scaling, embedding)
        embedder = open_embedder(model, device, labelled_crops, options, may_guess=False)
        assert isinstance(embedder, ImageEmbedder)
        if align_options.chosen():
            _ = align_options.locator  # Opening it now reports a wrong path at once.
    return FaceModel(embedder, align_options, device)


class FaceModel:
    """A face embedder together with its aligner. `load_model` makes one.

    Attributes:
        dimensions: d, the size of an embedding.
    """

    def __init__(self, embedder: ImageEmbedder, align_options: AlignOptions, device: torch.device) -> None:
        self._embedder = embedder
        self._align_options = align_options
        self._device = device
        self.dimensions = embedder.width()

    def __repr__(self) -> str:
        return f"<FaceModel with {self.dimensions} dimensions. {self._embedder.describe()}.>"

    def embed(
        self, images: AnyImage | Iterable[AnyImage], *, aligned: bool | None = None, strict: bool = True
    ) -> np.ndarray:
        """Return the (N, d) float32 unit embeddings of N images, as `facenoise embed` computes them.

        Args:
            images: One image or several. Each is a path, a PIL image, or a uint8 array: (H, W, 3) RGB, (H, W, 4) RGBA
                or (H, W) grey. An (N, H, W, C) array is N images. A single image gives (1, d).
            aligned: Whether the images are aligned 112×112 crops already. By default, an image of another size is
                aligned, and 112×112 images are aligned only if their faces are out of place.
            strict: Whether an image that is unreadable or has no face is an error. Otherwise its row is zero.

        Raises:
            UserError: If a file does not exist or an item is not an image; with `strict`, also for a bad image.
        """
        given = _GivenImages(images)
        crops: dict[int, bytes] = {}
        problems: dict[int, str] = {}
        with alone():
            for position, result in self._results(given, aligned):
                crop = given.read(np.array([position]))[0] if result == Result() else result.crop
                if problem := result.problem or decoding_error(crop):
                    problems[position] = f"{given.name(position)} {problem}"
                    require(not strict, f"{problems[position]}. With strict=False, such an image gets a row of zeros.")
                else:
                    crops[position] = crop
            batches = embed_batches(self._embedder, MemoryImages(list(crops.values())), self._device)
            rows = np.concatenate([np.empty((0, self.dimensions)), *(batch.cpu().numpy() for batch in batches)])
        require(np.isfinite(rows).all(), NOT_FINITE)
        if problems:
            example = problems[min(problems)]
            log.warning("%d of %d images get rows of zeros. For example, %s.", len(problems), len(given), example)
        embeddings = np.zeros((len(given), self.dimensions), np.float32)
        embeddings[list(crops)] = rows
        return embeddings

    def _results(self, images: Images, aligned: bool | None) -> Iterable[tuple[int, Result]]:
        """Yield each image's position and the result of aligning it. An empty result leaves the image unchanged."""
        is_crop = np.full(len(images), bool(aligned))
        needs_aligner = ~is_crop
        if aligned is None:
            is_crop = images.find_crops() | is_assumed_aligned()
            needs_aligner = ~is_crop | self._may_be_unaligned(images, np.flatnonzero(is_crop))
        yield from ((position, Result()) for position in np.flatnonzero(~needs_aligner).tolist())
        if needs_aligner.any():
            positions = track(np.flatnonzero(needs_aligner).tolist(), int(needs_aligner.sum()), "Aligning")
            for photo in align_images(images, positions, self._align_options.locator, _endings):
                yield photo.position, result_of(photo, is_crop=is_crop[photo.position])

    def _may_be_unaligned(self, images: Images, positions: np.ndarray) -> bool:
        """Return whether the detector should check each of the 112×112 images at `positions`."""
        if is_assumed_aligned():
            return False
        options = self._align_options
        if len(positions) < _MIN_SAMPLE and (options.weights or options.detector):
            return True
        placement = sample_placement(images, positions)
        # A few images are never significant evidence, so the detector is also asked if most of them score low.
        is_doubtful = placement.is_doubtful or len(placement.suspects) > len(placement.scores) / 2
        if not (is_doubtful or options.chosen()):
            return False
        try:
            return has_misplaced_faces(images, placement, options)
        except UserError as error:
            raise UserError(
                f"These {CROP}×{CROP} images may not be aligned, and checking them needs a detector. {error} "
                "If you know that they are aligned, give aligned=True."
            ) from None


class _GivenImages(Images):
    """The images that a user passed to `FaceModel.embed`. A file is read when needed, and other images are encoded."""

    def __init__(self, images: Any) -> None:
        is_one_array = isinstance(images, np.ndarray) and images.dtype.kind not in "OUT" and images.ndim in (2, 3)
        is_one = is_one_array or isinstance(images, str | bytes) or not isinstance(images, Iterable)
        self.sources = [_as_source(image, position) for position, image in enumerate([images] if is_one else images)]

    def __len__(self) -> int:
        return len(self.sources)

    def read(self, positions: np.ndarray) -> list[bytes]:
        sources = [self.sources[position] for position in positions]
        return [source if isinstance(source, bytes) else read_file(source) for source in sources]

    def name(self, position: int) -> str:
        source = self.sources[position]
        return f"Image {position}" if isinstance(source, bytes) else source.as_posix()


def _as_source(image: Any, position: int) -> Path | bytes:
    """Return the image's path or, if it is in memory, the bytes of a lossless file."""
    if isinstance(image, str | PathLike):
        path = Path(image).expanduser()
        require(not path.is_dir(), f"{path} is a folder. Give a list of its images, or use facenoise.embed.")
        require(path.is_file(), f"The image {path} does not exist.")
        return path
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        # Converting 16-bit or floating-point grey to RGB would clip it.
        image = np.asarray(upright if upright.mode.startswith(("I", "F")) else upright.convert("RGB"))
    require(
        isinstance(image, np.ndarray),
        f"Image {position} has the type {type(image).__name__}. Give a path, a PIL image or a NumPy array.",
    )
    require(
        image.size and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in _CHANNEL_COUNTS)),
        f"Image {position} has the shape {image.shape}. Give (H, W, 3) RGB or (H, W) grey, or a list of such arrays.",
    )
    require(
        image.dtype.kind == "u" and image.itemsize <= 2,
        f"Image {position} has {image.dtype} pixels, whose range is unknown. Give uint8 levels from 0 to 255.",
    )
    pixels = (image >> 8).astype(np.uint8) if image.itemsize == 2 else image
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB").save(file, "BMP")
    return file.getvalue()


def _endings(path: str) -> list[str]:
    """Return the names that a landmark file may have for `path`, whichever folder its names start from."""
    parts = PurePosixPath(path).parts
    return [name for start in range(len(parts)) for name in listed_names(str(PurePosixPath(*parts[start:])))]
