"""Builds the backbones that a run starts from, out of any kind of model."""

import copy
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from facenoise.data.dataset import Dataset
from facenoise.devices import CPU
from facenoise.embedding.conventions import ModelOptions, possible_formats
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.onnx_import import to_backbone
from facenoise.embedding.opening import open_embedder
from facenoise.errors import require
from facenoise.networks.backbones import ONNX, Model
from facenoise.networks.imported import Imported, is_imported, rebuild
from facenoise.networks.inputs import USUAL_FORMAT, InputAdapter
from facenoise.weights.backbone_files import initialise_backbone, is_foreign, load_imported, read_architecture
from facenoise.weights.checkpoint_files import latest_whole, list_checkpoints, read_state
from facenoise.weights.pretrained import find_model


def architecture_of(model: Model) -> tuple[str, int] | None:
    """Return the backbone's name and the embedding size of `model.init`, or None if its file does not give them."""
    path = find_model(model.init or "")
    if _is_onnx(path):
        require(path.is_file(), f"The model {path} does not exist.")
        return ONNX, OnnxEmbedder(path, _options(model)).width()
    return read_architecture(path)


def _options(model: Model) -> ModelOptions:
    return ModelOptions(model.channels, model.scaling, model.output)


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


class Backbones:
    """The source of a run's backbones.

    Args:
        model: The recipe's model.
        faces: A function that returns the training set, on which to find the pixel format of another trainer's model.
        checkpoints: The folder of the run's checkpoints.
    """

    def __init__(self, model: Model, faces: Callable[[], Dataset], checkpoints: Path) -> None:
        self.model = model
        self.faces = faces
        self.checkpoints = checkpoints

    def first(self) -> nn.Module:
        """Return a backbone with its initial weights, which come from `model.init`, from timm, or are random."""
        model = self.model
        if model.init and self._imported:
            return copy.deepcopy(self._imported)
        backbone = model.build(pretrained=model.pretrained and not model.init)
        if model.init:
            initialise_backbone(backbone, Path(model.init))
        return backbone

    def to_train(self) -> nn.Module:
        """Return a backbone to train. A resumed run's weights come from its checkpoint, so `model.init` may be gone."""
        if not list_checkpoints(self.checkpoints):
            return self.first()
        checkpoint = latest_whole(self.checkpoints, with_head=False) if self.model.init else None
        state = read_state(checkpoint)["backbone"] if checkpoint else {}
        return rebuild(state, self.model.build) if is_imported(state) else self.model.build()

    @cached_property
    def _imported(self) -> Imported | None:
        """The starting model, if it is an ONNX file, takes another pixel format, or descends from such a model."""
        model = self.model
        path = find_model(model.init or "")
        options = _options(model)
        if not (_is_onnx(path) or is_foreign(path)):
            require(options == ModelOptions(), "model.channels, scaling and output are for another trainer's model.")
            return load_imported(path)
        if _is_onnx(path) or read_architecture(path):
            with torch.random.fork_rng([]):  # A trial runs only once, and must not change the later random numbers.
                how = "model.scaling and model.channels override this."
                embedder = open_embedder(path, CPU, self.faces, options, how_to_override=how)
            assert isinstance(embedder, ImageEmbedder)
            if isinstance(embedder, OnnxEmbedder):
                return to_backbone(embedder)
            pixels = embedder.formats[0]
        else:  # The user's backbone function builds this network, so only the user's settings can change its input.
            pixels = possible_formats(model.channels, model.scaling)[0]
        if pixels == USUAL_FORMAT:
            return None
        network = model.build()
        initialise_backbone(network, path)
        return Imported(InputAdapter(pixels), network)
