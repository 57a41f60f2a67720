"""`facenoise embed`"""

from pathlib import Path

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.junk import embed_patterns
from facenoise.data.formats.opening import open_photos
from facenoise.devices import pick_device
from facenoise.distributed import gather_json
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedded_set import cached_embeddings
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import is_precomputed, open_embedder
from facenoise.embedding.precomputed import write_embeddings
from facenoise.embedding.scaling_trial import settle_scaling
from facenoise.embedding.shared_job import scratch_beside, shared_job
from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.progress import log
from facenoise.weights.pretrained import DEFAULT_PACK, find_model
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
    """Embed every image of a data set, and write an .npz that serves as a model. Call it again to resume.

    Args:
        data: A RecordIO folder or file, a folder of class folders, or a list file. Raw photos are aligned first.
        file: A new .npz file. It gets `paths` (N,) and `embeddings` (N, d): each image's plus its mirror's, as a
            unit vector. An image that is unreadable or has no face gets zeros.
        model: A run folder, a checkpoint, an ONNX embedder, or the name of an InsightFace pack.
        channels: As in `verify`, for another trainer's model. So are `scaling` and `embedding`.
        weights: As in `align`, for raw photos. So are `landmarks` and `detector`.
        distributed: Under torchrun, share the work. Every process must then make this call.

    Returns:
        The numbers of `images`, of `dimensions`, and of images `without_embedding`.

    Raises:
        UserError: If `file` exists, or the data or the model cannot be read.
    """
    file = Path(file)
    require(is_precomputed(file), f"{file} must end in .npz.")
    require(not is_precomputed(Path(model)), f"{model} holds embeddings already. Give the model that makes them.")
    device = pick_device()
    with shared_job(device, distributed=distributed):
        scratch_beside(file)
        photos = open_photos(Path(data))
        model = find_model(model)
        embedder = open_embedder(model, device, ModelOptions(channels, scaling, embedding))
        assert isinstance(embedder, ImageEmbedder)
        images = as_crops(photos, AlignOptions(weights, landmarks, detector)).images
        settle_scaling(embedder, images, photos.labels)
        rows = cached_embeddings(embedder, images, device)
        counts = {}
        if rows is not None:
            write_embeddings(file, images, rows, embed_patterns(embedder).cpu().numpy(), trained_on(model))
            lacking = rows.positions < 0
            counts = {"images": len(images), "dimensions": rows.shape[1], "without_embedding": int(lacking.sum())}
            if lacking.any():
                example = images.name(int(lacking.argmax()))
                log.warning("Images that are unreadable or have no face, such as %s, have rows of zeros.", example)
        return dict(gather_json(counts)[0])
