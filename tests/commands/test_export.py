import cv2
import numpy as np
import onnx
import pytest
import torch
from helpers import picture, write, write_rec
from onnx import TensorProto, helper

import facenoise
from facenoise import UserError
from facenoise.data.formats.opening import open_dataset
from facenoise.data.images import decode
from facenoise.data.loading.augment import to_inputs
from facenoise.data.loading.loader import ImageLoader
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.evaluation.benchmark_files import open_pair_sets
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.exporting import onnx_export
from facenoise.recipe import Model
from facenoise.weights.backbone_files import load_backbone


def with_real_statistics(backbone):
    with torch.no_grad():
        for module in backbone.modules():
            module.momentum = 1.0
        backbone(torch.rand(8, 3, 112, 112) * 2 - 1)
    return backbone


@pytest.mark.parametrize(
    ("name", "size"), [("mobilefacenet", 512), pytest.param("iresnet18", 128, marks=pytest.mark.slow)]
)
def test_insightface_gets_our_embeddings_at_any_batch_size(tmp_path, faces, capfd, name, size):
    backbone = with_real_statistics(Model(backbone=name, embedding_size=size).build())
    path = tmp_path / "m.onnx"
    onnx_export.export_backbone(backbone, path)
    assert list(tmp_path.iterdir()) == [path]
    graph = onnx.load(path).graph
    assert [value.type.tensor_type.shape.dim[0].dim_param for value in (*graph.input, *graph.output)] == ["batch"] * 2

    theirs = pytest.importorskip("insightface.model_zoo.arcface_onnx").ArcFaceONNX(str(path))
    files = sorted(faces.glob("*/00.jpg"))
    pixels = np.stack([decode(file.read_bytes()) for file in files])
    ours = TorchEmbedder(backbone).forward(to_inputs(torch.tensor(pixels))).numpy()
    capfd.readouterr()
    for count in (1, 2, 7):
        found = theirs.get_feat([cv2.imread(str(file)) for file in files[:count]])
        assert torch.cosine_similarity(torch.tensor(found), torch.tensor(ours[:count])).min() > 0.9999
    assert capfd.readouterr().err == ""


def test_a_run_its_checkpoint_and_its_export_verify_alike(finished_run, pair_list, tmp_path):
    assert facenoise.export(finished_run, tmp_path / "m.onnx") < 1e-4
    models = finished_run, max(finished_run.glob("checkpoints/*")), tmp_path / "m.onnx"
    run, checkpoint, exported = (facenoise.verify(model, pair_list)[0] for model in models)
    assert (run.accuracy, run.auc) == (checkpoint.accuracy, checkpoint.auc)
    # Rounding can swap two nearly equal cosines, so the exported file is compared by its cosines.
    np.testing.assert_allclose(exported.cosines, run.cosines, atol=1e-4)
    with pytest.raises(UserError, match="already exists"):
        facenoise.export(finished_run, tmp_path / "m.onnx")


def test_the_check_needs_no_onnxruntime_and_catches_a_wrong_file(finished_run, monkeypatch):
    monkeypatch.setattr(onnx_export, "has_onnxruntime", lambda: False)
    assert onnx_export._difference(load_backbone(finished_run), finished_run / "model.onnx") < 1e-4
    other = Model(backbone="small", embedding_size=32).build()
    assert onnx_export._difference(other, finished_run / "model.onnx") > 0.1


def channel_means(path, *, batch="n", scales_itself=False):
    """Somebody else's embedder, whose output is the mean of each channel."""
    nodes = [helper.make_node("GlobalAveragePool", ["y" if scales_itself else "x"], ["out"])]
    if scales_itself:
        nodes[:0] = [
            helper.make_node("Sub", ["x", "mean"], ["centred"], name="Sub_0"),
            helper.make_node("Mul", ["centred", "gain"], ["y"], name="Mul_1"),
        ]
    constants = [helper.make_tensor(n, TensorProto.FLOAT, [], [v]) for n, v in (("mean", 127.5), ("gain", 1 / 127.5))]
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, [batch, 3, s, s])] for n, s in (("x", 112), ("out", 1))
    ]
    graph = helper.make_graph(nodes, "means", *ends, constants if scales_itself else [])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return OnnxEmbedder(path)


@pytest.mark.parametrize("quirk", [{}, {"batch": 1}, {"batch": 4}, {"scales_itself": True}])
def test_red_is_channel_0_on_every_route(tmp_path, quirk):
    red = write(tmp_path / "folders/a/red.jpg", picture()).read_bytes()
    for source in (tmp_path / "folders", write_rec(tmp_path / "records", [(0, 0, red)])):
        ((_, images),) = ImageLoader(open_dataset(source).images, torch.device("cpu")).load([np.array([0])])
        assert images.mean((0, 2, 3)).tolist() == pytest.approx([1, -1, -1], abs=0.02)
    pairs = write(tmp_path / "folders/pairs.txt", "1 a/red.jpg a/red.jpg\n0 a/red.jpg a/red.jpg\n" * 10)
    facenoise.pack(pairs, tmp_path / "red.bin")
    for pair_set in open_pair_sets([pairs, tmp_path / "red.bin"]):
        with_mirror = embed_pair_set(channel_means(tmp_path / "m.onnx", **quirk), pair_set)
        assert with_mirror[0].tolist() == pytest.approx([2, -2, -2], abs=0.04)


def test_a_damaged_onnx_file(tmp_path, pair_list):
    with pytest.raises(UserError, match="not a usable ONNX file"):
        facenoise.verify(write(tmp_path / "m.onnx", "junk"), pair_list)
