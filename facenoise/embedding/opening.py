"""Opens any kind of model as an embedder that is ready to use."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from facenoise.data.dataset import Dataset
from facenoise.distributed import is_main
from facenoise.embedding.conventions import ModelOptions, possible_formats
from facenoise.embedding.embedded_set import Embedder
from facenoise.embedding.embedders import ImageEmbedder, TorchEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.precomputed import PrecomputedEmbeddings, is_precomputed
from facenoise.embedding.scaling_trial import find_pixel_format
from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.networks.folding import folded_copy
from facenoise.networks.inputs import USUAL_FORMAT
from facenoise.progress import log
from facenoise.weights.backbone_files import export_of_own_backbone, is_foreign, load_backbone
from facenoise.weights.pretrained import MODEL_NAMES, find_model, is_pretrained


def open_embedder(
    model: StrPath,
    device: torch.device,
    faces: Callable[[], Dataset],
    options: ModelOptions | None = None,
    *,
    may_guess: bool = True,
    how_to_override: str = "--scaling and --channels override this.",
) -> Embedder:
    """Open a model, find its pixel format if that is unknown, and log how a foreign model is fed.

    Every rank calls this.

    Args:
        model: A run folder, a checkpoint, another trainer's weights, an .onnx or .npz file, or the name of an
            InsightFace pack.
        device: The device to run the model on.
        faces: A function that returns labelled crops to try the pixel formats on. It is called only if the format is
            unknown, and after the model has loaded, so that a bad model is reported before any photo is aligned.
        options: What the user says about another trainer's model.
        may_guess: Whether to use the likeliest format if the crops cannot decide between the formats.
        how_to_override: The sentence that follows the result of a trial in the log.

    Returns:
        The embedder. An .npz is opened on rank 0 only, so that other machines need no copy. The other ranks get None.

    Raises:
        UserError: If the model cannot be loaded, an option does not apply to it, or no pixel format is found.
    """
    path = find_model(model)
    embedder = _load(export_of_own_backbone(path) or path, device, options or ModelOptions())
    if not isinstance(embedder, ImageEmbedder):
        return embedder
    if len(embedder.formats) == 1:
        if is_foreign(path):  # A run or a checkpoint always has the same format, so there is nothing to tell.
            log.info("%s.", embedder.describe())
        return embedder
    choice = find_pixel_format(embedder, faces())
    require(
        may_guess or choice.is_measured,
        f"These faces do not show which pixel format {model} was trained with. Give a set with several images each of "
        "10 or more people, or give the channels and the scaling.",
    )
    embedder = embedder.fed_as(choice.pixels)
    log.info("%s. %s %s", embedder.describe(), choice.reason, how_to_override)
    return embedder


def _load(model: Path, device: torch.device, options: ModelOptions) -> Embedder:
    """Return the embedder in `model`, with every pixel format that its file and the `options` leave possible."""
    if is_precomputed(model) and not is_main():
        return None
    kinds = f"a run folder, checkpoint, .onnx or .npz, or one of {', '.join(MODEL_NAMES)}"
    require(model.exists(), f"The model {model} does not exist. Give {kinds}.")
    if model.suffix.lower() == ".onnx":
        if is_pretrained(model):
            channels, scaling = USUAL_FORMAT
            options = replace(options, channels=options.channels or channels, scaling=options.scaling or scaling)
        return OnnxEmbedder(model, options, gpu=device.type == "cuda")
    require(not options.embedding, f"--embedding is for an .onnx file, not for {model}.")
    if not is_precomputed(model) and is_foreign(model):
        # The architecture does not tell the format. For example, MagFace feeds an IResNet BGR from 0 to 1.
        formats = possible_formats(options.channels, options.scaling)
        return TorchEmbedder(folded_copy(load_backbone(model)).to(device), formats)
    require(options == ModelOptions(), f"--channels and --scaling are for another trainer's model, not for {model}.")
    if is_precomputed(model):
        return PrecomputedEmbeddings(model)
    return TorchEmbedder(folded_copy(load_backbone(model)).to(device))
