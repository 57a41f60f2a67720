"""`facenoise verify`"""

from pathlib import Path

import numpy as np

from facenoise.devices import pick_device
from facenoise.distributed import is_main, job
from facenoise.errors import explain_memory, require
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.metrics import Verification, score
from facenoise.evaluation.pair_set import linked_people
from facenoise.evaluation.sources import open_pair_sets
from facenoise.files import StrPath, require_new, staged
from facenoise.models.conventions import ModelOptions
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.embedding import open_embedder
from facenoise.models.scaling_trial import settle_scaling
from facenoise.report.plots import roc_figure

_MEMORY_CURE = "Close other programs, or give fewer benchmarks at once."


def verify(
    model: StrPath,
    *benchmarks: StrPath,
    roc: StrPath | None = None,
    channels: str | None = None,
    scaling: str | None = None,
    embedding: str | None = None,
) -> list[Verification]:
    """Measure how well a model tells pairs of one person from pairs of two.

    Under torchrun, every process calls this and embeds a share of the images.

    Args:
        model: A run folder, a checkpoint, arcface_torch's weights, an ONNX embedder, an InsightFace pack's name, or
            an .npz of `paths` and `embeddings`.
        benchmarks: .bin files, pair lists, or folders that hold them. Their images must be aligned crops.
        roc: A new .png, .svg or .pdf file for the ROC curves.
        channels: "rgb" or "bgr", for an ONNX model. Default: RGB.
        scaling: Its pixels': "-1..1", "0..1", "0..255" or "imagenet". Default: what the file says, or else the best
            on a few hundred of the faces.
        embedding: The name of its output, if several could be the embedding.

    Returns:
        A result for each benchmark, with the fields of `--json` as attributes: `name`, the ten-fold `accuracy` and
        its `std`, `auc`, `tar_at_far`, and more.

    Raises:
        UserError: If the model or a benchmark cannot be read, an image is missing or not aligned, or `roc` exists.
    """
    require(benchmarks, "Give at least one benchmark.")
    if roc:
        require(Path(roc).suffix.lower() in (".png", ".svg", ".pdf"), f"{roc} must end in .png, .svg or .pdf.")
        require_new(Path(roc))
    device = pick_device()
    results = []
    with job(device), explain_memory(_MEMORY_CURE):
        embedder = open_embedder(Path(model), device, ModelOptions(channels, scaling, embedding))
        pair_sets = open_pair_sets(benchmarks)
        if isinstance(embedder, ImageEmbedder):
            first = pair_sets[0]
            settle_scaling(embedder, first.images, linked_people(first.pairs, first.same, len(first.images)))
        for pair_set in pair_sets:
            embeddings = embed_pair_set(embedder, pair_set)
            require(np.isfinite(embeddings).all(), f"{model} gives embeddings that are not finite. Check the model.")
            results.append(score(pair_set, embeddings))
        if roc and is_main():
            with staged(Path(roc)) as scratch:
                roc_figure(results).savefig(scratch, dpi=150)
    return results
