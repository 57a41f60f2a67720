"""Opens any kind of model, and embeds a whole data set with it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import Images
from facenoise.data.loading.loader import ImageLoader, default_workers, pad_for_ranks
from facenoise.distributed import gather_rows, own_span, world_size
from facenoise.embedding.conventions import USUAL_FORMAT, ModelOptions, possible_formats
from facenoise.embedding.embedders import BATCH_SIZES, ImageEmbedder, TorchEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.precomputed import PrecomputedEmbeddings
from facenoise.errors import require
from facenoise.networks.folding import folded_copy
from facenoise.progress import track
from facenoise.weights.backbone_files import export_of_own_backbone, is_foreign, load_backbone
from facenoise.weights.pretrained import PACKS, find_model, is_pretrained


def is_precomputed(model: Path) -> bool:
    return model.suffix.lower() == ".npz"


def open_embedder(
    model: Path, device: torch.device, options: ModelOptions | None = None
) -> ImageEmbedder | PrecomputedEmbeddings:
    """Opens a run folder, a checkpoint, arcface_torch's weights, an .onnx or .npz file, or an InsightFace pack by name.

    Then give it to `settle_scaling`, with the data.
    """
    options = options or ModelOptions()
    model = export_of_own_backbone(model) or find_model(model)
    kinds = f"a run folder, checkpoint, .onnx or .npz, or one of {', '.join(PACKS)}"
    require(model.exists(), f"The model {model} does not exist. Give {kinds}.")
    if model.suffix.lower() == ".onnx":
        if is_pretrained(model):
            channels, scaling = USUAL_FORMAT
            options = replace(options, channels=options.channels or channels, scaling=options.scaling or scaling)
        return OnnxEmbedder(model, options, gpu=device.type == "cuda")
    require(not options.embedding, f"--embedding is for an .onnx file, not for {model}.")
    if not is_precomputed(model) and is_foreign(model):
        # One network is trained with several formats. For example, MagFace feeds an IResNet BGR from 0 to 1.
        formats = possible_formats(options.channels, options.scaling)
        return TorchEmbedder(folded_copy(load_backbone(model)).to(device), formats)
    require(options == ModelOptions(), f"--channels and --scaling are for another trainer's model, not for {model}.")
    if is_precomputed(model):
        return PrecomputedEmbeddings(model)
    return TorchEmbedder(folded_copy(load_backbone(model)).to(device))


def embed_batches(
    embedder: ImageEmbedder,
    images: Images,
    device: torch.device,
    chosen: np.ndarray | None = None,
    *,
    unit: bool = True,
) -> Iterator[Tensor]:
    """The unit embeddings of the `chosen` images, or of all, a batch at a time. An unreadable image's row is zero.

    All ranks call this. Each embeds its part of every batch, and gets the whole.
    Without `unit`, the embeddings keep their lengths.
    """
    # Every rank must load batches of one size. Its embedder then splits them to suit its provider and its memory.
    size = BATCH_SIZES[device.type] * world_size()
    chosen = np.arange(len(images)) if chosen is None else chosen
    batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    padded = [pad_for_ranks(batch) for batch in batches]
    own_parts = [batch[own_span(len(batch))] for batch in padded]

    loaded = ImageLoader(images, embedder.device, default_workers(device)).load(own_parts)
    for number, (ids, inputs) in enumerate(track(loaded, len(batches), "Embedding")):
        rows = embedder.mirrored(inputs)
        rows = F.normalize(rows) if unit else rows
        readable = torch.from_numpy(ids == own_parts[number]).to(rows.device)
        yield gather_rows(rows * readable[:, None], len(padded[number]))[: len(batches[number])]
