"""Converts an ONNX embedder to a PyTorch backbone that can be trained.

A general conversion library keeps an ONNX graph's shape arithmetic as tensor operations, which a CUDA graph cannot
replay. Here onnxruntime computes that arithmetic once, for one batch size, and only the operations on images remain.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from facenoise.data.images import decode
from facenoise.data.loading.augment import to_inputs
from facenoise.data.synthetic import synthetic_faces
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder, session_options
from facenoise.errors import UserError, first_line, is_out_of_memory, require
from facenoise.networks.imported import IMAGES, Graph, Imported, Node
from facenoise.networks.inputs import InputAdapter
from facenoise.networks.onnx_operators import OPERATORS

_CHECKED_FACES = 3  # This differs from the batch size of the conversion, which reveals a hard-coded batch size.
# The largest error, as a share of the embedding's length. It allows for a file that computes in fp16.
_TOLERANCE = 0.02
# These constant inputs are settings. Older opsets have most of them as attributes, under the same names.
_SETTINGS = {
    *("shape", "axes", "starts", "ends", "steps", "indices", "split"),
    *("pads", "constant_value", "min", "max", "roi", "scales", "sizes"),
}
_STATISTICS = {"mean", "var", "input_mean", "input_var"}  # These inputs of a batch norm are not trained.
_CURE = "It can still teach another network: give it as model.teacher."


def to_backbone(embedder: OnnxEmbedder) -> Imported:
    """Return a trainable copy of an ONNX embedder, which is checked against onnxruntime. It is on the CPU.

    Raises:
        UserError: If the graph has an operator that is not supported, or the copy gives other embeddings.
    """
    convention = embedder.convention
    adapter = InputAdapter(embedder.formats[0], convention.size, convention.channels_last)
    faces = synthetic_inputs(_CHECKED_FACES)
    expected = embedder.forward(faces)
    try:
        shape = (convention.batch or 1, *adapter(faces).shape[1:])
        model = _simplified(embedder.path, convention.input, shape, convention.output)
        _require_supported(model, embedder.path)
        backbone = Imported(adapter, _to_graph(model, convention.input))
        found = TorchEmbedder(backbone).forward(faces)
        difference = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
    except Exception as error:  # Neither onnxruntime's errors nor PyTorch's share a base class.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(f"{embedder.path} cannot be converted for training ({first_line(error)}). {_CURE}") from None
    require(
        difference < _TOLERANCE,
        f"{embedder.path} cannot be trained: its PyTorch copy differs from onnxruntime by {difference:.2g}. {_CURE}",
    )
    return backbone.train()


def synthetic_inputs(count: int) -> Tensor:
    """Return (count, 3, 112, 112) drawn faces in [-1, 1], on which to compare two forms of one network."""
    encoded = synthetic_faces(count, 1, seed=0).images.read(np.arange(count))
    return to_inputs(torch.from_numpy(np.stack([decode(face) for face in encoded])))


def _simplified(path: Path, input_name: str, shape: tuple[int, ...], output_name: str) -> onnx.ModelProto:
    """Return the part of the model that gives one output, with all constants computed for an input of `shape`."""
    import onnxruntime

    model = onnx.load(path)
    (images,) = (each for each in model.graph.input if each.name == input_name)
    for dimension, size in zip(images.type.tensor_type.shape.dim, shape, strict=True):
        dimension.dim_value = size
    # Old exporters also list the weights as inputs, and onnxruntime would not treat those as constants.
    model.ir_version = max(model.ir_version, 4)
    model = onnx.utils.Extractor(model).extract_model([input_name], [output_name])
    del model.graph.value_info[:]
    model.graph.output[0].ClearField("type")  # It may state another batch size.

    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.shape_inference.infer_shapes(onnx.load(options.optimized_model_filepath))


def _require_supported(model: onnx.ModelProto, path: Path) -> None:
    names = {f"{node.domain}.{node.op_type}" if node.domain else node.op_type for node in model.graph.node}
    unsupported = ", ".join(sorted(names - OPERATORS.keys()))
    cure = "It is quantised, so give its fp32 original." if "Quantize" in unsupported else _CURE
    require(not unsupported, f"{path} cannot be trained, because facenoise does not support its {unsupported}. {cure}")


def _to_graph(model: onnx.ModelProto, input_name: str) -> Graph:
    """Return the network of a simplified model. It takes a batch of any size."""
    (opset,) = (each.version for each in model.opset_import if not each.domain)
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    shapes = {
        each.name: [side.dim_value for side in each.type.tensor_type.shape.dim]
        for each in (*model.graph.value_info, *model.graph.output)
    }
    names = {input_name: IMAGES}  # PyTorch does not allow every ONNX name, so the tensors are numbered.

    def renamed(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    nodes = []
    trained: dict[str, Tensor] = {}
    fixed: dict[str, Tensor] = {}
    for node in model.graph.node:
        schema = onnx.defs.get_schema(node.op_type, opset)
        settings = _attributes(node, schema)
        inputs = []
        for position, name in enumerate(node.input):
            role = schema.inputs[min(position, len(schema.inputs) - 1)].name
            if name in constants and role in _SETTINGS:
                settings[role] = constants[name].tolist()
            elif name in constants:
                # Exporters store equal tensors once, so each use gets a separate weight.
                inputs.append(f"w{len(trained) + len(fixed)}")
                is_trained = constants[name].size > 1 and role not in _STATISTICS
                (trained if is_trained else fixed)[inputs[-1]] = torch.tensor(constants[name].astype(np.float32))
            elif name:  # An optional input that is left out has an empty name.
                inputs.append(renamed(name))
        if node.op_type == "Reshape":
            settings["shape"] = [-1, *shapes[node.output[0]][1:]]  # The first axis holds the batch.
        if node.op_type == "Resize":
            settings["sizes"] = shapes[node.output[0]][2:]
        if node.op_type == "Split":
            settings["num_outputs"] = len(node.output)
        nodes.append(Node(node.op_type, inputs, [renamed(name) for name in node.output], settings))
    return Graph(nodes, trained, fixed)


def _attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> dict[str, Any]:
    """Return the node's attributes as plain values, with the specification's defaults for those that it leaves out."""
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
    values = {each.name: onnx.helper.get_attribute_value(each) for each in (*defaults, *node.attribute)}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
