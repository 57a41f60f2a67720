"""Tests with ONNX files that other trainers exported."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from coded_faces import photo
from helpers import write
from onnx import TensorProto, helper, numpy_helper

from facenoise import UserError
from facenoise.data.dataset import Dataset, remap
from facenoise.data.images import MemoryImages, decode, encode_png
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import CPU
from facenoise.embedding.conventions import METADATA_KEY, SCALINGS, ModelOptions, own_metadata, possible_formats
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.scaling_trial import find_pixel_format

PEOPLE = np.arange(120) // 4
FACES = MemoryImages([photo(person, i) for i, person in enumerate(PEOPLE)])
COLOURS = np.float32([1, 0.6, 0.3])[:, None, None]  # The tint makes the channel order matter.
INPUTS = to_inputs(torch.from_numpy(np.stack([decode(face) for face in FACES.encoded[:5]]))) * torch.from_numpy(COLOURS)


def step(operator, *constants, **attributes):
    return operator, constants, attributes


# This network takes -1..1. Other scalings harm it, as they harm a real network, but by much more.
CORE = [
    step("Mul", np.float32([1.5, 1, 0.5])[:, None, None]),
    step("ReduceMean", axes=[1]),
    step("AveragePool", kernel_shape=[8, 8], strides=[8, 8]),
    step("Mul", np.float32(2.5)),
    step("Sin"),
    step("Flatten"),
]


def write_model(path, steps, shape=("n", 3, 112, 112), kind=TensorProto.FLOAT, more=(), metadata=None):
    """Write a model of `steps`. `more` lists further outputs, as (name, operator applied to the embedding)."""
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


SWAP = step("Gather", np.int64([2, 1, 0]), axis=1)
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


def fed(path, images=FACES, people=PEOPLE, **options):
    return open_embedder(path, CPU, lambda: Dataset(images, *remap(people)), ModelOptions(**options))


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
    steps = [SWAP, *CORE]
    path = write_model(tmp_path / "m.onnx", steps, more=[("logits", "Neg")])
    with pytest.raises(UserError, match="name it with --embedding"):
        fed(path)
    assert_is_the_core(fed(path, channels="BGR", embedding="x7"), tmp_path)
    assert "model gets BGR scaled as -1..1, and its embedding is 'x7'" in caplog.text
    variants = [{}, {"channels": "bgr"}, {"scaling": "0..1"}]
    assert len({fed(path, embedding="x7", **options).fingerprint() for options in variants}) == 3


def test_the_scaling_is_found_though_half_the_labels_are_wrong(tmp_path):
    rng = np.random.default_rng(0)
    path = write_model(tmp_path / "m.onnx", [*from_scaling("0..255"), *CORE])
    embedder = fed(path, FACES, np.where(rng.random(120) < 0.5, rng.integers(30, size=120), PEOPLE))
    assert embedder.formats == [("rgb", "0..255")]


def tinted_faces(people):
    """Each person's pattern is in red and green. Blue, which the core weighs least, holds a stranger's."""
    encoded = []
    for i, person in enumerate(people):
        own, stranger = decode(photo(person, i))[..., 0], decode(photo(1000 + i, i))[..., 0]
        encoded.append(encode_png(np.stack([own, own, stranger], axis=2)))
    return MemoryImages(encoded)


@pytest.mark.parametrize("scaling", ["-1..1", "0..1"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_the_order_of_colours_is_found_with_the_scaling(tmp_path, channels, scaling):
    steps = [*[SWAP] * (channels == "bgr"), *from_scaling(scaling), *CORE]
    path = write_model(tmp_path / "m.onnx", steps)
    embedder = fed(path, tinted_faces(PEOPLE), PEOPLE)
    assert embedder.formats == [(channels, scaling)]


class Simulated(ImageEmbedder):
    """An embedder that reads the person from the first pixel, and adds each format's noise to their vector."""

    def __init__(self, noise):
        self.formats = possible_formats(None, None)
        self.noise = noise
        self.counts = Counter()

    def fingerprint(self):
        return str(self.noise)

    def forward(self, images):
        pixels = self.formats[0]
        self.counts[str(pixels)] += len(images)
        rows = []
        for person, number in (images[:, :2, 0, 0] * 127.5 + 127.5).round().int().tolist():
            noise = np.random.default_rng([person, number + 1, *str(pixels).encode()]).normal(size=64)
            rows.append(np.random.default_rng(person).normal(size=64) + self.noise.get(str(pixels), 4) * noise)
        return torch.tensor(np.array(rows))


def simulated_trial(noise, people=240):
    faces = [np.full((112, 112, 3), (i // 4, i % 4, 0), np.uint8) for i in range(4 * people)]
    embedder = Simulated(noise)
    data = Dataset(MemoryImages(list(map(encode_png, faces))), *remap(np.arange(len(faces)) // 4))
    return str(find_pixel_format(embedder, data).pixels), embedder.counts


def test_a_clear_winner_takes_few_faces_and_a_close_one_takes_more():
    chosen, counts = simulated_trial({"BGR 0..1": 1})
    assert (chosen, set(counts.values())) == ("BGR 0..1", {60})
    chosen, counts = simulated_trial({"RGB -1..1": 1.05, "RGB imagenet": 1})  # The separations differ by 5%.
    assert chosen == "RGB imagenet"
    assert counts["RGB -1..1"] == counts["RGB imagenet"] > 120
    assert counts["BGR 0..1"] == 60


def test_a_second_trial_on_the_same_faces_embeds_nothing():
    assert simulated_trial({"BGR 0..1": 1}, people=15)[1]
    assert simulated_trial({"BGR 0..1": 1}, people=15) == ("BGR 0..1", {})


def test_people_with_one_image_each_still_rule_out_a_scaling_that_blinds_the_model(tmp_path):
    path = write_model(tmp_path / "m.onnx", [*from_scaling("0..255"), *CORE])
    embedder = fed(path, MemoryImages(FACES.encoded[::4]), np.arange(30))
    assert embedder.formats == [("rgb", "0..255")]


@pytest.mark.parametrize("images", [FACES.encoded[:8], [b"not an image"] * 8])
def test_with_nothing_to_go_by_the_likeliest_format_stays(tmp_path, images):
    path = write_model(tmp_path / "m.onnx", CORE)
    embedder = fed(path, MemoryImages(images), np.zeros(8, int))
    assert embedder.formats == [("rgb", "-1..1")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scaling"), [("mobilefacenet", "imagenet"), ("edgeface_xs", "-1..1")])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_the_formats_of_real_models_are_found(shared, unpacked, tmp_path, name, scaling, channels):
    model = onnx.load(shared / f"models/{name}.onnx")
    if channels == "bgr":
        model.graph.initializer.append(numpy_helper.from_array(np.int64([2, 1, 0]), "swap"))
        model.graph.node.insert(0, helper.make_node("Gather", ["bgr", "swap"], [model.graph.input[0].name], axis=1))
        model.graph.input[0].name = "bgr"
    onnx.save(model, tmp_path / "m.onnx")
    folders = sorted((unpacked / "cfp-112/Data/Images").iterdir())[:30]
    faces = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.jpg"))[-6:-2]]
    path = tmp_path / "m.onnx"
    embedder = fed(path, MemoryImages(faces), PEOPLE)
    assert embedder.formats == [(channels, scaling)]


@pytest.mark.parametrize(
    "spoiler", [step("Mul", np.float32(0)), step("Div", np.float32(0)), step("RandomNormalLike", seed=1.0)]
)
def test_a_model_that_tells_nobody_apart_is_refused(tmp_path, spoiler):
    path = write_model(tmp_path / "m.onnx", [*CORE, spoiler])
    with pytest.raises(UserError, match="tells nobody apart"):
        fed(path)
    assert fed(path, scaling="0..1").formats == [("rgb", "0..1")]


@pytest.mark.parametrize(
    ("steps", "shape", "message"),
    [
        ([step("Identity")], ("n", 512), "is no face embedder"),
        (CORE, ("n", 3, 64, 128), "takes images of 128×64"),
        ([step("Reshape", np.int64([7, 11, 13]))], ("n", 3, 112, 112), "failed on an input of shape .* Check that"),
        ([step("Unheard")], ("n", 3, 112, 112), "not a usable ONNX file .* Upgrade onnxruntime"),
    ],
)
def test_a_failure_is_one_message(tmp_path, capfd, steps, shape, message):
    with pytest.raises(UserError, match=message):
        OnnxEmbedder(write_model(tmp_path / "m.onnx", steps, shape))
    assert capfd.readouterr().err == ""


def test_a_cut_file_and_missing_weights_each_get_their_own_cure(tmp_path):
    path = write_model(tmp_path / "m.onnx", CORE)
    for content in (path.read_bytes()[:100], b""):
        with pytest.raises(UserError, match="cut or damaged"):
            OnnxEmbedder(write(tmp_path / "cut.onnx", content))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    (tmp_path / "m.data").unlink()
    with pytest.raises(UserError, match=r"m\.data.* in a second file"):
        OnnxEmbedder(path)


def test_our_export_states_its_convention(finished_run):
    assert METADATA_KEY in {entry.key for entry in onnx.load(finished_run / "model.onnx").metadata_props}
    assert OnnxEmbedder(finished_run / "model.onnx").formats == [("rgb", "-1..1")]


def test_the_log_does_not_describe_the_format_of_our_own_run(finished_run, caplog):
    caplog.set_level("INFO", "facenoise")
    state = max(finished_run.glob("checkpoints/*/state.pt"))
    for model in (finished_run, state.parent, state):
        open_embedder(model, CPU, pytest.fail)
    assert "model gets" not in caplog.text
