"""`facenoise export` writes a trained embedder as an ONNX file."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.data.dataset import Dataset
from facenoise.data.formats.opening import open_crops
from facenoise.data.images import BadImage, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.data.synthetic import synthetic_faces
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.scaling_trial import find_pixel_format
from facenoise.errors import require
from facenoise.exporting.onnx_export import export_backbone
from facenoise.exporting.onnx_precision import compare, write_fp16, write_int8
from facenoise.files import StrPath, require_new, staged
from facenoise.progress import log
from facenoise.seeding import generator
from facenoise.weights.backbone_files import export_of_own_backbone, is_foreign, load_backbone
from facenoise.weights.provenance import trained_on

_PRECISIONS = ("fp32", "fp16", "int8")
_GOOD_COSINE = 0.98  # A lower mean cosine to the fp32 file's embeddings gets a warning.
_MIN_COSINE = 0.8  # With a lower mean cosine, the file is not written.
_SAMPLED = 512  # The number of crops that are used: half for calibration, and half for the check.
_MIN_CROPS = 32


def export(model: StrPath, output: StrPath, *, precision: str = "fp32", data: StrPath | None = None) -> float:
    """Write a trained embedder as an ONNX file, and check the file.

    The file maps `images`, (batch, 3, 112, 112) float32 RGB in [-1, 1], to `embeddings`, (batch, embedding size).
    Another trainer's weights keep the channel order and the scaling that they were trained with.

    Args:
        model: A run folder, whose latest checkpoint is used; a checkpoint; or arcface_torch's weights.
        output: A new file whose name ends in .onnx.
        precision: "fp32", "fp16" or "int8". The last two log their size, speed and agreement with fp32.
        data: Aligned crops that are typical of the model's future input. int8 needs them for calibration.

    Returns:
        The largest distance between its embeddings and PyTorch's on a few test faces, relative to their length.
        With fp16 and int8, the distance is from the fp32 file's embeddings.

    Raises:
        UserError: If `output` exists or has another suffix, `model` holds no face embedder, or the file differs too
            much: in fp32, by 0.001 or more. Nothing is then written.
    """
    output = Path(output)
    require(output.suffix.lower() == ".onnx", f"{output} must end in .onnx.")
    require(precision in _PRECISIONS, f"--precision is fp32, fp16 or int8, not '{precision}'.")
    require(data or precision != "int8", "int8 is calibrated on crops like those that the model will see. Give --data.")
    require(not data or precision != "fp32", "--data is for --precision int8 or fp16.")
    require_new(output)
    if precision == "fp32":
        return _write_fp32(Path(model), output)

    crops = open_crops(Path(data)) if data else synthetic_faces(_MIN_CROPS, 1, seed=0)
    images = _sample(crops)
    with tempfile.TemporaryDirectory() as folder, staged(output) as scratch:
        _write_fp32(Path(model), Path(folder, "fp32.onnx"))
        original = OnnxEmbedder(Path(folder, "fp32.onnx"))
        # int8's ranges must be calibrated in the pixel format that the model was trained with.
        if data and len(original.formats) > 1:
            choice = find_pixel_format(original, crops)
            original = original.fed_as(choice.pixels)
            log.info("%s. %s", original.describe(), choice.reason)
        if precision == "fp16":
            write_fp16(original.path, scratch)
        else:
            write_int8(original, scratch, images[::2])
        comparison = compare(original, OnnxEmbedder(scratch).fed_as(original.formats[0]), images[1::2])
        is_close = comparison.mean_cosine >= _MIN_COSINE
        require(
            is_close, f"The model loses too much in {precision}, so {output} was not written. {comparison.description}"
        )
    log.info("%s", comparison.description)
    if comparison.mean_cosine < _GOOD_COSINE:
        log.warning("This difference may lower accuracy. Compare the file with an fp32 export in `facenoise verify`.")
    return comparison.difference


def _write_fp32(model: Path, path: Path) -> float:
    if exported := export_of_own_backbone(model):  # The run checked this file when it wrote it.
        with staged(path) as scratch:
            shutil.copyfile(exported, scratch)
        return 0.0
    return export_backbone(load_backbone(model), path, trained_on(model), foreign=is_foreign(model))


def _sample(data: Dataset) -> Tensor:
    """Return (n, 3, 112, 112) random crops from `data`, as network inputs."""
    pixels = []
    for _, encoded in data.images.stream(
        generator(0, "export").choice(len(data), min(len(data), _SAMPLED), replace=False)
    ):
        with suppress(BadImage):
            pixels.append(decode(encoded))
    require(len(pixels) >= _MIN_CROPS, f"--data has {len(pixels)} crops. Give {_MIN_CROPS} or more.")
    return to_inputs(torch.from_numpy(np.stack(pixels)))
