"""Other people's ONNX files and weights."""

import os

import numpy as np
import onnx
import pytest
import torch
from coded_faces import photo
from helpers import write
from onnx import TensorProto, helper, numpy_helper

import facenoise
from facenoise import UserError
from facenoise.data.images import MemoryImages, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.models.backbone_files import initialise_backbone, load_backbone
from facenoise.models.conventions import METADATA_KEY, SCALINGS, ModelOptions, own_metadata
from facenoise.models.onnx_embedder import OnnxEmbedder
from facenoise.models.scaling_trial import settle_scaling
from facenoise.recipe import Model

PEOPLE = np.arange(120) // 4
FACES = MemoryImages([photo(person, i) for i, person in enumerate(PEOPLE)])
COLOURS = np.float32([1, 0.6, 0.3])[:, None, None]  # So that the order of the channels matters.
INPUTS = to_inputs(torch.from_numpy(np.stack([decode(face) for face in FACES.encoded[:5]]))) * torch.from_numpy(COLOURS)


def step(operator, *constants, **attributes):
    return operator, constants, attributes


# It takes -1..1. Like a real network it suffers from other scalings, but unlike one it suffers a lot.
CORE = [
    step("Mul", np.float32([1.5, 1, 0.5])[:, None, None]),
    step("ReduceMean", axes=[1]),
    step("AveragePool", kernel_shape=[8, 8], strides=[8, 8]),
    step("Mul", np.float32(2.5)),
    step("Sin"),
    step("Flatten"),
]


def write_model(path, steps, shape=("n", 3, 112, 112), kind=TensorProto.FLOAT, more=(), metadata=None):
    """`more` is further outputs: (name, operator on the embedding)."""
    nodes, constants = [], []
    for i, (operator, values, attributes) in enumerate(steps):
        held = [numpy_helper.from_array(np.asarray(value), f"c{i}_{j}") for j, value in enumerate(values)]
        nodes.append(helper.make_node(operator, [f"x{i}", *(c.name for c in held)], [f"x{i + 1}"], **attributes))
        constants += held
    last = f"x{len(steps)}"
    nodes += [helper.make_node(operator, [last], [name]) for name, operator in more]
    outputs = [onnx.ValueInfoProto(name=name) for name in (*(name for name, _ in more), last)]
    graph = helper.make_graph(nodes, "theirs", [helper.make_tensor_value_info("x0", kind, shape)], outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def from_scaling(scaling):
    mean, deviation = (np.float32(values)[:, None, None] for values in SCALINGS[scaling])
    return [step("Mul", deviation / np.float32(127.5)), step("Add", mean / np.float32(127.5) - 1)]


TO_FLOAT = step("Cast", to=TensorProto.FLOAT)
CONVENTIONS = {
    **{scaling: ([*from_scaling(scaling), *CORE], {}) for scaling in SCALINGS},
    "channels last": ([step("Transpose", perm=[0, 3, 1, 2]), *CORE], {"shape": ("n", 112, 112, 3)}),
    "float16": ([TO_FLOAT, *CORE, step("Cast", to=TensorProto.FLOAT16)], {"kind": TensorProto.FLOAT16}),
    "uint8": ([TO_FLOAT, *from_scaling("0..255"), *CORE], {"kind": TensorProto.UINT8}),
    "224": ([step("AveragePool", kernel_shape=[2, 2], strides=[2, 2]), *CORE], {"shape": ("n", 3, 224, 224)}),
    "any size": (CORE, {"shape": ("n", 3, "height", "width")}),
    "a norm comes first": (CORE, {"more": [("norm", "ReduceL2")]}),
    "a batch of 4": (CORE, {"shape": (4, 3, 112, 112), "more": [("norm", "ReduceL2")]}),
    "a batch of 1 inside": ([step("Reshape", np.int64([1, 3, 112, 112])), *CORE], {}),
    "our metadata behind other steps": ([*from_scaling("0..1"), *CORE], {"metadata": own_metadata("images")}),
}


def fed(path, **options):
    embedder = OnnxEmbedder(path, ModelOptions(**options))
    settle_scaling(embedder, FACES, PEOPLE)
    return embedder


def assert_is_the_core(embedder, tmp_path, inputs=INPUTS):
    expected = OnnxEmbedder(write_model(tmp_path / "core.onnx", CORE)).forward(inputs)
    assert torch.cosine_similarity(embedder.forward(INPUTS), expected).min() > 0.995


@pytest.mark.parametrize("name", CONVENTIONS)
def test_one_network_behind_any_convention_gives_the_same_embeddings(tmp_path, name):
    steps, options = CONVENTIONS[name]
    assert_is_the_core(fed(write_model(tmp_path / "m.onnx", steps, **options)), tmp_path)


def test_the_narrow_template_gets_the_middle_columns(tmp_path):
    padding = step("Pad", np.int64([0, 0, 0, 8, 0, 0, 0, 8]))
    without_sides = torch.nn.functional.pad(INPUTS[..., 8:104], (8, 8))
    assert_is_the_core(
        fed(write_model(tmp_path / "m.onnx", [padding, *CORE], ("n", 3, 112, 96))), tmp_path, without_sides
    )


def test_options_overrule_and_the_log_says_what_was_chosen(tmp_path, caplog):
    caplog.set_level("INFO", "facenoise")
    steps = [step("Gather", np.int64([2, 1, 0]), axis=1), *CORE]
    path = write_model(tmp_path / "m.onnx", steps, more=[("logits", "Neg")])
    with pytest.raises(UserError, match="name it with --embedding"):
        fed(path)
    assert_is_the_core(fed(path, channels="BGR", embedding="x7"), tmp_path)
    assert "it gets BGR scaled as -1..1, and its embedding is 'x7'" in caplog.text
    variants = [{}, {"channels": "bgr"}, {"scaling": "0..1"}]
    assert len({fed(path, embedding="x7", **options).fingerprint() for options in variants}) == 3


def test_the_scaling_is_found_though_half_the_labels_are_wrong(tmp_path):
    rng = np.random.default_rng(0)
    embedder = OnnxEmbedder(write_model(tmp_path / "m.onnx", [*from_scaling("0..255"), *CORE]))
    settle_scaling(embedder, FACES, np.where(rng.random(120) < 0.5, rng.integers(30, size=120), PEOPLE))
    assert embedder.convention.scaling == "0..255"


@pytest.mark.parametrize(
    "spoiler", [step("Mul", np.float32(0)), step("Div", np.float32(0)), step("RandomNormalLike", seed=1.0)]
)
def test_a_model_that_tells_nobody_apart_is_refused(tmp_path, spoiler):
    with pytest.raises(UserError, match="tells nobody apart"):
        fed(write_model(tmp_path / "m.onnx", [*CORE, spoiler]))


@pytest.mark.parametrize(
    ("steps", "shape", "message"),
    [
        ([step("Identity")], ("n", 512), "is no face embedder"),
        (CORE, ("n", 3, 64, 128), "takes images of 128×64"),
        ([step("Reshape", np.int64([7, 11, 13]))], ("n", 3, 112, 112), "failed on an input of shape"),
        ([step("Unheard")], ("n", 3, 112, 112), "not a usable ONNX file"),
    ],
)
def test_a_failure_is_one_message(tmp_path, capfd, steps, shape, message):
    with pytest.raises(UserError, match=message):
        OnnxEmbedder(write_model(tmp_path / "m.onnx", steps, shape))
    assert capfd.readouterr().err == ""


def test_our_export_states_its_convention(finished_run):
    assert METADATA_KEY in {entry.key for entry in onnx.load(finished_run / "model.onnx").metadata_props}
    assert OnnxEmbedder(finished_run / "model.onnx").convention.is_scaling_known


# arcface_torch's weights


@pytest.fixture(scope="module")
def theirs():
    """A network, and its weights under other names."""
    backbone = Model(backbone="mbf", embedding_size=24).build().eval()
    return backbone, {
        f"layers.{i}.{name.split('.')[-1]}": each for i, (name, each) in enumerate(backbone.state_dict().items())
    }


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


HEAD = {"head.kernel": torch.zeros(24, 5)}
WRAPPERS = {
    "bare": lambda weights: weights,
    "from DDP": lambda weights: prefixed("module.", weights),
    "a training checkpoint": lambda weights: {
        "epoch": 3,
        "state_dict_softmax_fc": HEAD,
        "state_dict_backbone": weights,
    },
    "with its head": lambda weights: {"state_dict": prefixed("model.", weights) | HEAD},
    "without counts": lambda weights: {name: tensor for name, tensor in weights.items() if tensor.dim()},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_are_found_and_recognised(theirs, tmp_path, wrapper):
    backbone, weights = theirs
    torch.save(WRAPPERS[wrapper](weights), tmp_path / "model.pt")
    assert torch.equal(load_backbone(tmp_path / "model.pt")(INPUTS[:1]), backbone(INPUTS[:1]))


def test_verify_and_audit_take_such_weights(theirs, pair_list, faces, tmp_path):
    torch.save(theirs[1], tmp_path / "backbone.pth")
    assert facenoise.verify(tmp_path / "backbone.pth", pair_list)[0].pairs == 40
    assert facenoise.audit(faces, model=tmp_path / "backbone.pth", out=tmp_path / "audit")["images"] == 70


def test_what_cannot_be_loaded_gets_the_right_advice(theirs, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name, content in {"mbf": theirs[1], "other": HEAD, "trap": {"state_dict": Trap()}}.items():
        torch.save(content, tmp_path / f"{name}.pt")
    tiny = Model(backbone="tiny").build()
    for source, message in (
        (tmp_path / "mbf.pt", r"model\.backbone=mbf and model\.embedding_size=24"),
        (tmp_path / "other.pt", "none of the backbones"),
        (tmp_path / "trap.pt", "more than tensors"),
        (write(tmp_path / "m.onnx", ""), "cannot be trained"),
    ):
        with pytest.raises(UserError, match=message):
            initialise_backbone(tiny, source)
    assert not (tmp_path / "ran").exists()
