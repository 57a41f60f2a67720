"""Writes a backbone as an ONNX file, and checks the file against PyTorch."""

import copy
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.data.images import CROP
from facenoise.embedding.conventions import own_metadata
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder, has_onnxruntime
from facenoise.embedding.onnx_import import synthetic_inputs
from facenoise.errors import require
from facenoise.files import staged
from facenoise.networks.imported import Graph
from facenoise.weights.provenance import TrainedOn

_TOLERANCE = 1e-3  # The largest error, as a share of the embedding's length. It means a cosine over 0.999999.
_OPSET = 18
_TRACED_BATCH = 2  # The exporter would take a batch of 1 for a fixed size.
_CHECKED_BATCHES = (1, _TRACED_BATCH, 7)  # The file must work at other sizes than the traced one.


def export_backbone(backbone: nn.Module, path: Path, data: TrainedOn | None = None, *, foreign: bool = False) -> float:
    """Write a face backbone as one ONNX file that takes any batch size. `backbone` itself is not changed.

    The file's metadata states its pixel format, and holds a fingerprint of the `data` that it was trained on.
    The pixel format of a `foreign` backbone is unknown, so it is left out, and the commands find it by a trial.

    Returns:
        The largest distance from PyTorch's embeddings on a few faces, relative to their length.

    Raises:
        UserError: If that distance exceeds the tolerance. No file is then written.
    """
    backbone = copy.deepcopy(backbone).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    for module in backbone.modules():
        if isinstance(module, Graph):
            module.merge()
    with staged(path) as scratch:
        pixel_format = {} if foreign else own_metadata("images")
        _write_onnx(backbone, scratch, pixel_format | (data.as_onnx_metadata() if data else {}))
        difference = _difference(backbone, scratch)
        require(
            difference < _TOLERANCE,
            f"The ONNX model differs from PyTorch by {difference:.2g}, so {path} was not written. "
            "Upgrade onnx, onnxscript and onnxruntime.",
        )
    return difference


def _write_onnx(backbone: nn.Module, path: Path, metadata: dict[str, str]) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own internals.
        program = torch.onnx.export(
            backbone,
            (torch.zeros(_TRACED_BATCH, 3, CROP, CROP),),
            input_names=["images"],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces, which would reveal this machine's paths.
    program.model.metadata_props.update(metadata)
    program.save(path, external_data=False)


def _difference(backbone: nn.Module, path: Path) -> float:
    """Return the largest distance between the file's and the backbone's embeddings, over the shortest length."""
    images = synthetic_inputs(max(_CHECKED_BATCHES))
    expected = TorchEmbedder(backbone).forward(images).numpy()
    distances = [np.linalg.norm(found - expected[: len(found)], axis=1).max() for found in _run_onnx(path, images)]
    shortest = np.linalg.norm(expected, axis=1).min()
    return float(np.max(distances) / max(shortest, 1e-12))


def _run_onnx(path: Path, images: Tensor) -> list[np.ndarray]:
    """Return the file's embeddings of the first few `images`, once for each batch size that is checked."""
    if has_onnxruntime():
        embedder = OnnxEmbedder(path)
        return [embedder.forward(images[:size]).numpy() for size in _CHECKED_BATCHES]
    # The reference evaluator is always installed, but it is so slow that it gets only one image.
    from onnx.reference import ReferenceEvaluator

    outputs = ReferenceEvaluator(str(path)).run(None, {"images": images[:1].contiguous().numpy()})
    return list(np.asarray(outputs))
