"""Embeddings of a whole data set, from any kind of model."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import CROP, Images
from facenoise.data.loading.loader import ImageLoader, default_workers
from facenoise.errors import require
from facenoise.models.backbone_files import load_backbone
from facenoise.models.embedders import ImageEmbedder, OnnxEmbedder, TorchEmbedder
from facenoise.models.folding import folded_copy
from facenoise.models.precomputed import PrecomputedEmbeddings
from facenoise.models.small import Shrink
from facenoise.progress import track


def open_embedder(model: Path, device: torch.device) -> ImageEmbedder | PrecomputedEmbeddings:
    require(model.exists(), f"The model {model} does not exist. Give a run folder, checkpoint, .onnx or .npz.")
    if model.suffix.lower() == ".npz":
        return PrecomputedEmbeddings(model)
    if model.suffix.lower() == ".onnx":
        return OnnxEmbedder(model, gpu=device.type == "cuda")
    return TorchEmbedder(folded_copy(load_backbone(model)).to(device))


def embed_set(
    embedder: ImageEmbedder | PrecomputedEmbeddings, images: Images, device: torch.device, scratch: Path | None = None
) -> np.ndarray:
    """A row for each image, which is zero if it cannot be read. Computed rows are kept on disk, in `scratch`."""
    if isinstance(embedder, PrecomputedEmbeddings):
        return embedder.rows_of(images.names(np.arange(len(images))))
    require(embedder.size[0] == embedder.size[1], f"The model takes {embedder.size}, not square crops like {CROP}.")
    resize = Shrink(embedder.size[0])
    loader = ImageLoader(images, torch.device("cpu"), default_workers(device))
    loader.shared = False
    return _collect(lambda inputs: embedder.mirrored(resize(inputs).to(embedder.device)).cpu(), loader, device, scratch)


def _collect(
    embed: Callable[[Tensor], Tensor], loader: ImageLoader, device: torch.device, scratch: Path | None
) -> np.ndarray:
    size = 512 if device.type == "cuda" else 64
    batches = np.split(np.arange(len(loader)), range(size, len(loader), size))
    with tempfile.TemporaryFile(dir=scratch) as file:
        for wanted, (loaded, inputs) in zip(
            track(batches, len(batches), "Embedding"), loader.load(batches), strict=True
        ):
            rows = F.normalize(embed(inputs)).numpy() * (loaded == wanted)[:, None]
            file.write(rows.astype(np.float16).tobytes())
        file.flush()
        return np.memmap(file, np.float16, "r", shape=(len(loader), rows.shape[1]))
