"""Opens any kind of model, and embeds a whole data set with it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import CROP, Images
from facenoise.data.loading.loader import ImageLoader, default_workers, pad_for_ranks
from facenoise.distributed import gather_rows, own_span, world_size
from facenoise.errors import require
from facenoise.models.backbone_files import load_backbone
from facenoise.models.embedders import ImageEmbedder, OnnxEmbedder, TorchEmbedder
from facenoise.models.folding import folded_copy
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.models.pretrained import PACKS, find_model
from facenoise.models.small import Shrink
from facenoise.progress import track

_BATCH_SIZES = {"cpu": 64, "cuda": 512}  # For each process.


def is_precomputed(model: Path) -> bool:
    return model.suffix.lower() == ".npz"


def open_embedder(model: Path, device: torch.device) -> ImageEmbedder | PrecomputedEmbeddings:
    """`model` is a run folder, a checkpoint, an .onnx file, an .npz of embeddings, or an InsightFace pack's name."""
    model = find_model(model)
    kinds = f"a run folder, checkpoint, .onnx or .npz, or one of {', '.join(PACKS)}"
    require(model.exists(), f"The model {model} does not exist. Give {kinds}.")
    if is_precomputed(model):
        return PrecomputedEmbeddings(model)
    if model.suffix.lower() == ".onnx":
        return OnnxEmbedder(model, gpu=device.type == "cuda")
    return TorchEmbedder(folded_copy(load_backbone(model)).to(device))


def embed_batches(
    embedder: ImageEmbedder, images: Images, device: torch.device, chosen: np.ndarray | None = None
) -> Iterator[Tensor]:
    """The unit embeddings of the `chosen` images, or of all, a batch at a time. An unreadable image's row is zero.

    All ranks call this. Each embeds its part of every batch, and gets the whole.
    """
    require(embedder.size[0] == embedder.size[1], f"The model takes {embedder.size}, not square crops like {CROP}.")
    resize = Shrink(embedder.size[0])
    size = _BATCH_SIZES[device.type] * world_size()
    chosen = np.arange(len(images)) if chosen is None else chosen
    batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    padded = [pad_for_ranks(batch) for batch in batches]
    own_parts = [batch[own_span(len(batch))] for batch in padded]

    loaded = ImageLoader(images, embedder.device, default_workers(device)).load(own_parts)
    for number, (ids, inputs) in enumerate(track(loaded, len(batches), "Embedding")):
        rows = F.normalize(embedder.mirrored(resize(inputs)))
        readable = torch.from_numpy(ids == own_parts[number]).to(rows.device)
        yield gather_rows(rows * readable[:, None], len(padded[number]))[: len(batches[number])]
