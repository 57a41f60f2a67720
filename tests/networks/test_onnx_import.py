"""Converted ONNX networks are compared with onnxruntime, and their gradients with the networks that were exported."""

import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from facenoise import UserError
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.onnx_import import to_backbone
from facenoise.networks.backbones import Model
from facenoise.networks.imported import rebuild
from facenoise.networks.onnx_operators import OPERATORS

IMAGES = torch.rand(5, 3, 112, 112, generator=torch.Generator().manual_seed(0)) * 2 - 1
PLAIN = ModelOptions("rgb", "-1..1")


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def op(operator, *inputs, **attributes):
    """A step that takes the previous result, and then `inputs`. The input "x" is the previous result again."""
    return operator, inputs, attributes


def write(path, steps, *, opset=17, shape=("n", 3, 112, 112), kind=TensorProto.FLOAT, weights_as_inputs=False):
    nodes, constants = [], []
    for i, (operator, inputs, attributes) in enumerate([*steps, op("Flatten")]):
        names = [f"x{i}" if isinstance(value, str) else f"c.{i}/{j}" for j, value in enumerate(inputs)]
        held = [(name, value) for name, value in zip(names, inputs, strict=True) if not isinstance(value, str)]
        constants += [numpy_helper.from_array(np.asarray(value), name) for name, value in held]
        outputs = [f"x{i + 1}", f"rest{i}"] if operator == "Split" else [f"x{i + 1}"]
        nodes.append(helper.make_node(operator, [f"x{i}", *names], outputs, **attributes))
    inputs = [helper.make_tensor_value_info("x0", kind, shape)]
    if weights_as_inputs:
        inputs += [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in constants]
    graph = helper.make_graph(nodes, "theirs", inputs, [onnx.ValueInfoProto(name=nodes[-1].output[0])], constants)
    ir_version = 3 if weights_as_inputs else 9
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version), path)
    return path


def assert_converts(path, options=PLAIN, tolerance=1e-4):
    embedder = OnnxEmbedder(path, options)
    backbone = to_backbone(embedder)
    expected = embedder.forward(IMAGES)
    torch.testing.assert_close(backbone(IMAGES), expected, rtol=0, atol=tolerance * expected.abs().max())
    return backbone


STEM = op("Conv", weights(4, 3, 8, 8) / 8, weights(4), strides=[8, 8])  # It gives (n, 4, 14, 14).
ONE = np.float32(1)
STEPS = {
    "conv": [op("Conv", weights(4, 2, 3, 3), group=2, pads=[0, 1, 2, 1], dilations=[2, 1])],
    "same_upper": [op("Conv", weights(4, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2])],
    "same_lower": [op("Conv", weights(4, 4, 3, 3), auto_pad="SAME_LOWER", strides=[2, 2])],
    "pools": [
        op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]),
        op("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        op("MaxPool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        op("GlobalAveragePool"),
    ],
    "norms": [
        op("Relu"),
        op("BatchNormalization", weights(4), weights(4), weights(4), np.abs(weights(4))),
        op("InstanceNormalization", weights(4), weights(4)),
        op("LayerNormalization", weights(14), weights(14)),
        op("LpNormalization", axis=1),
    ],
    "resize": [
        op("Resize", np.float32([]), np.float32([1, 1, 2, 2])),
        op("Resize", np.float32([]), np.float32([1, 1, 0.25, 0.5]), mode="linear"),
    ],
    "prelu": [op("PRelu", weights(4, 1, 1)), op("PRelu", weights(14))],
    "activations": [
        op("LeakyRelu"), op("HardSwish"), op("Erf"), op("Tanh"), op("Softplus"), op("HardSigmoid"), op("Sigmoid"),
        op("Clip", np.float32(0.65), np.float32(0.67)), op("Softmax", axis=1),
    ],
    "arithmetic": [
        op("Abs"), op("Add", ONE), op("Sqrt"), op("Reciprocal"), op("Neg"), op("Exp"), op("Pow", 2 * ONE),
        op("Mul", "x"), op("Sub", weights(14)), op("Div", 3 * ONE), op("Max", weights(14)), op("Min", ONE),
        op("Sum", "x", "x"),
    ],
    "reductions": [
        op("ReduceMean", axes=[3]), op("ReduceMax", axes=[3], keepdims=0), op("ReduceL2", axes=[2]),
        op("ReduceSum", np.int64([2]), keepdims=0),
    ],
    "rearranging": [
        op("Pad", np.int64([0, 1, 2, 0, 0, 0, 1, 3]), ONE),
        op("Pad", np.int64([0, 0, 1, 0, 0, 0, 0, 2]), mode="reflect"),
        op("Slice", np.int64([1, 2]), np.int64([-1, 99]), np.int64([2, -1]), np.int64([1, 2])),
        op("Split", np.int64([2, 3]), axis=1), op("Concat", "x", axis=2), op("Gather", np.int64([3, 0, 5]), axis=2),
        op("Gather", np.int64(1), axis=1), op("Unsqueeze", np.int64([1, -1])), op("Expand", np.int64([1, 2, 1, 1, 1])),
        op("Squeeze", np.int64([4])), op("Transpose", perm=[0, 3, 1, 2]), op("Reshape", np.int64([0, 2, -1])),
    ],
    "linear": [
        op("MatMul", weights(14, 3)), op("Flatten"), op("Gemm", weights(6, 168), weights(6), transB=1, alpha=0.5),
    ],
}  # fmt: skip


@pytest.mark.parametrize("name", STEPS)
def test_each_operator_matches_onnxruntime(name, tmp_path):
    assert_converts(write(tmp_path / "m.onnx", [STEM, *STEPS[name]]))


def test_the_cases_cover_the_operators():
    tested = {operator for steps in STEPS.values() for operator, *_ in steps}
    assert OPERATORS.keys() - tested == {"Cast", "Gelu", "Identity"}  # The next tests have these.


def test_an_old_file_with_a_fixed_batch_and_its_weights_as_inputs(tmp_path):
    steps = [op("Identity"), STEM, op("Clip", min=0.0, max=1.0), op("Reshape", np.int64([1, -1]))]
    backbone = assert_converts(
        write(tmp_path / "m.onnx", steps, opset=9, shape=(1, 3, 112, 112), weights_as_inputs=True)
    )
    assert sum(parameter.numel() for parameter in backbone.parameters()) == 4 * 3 * 8 * 8 + 4


def test_the_input_convention_becomes_part_of_the_backbone(tmp_path):
    steps = [op("Cast", to=TensorProto.FLOAT), op("Transpose", perm=[0, 3, 1, 2]), STEM, op("Gelu")]
    path = write(tmp_path / "m.onnx", steps, opset=20, shape=("n", 112, 96, 3), kind=TensorProto.UINT8)
    assert_converts(path, ModelOptions("bgr"), tolerance=0.01)  # Only onnxruntime's input is rounded to whole levels.


class Transformer(nn.Module):
    """A network whose export has shape arithmetic, a class token and attention."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 28, 28)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.qkv = nn.Linear(8, 24)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(images.shape[0], -1, -1), x], 1)
        q, k, v = self.qkv(x).reshape(x.shape[0], x.shape[1], 3, 2, 4).permute(2, 0, 3, 1, 4)
        attended = ((q @ k.transpose(2, 3)).softmax(3) @ v).transpose(1, 2).reshape(x.shape)
        return F.normalize((x + attended)[:, 0])


@pytest.mark.filterwarnings("ignore")
def test_gradients_match_the_exported_network(tmp_path):
    torch.manual_seed(0)
    original = Transformer().eval()
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(original, (IMAGES,), tmp_path / "m.onnx", dynamo=False, **names)
    graph = assert_converts(tmp_path / "m.onnx").network
    for network in (original, graph):
        network(IMAGES)[:, 0].sum().backward()
    name, change = next(iter(graph.changes.items()))
    torch.testing.assert_close(change.grad / graph.step_sizes.get_buffer(name), original.patches.weight.grad)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["iresnet18", "mbf", "vit_t"])
def test_insightfaces_architectures_as_arcface_torch_exports_them(name, tmp_path):
    network = Model(backbone=name).build().eval()
    torch.onnx.export(network, (IMAGES[:1],), tmp_path / "m.onnx", dynamo=False, opset_version=14)
    assert_converts(tmp_path / "m.onnx", tolerance=1e-3)


def test_the_state_alone_rebuilds_the_network(tmp_path):
    backbone = assert_converts(write(tmp_path / "m.onnx", [STEM, *STEPS["norms"]]), ModelOptions("bgr", "imagenet"))
    for parameter in backbone.parameters():
        parameter.data.normal_()
    torch.save(backbone.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    again = rebuild(state, None)
    assert again(IMAGES).equal(backbone(IMAGES))
    assert list(again.state_dict()) == list(state)

    description = json.loads(bytes(state["description"].tolist()))
    description["nodes"][0][0] = "load"
    state["description"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    with pytest.raises(UserError, match="uses load"):
        rebuild(state, None)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([op("Sin"), op("Elu")], "does not support its Elu, Sin. It can still teach"),
        ([op("QuantizeLinear", ONE / 20), op("DequantizeLinear", ONE / 20)], "give its fp32 original"),
    ],
)
def test_an_unsupported_operator_is_named(steps, message, tmp_path):
    with pytest.raises(UserError, match=message):
        to_backbone(OnnxEmbedder(write(tmp_path / "m.onnx", [STEM, *steps]), PLAIN))


def test_a_copy_that_differs_is_refused(tmp_path):
    path = write(tmp_path / "m.onnx", [STEM, op("Softmax", axis=1)], opset=11)  # This opset flattens the later axes.
    with pytest.raises(UserError, match="differs from onnxruntime"):
        to_backbone(OnnxEmbedder(path, PLAIN))


@pytest.mark.parametrize(("name", "scaling"), [("mobilefacenet", "imagenet"), ("edgeface_xs", "-1..1")])
def test_real_models(shared, name, scaling):
    assert_converts(shared / f"models/{name}.onnx", ModelOptions("rgb", scaling))
