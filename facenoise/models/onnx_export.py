"""Writes a backbone as an ONNX file, and checks the file against PyTorch."""

import copy
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from facenoise.data.images import CROP, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.data.synthetic import synthetic_faces
from facenoise.errors import require
from facenoise.files import staged
from facenoise.models.embedders import OnnxEmbedder, TorchEmbedder, has_onnxruntime

_TOLERANCE = 1e-3  # Of the embedding's length, which is a cosine over 0.999999.


def export_backbone(backbone: nn.Module, path: Path) -> float:
    """Returns the largest relative difference from PyTorch. The file appears only if that is small."""
    backbone = copy.deepcopy(backbone).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with staged(path) as scratch:
        with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own internals.
            program = torch.onnx.export(
                backbone,
                (torch.zeros(2, 3, CROP, CROP),),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=({0: "batch"},),
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        for node in program.model.graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported.
        program.save(scratch, external_data=False)
        difference = _difference(backbone, scratch)
        require(
            difference < _TOLERANCE,
            f"The ONNX model differs from PyTorch by {difference:.2g}, so {path} was not written. "
            "Upgrade onnx, onnxscript and onnxruntime.",
        )
    return difference


def _difference(backbone: nn.Module, path: Path) -> float:
    faces = synthetic_faces(7, 1, seed=0).images
    images = to_inputs(torch.from_numpy(np.stack([decode(data) for data in faces.read(np.arange(7))])))
    expected = TorchEmbedder(backbone).forward(images).numpy()
    if has_onnxruntime():
        session = OnnxEmbedder(path)
        outputs = [session.forward(images[:size]).numpy() for size in (1, 2, 7)]
    else:
        from onnx.reference import ReferenceEvaluator  # Slow, but part of the core.

        outputs = list(np.asarray(ReferenceEvaluator(str(path)).run(None, {"images": images[:1].contiguous().numpy()})))
    errors = [np.linalg.norm(found - expected[: len(found)], axis=1).max() for found in outputs]
    return float(np.max(errors) / max(np.linalg.norm(expected, axis=1).min(), 1e-12))
