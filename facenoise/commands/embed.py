"""`facenoise embed` writes the embeddings of a data set to a file."""

from collections.abc import Iterator
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.junk import embed_patterns
from facenoise.data.formats.opening import open_photos
from facenoise.data.images import PHOTO_SUFFIXES
from facenoise.devices import pick_device
from facenoise.distributed import barrier, is_main
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.precomputed import is_precomputed, write_embeddings
from facenoise.embedding.shared_job import scratch_beside, shared_job
from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.progress import log
from facenoise.weights.pretrained import DEFAULT_PACK
from facenoise.weights.provenance import trained_on


def embed(
    data: StrPath,
    file: StrPath,
    *,
    model: StrPath = DEFAULT_PACK,
    channels: str | None = None,
    scaling: str | None = None,
    embedding: str | None = None,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
    distributed: bool = False,
) -> dict[str, int]:
    """Embed every image of a data set, and write an .npz that other commands accept as a model.

    Embeddings are cached, so calling it again resumes stopped work. For single images, use `load_model`.

    Args:
        data: A RecordIO folder or file, a folder of class folders, or a list file. Raw photos are aligned first.
        file: A new .npz file. It gets the (N, d) `embeddings`, and the (N,) `labels`, `paths` and `files`. Each
            embedding is the normalised sum of the image's and its mirror image's, or zeros if the image is unreadable
            or has no face. `paths` names the images within `data`, and `files` has their names from before packing.
        model: A run folder, a checkpoint, an ONNX embedder, or the name of an InsightFace pack.
        channels: The channel order of another trainer's model, "rgb" or "bgr". By default a trial finds it.
        scaling: The model's pixel scaling: "-1..1", "0..1", "0..255" or "imagenet". By default a trial finds it.
        embedding: The name of the model's output, if several outputs could be the embedding.
        weights: A copy of RetinaFace's weights, for aligning raw photos. By default they are downloaded once.
        landmarks: A landmark file to use instead of a detector.
        detector: The name or folder of an InsightFace pack, whose detector is used instead of RetinaFace.
        distributed: Whether torchrun's processes share the work. Every process must then make this call.

    Returns:
        The numbers of `images`, of `dimensions`, and of images `without_embedding`.

    Raises:
        UserError: If `file` exists, or the data or the model cannot be read.
    """
    require(
        isinstance(data, str | PathLike) and (Path(data).is_dir() or Path(data).suffix.lower() not in PHOTO_SUFFIXES),
        "`embed` takes the path of a data set, such as a folder of class folders. For single images, use Python: "
        'facenoise.load_model(MODEL).embed(["a.jpg", "b.jpg"]).',
    )
    file = Path(file)
    require(is_precomputed(file), f"{file} must end in .npz.")
    require(not is_precomputed(Path(model)), f"{model} holds embeddings already. Give the model that makes them.")
    device = pick_device()
    with shared_job(device, distributed=distributed):
        scratch_beside(file)
        photos = open_photos(Path(data), loose=True)
        get_crops = cache(lambda: as_crops(photos, AlignOptions(weights, landmarks, detector)))
        embedder = open_embedder(model, device, get_crops, ModelOptions(channels, scaling, embedding))
        assert isinstance(embedder, ImageEmbedder)
        crops = get_crops()
        without_face = embed_patterns(embedder).cpu().numpy()
        is_zero = []  # One array for each batch.

        def batches() -> Iterator[np.ndarray]:
            for rows in embed_batches(embedder, crops.images, device, cached=True):
                is_zero.append(~rows.any(1).cpu().numpy())
                yield rows.cpu().numpy()

        if is_main():
            write_embeddings(file, crops, batches(), without_face, trained_on(Path(model)))
        else:
            for _ in batches():  # The other ranks share the work, and write nothing.
                pass
        barrier()  # The file exists when any rank returns.
        lacking = np.flatnonzero(np.concatenate(is_zero))
        if len(lacking):
            example = crops.images.source_name(int(lacking[0]))
            log.warning("Images that are unreadable or have no face, such as %s, have rows of zeros.", example)
    return {"images": len(crops), "dimensions": without_face.shape[1], "without_embedding": len(lacking)}
