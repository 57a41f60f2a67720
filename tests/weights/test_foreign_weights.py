"""Files of weights that other trainers saved."""

import argparse
import os
import pickle
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import write

import facenoise
from facenoise import UserError
from facenoise.alignment.weights import load_weights
from facenoise.data.images import decode
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import CPU
from facenoise.embedding.conventions import ModelOptions, PixelFormat
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.scaling_trial import Choice
from facenoise.recipe import Model
from facenoise.weights import foreign_weights
from facenoise.weights.backbone_files import initialise_backbone, load_backbone

IMAGES = torch.rand(2, 3, 112, 112, generator=torch.Generator().manual_seed(0)) * 2 - 1
HEAD = {"head.kernel": torch.zeros(24, 5)}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 38000000\n"


def with_distinct_weights(name):
    """Return a backbone in which swapping any two tensors would change the embeddings."""
    backbone = Model(backbone=name, embedding_size=24).build().eval()
    for tensor in backbone.state_dict().values():
        if tensor.dim() == 1:
            tensor += 0.1 * torch.rand_like(tensor)
    return backbone


@pytest.fixture(scope="module")
def tiny():
    return with_distinct_weights("tiny")


def arcface_torch_names(backbone):
    """Return our name for each of theirs."""
    return [names for name, names in foreign_weights._namings() if name == backbone][-1]


@pytest.mark.parametrize(
    ("backbone", "theirs", "ours"),
    [
        ("iresnet50", "prelu.weight", "2.weight"),
        ("iresnet50", "layer2.0.downsample.1.running_var", "6.shortcut.1.running_var"),
        ("iresnet50", "layer3.13.bn2.bias", "23.branch.2.bias"),
        ("iresnet50", "features.weight", "31.weight"),
        ("mbf", "layers.5.layers.5.layers.1.layers.2.weight", "17.layers.5.weight"),
        ("mbf", "conv_sep.layers.0.weight", "21.weight"),
        ("mbf", "features.layers.2.weight", "28.weight"),
        ("vit_s", "mask_token", "0.hidden_token"),
        ("vit_s", "blocks.10.norm2.weight", "0.blocks.10.perceptron_norm.weight"),
        ("vit_s", "feature.2.weight", "5.weight"),
    ],
)
def test_arcface_torchs_names_map_to_the_same_layers(backbone, theirs, ours):
    assert arcface_torch_names(backbone)[theirs] == ours


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def test_arcface_torchs_weights_load_from_safetensors_which_sorts_them(tmp_path):
    backbone = with_distinct_weights("mbf")
    weights = backbone.state_dict()
    theirs = {name: weights[ours] for name, ours in arcface_torch_names("mbf").items()}
    safetensors.torch.save_file(prefixed("model.net.", theirs) | HEAD, tmp_path / "model.SafeTensors")
    assert torch.equal(load_backbone(tmp_path / "model.SafeTensors")(IMAGES), backbone(IMAGES))


WRAPPERS = {
    "bare": lambda weights: weights,
    "in reverse order": lambda weights: dict(reversed(weights.items())),
    "from DDP and torch.compile": lambda weights: prefixed("module._orig_mod.", weights),
    "a training checkpoint": lambda weights: {"epoch": 3, "state_dict_softmax_fc": HEAD, "backbone": weights},
    "with its head": lambda weights: {"state_dict": prefixed("model.", weights) | HEAD},
    "without counts": lambda weights: {name: tensor for name, tensor in weights.items() if tensor.dim()},
    "beside settings": lambda weights: {
        "state_dict": weights,
        "hyper_parameters": argparse.Namespace(lr=0.1, data=Path("faces")),
        "best": np.float64(0.99),
        "callbacks": {argparse.ArgumentParser: {}},
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_are_found_and_recognised(tiny, tmp_path, wrapper):
    torch.save(WRAPPERS[wrapper](tiny.state_dict()), tmp_path / "model.ckpt")
    assert torch.equal(load_backbone(tmp_path / "model.ckpt")(IMAGES), tiny(IMAGES))


def test_the_same_shapes_under_unknown_names_are_not_taken_for_the_same_network(tiny, tmp_path):
    torch.save({f"w{i}": each for i, each in enumerate(tiny.state_dict().values()) if each.dim()}, tmp_path / "m.pt")
    with pytest.raises(UserError, match="none of the backbones"):
        load_backbone(tmp_path / "m.pt")


def test_verify_and_audit_take_such_weights_and_try_their_pixel_formats(tiny, pair_list, faces, tmp_path, caplog):
    caplog.set_level("INFO", "facenoise")
    torch.save(tiny.state_dict(), tmp_path / "backbone.pth")
    assert facenoise.verify(tmp_path / "backbone.pth", pair_list)[0].pairs == 40
    assert facenoise.audit(faces, model=tmp_path / "backbone.pth", out=tmp_path / "audit")["images"] == 70
    assert caplog.text.count("Trying 8 pixel formats") == 2
    told = open_embedder(tmp_path / "backbone.pth", CPU, pytest.fail, ModelOptions("bgr", "0..1"))
    torch.testing.assert_close(told.forward(IMAGES), tiny((IMAGES.flip(1) + 1) / 2), atol=1e-4, rtol=1e-4)


def test_no_object_in_a_file_runs(tiny, tmp_path):
    class Call:
        def __init__(self, function, argument):
            self.function = function
            self.argument = argument

        def __reduce__(self):
            return self.function, (str(tmp_path / "ran"), self.argument)

    torch.save({"state_dict": tiny.state_dict(), "hook": Call(open, "w")}, tmp_path / "skipped.pt")
    torch.save({"state_dict": tiny.state_dict(), "hook": Call(os.mkdir, 0o700)}, tmp_path / "refused.pt")
    assert torch.equal(load_backbone(tmp_path / "skipped.pt")(IMAGES), tiny(IMAGES))
    with pytest.raises(UserError, match=r"mkdir could run code.* save the weights alone"):
        load_backbone(tmp_path / "refused.pt")
    assert not (tmp_path / "ran").exists()


def cut(path):
    write(path, path.read_bytes()[: path.stat().st_size // 2])


def write_zip(_, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.onnx", "a model")


OLD_FORMAT = {"_use_new_zipfile_serialization": False}
UNUSABLE = {
    "another backbone": (torch.save, r"model\.backbone=tiny and model\.embedding_size=24"),
    "a head": (lambda _, path: torch.save(HEAD, path), "none of the backbones"),
    "a whole model": (lambda _, path: torch.save(torch.nn.PReLU(), path), r"PReLU could run code.* weights alone"),
    "an old file with settings": (
        lambda weights, path: torch.save([weights, argparse.Namespace()], path, **OLD_FORMAT),
        r"argparse\.Namespace could run code",
    ),
    "a newer pickle": (lambda weights, path: torch.save(weights, path, pickle_protocol=4), "weights alone"),
    "a plain pickle": (lambda _, path: write(path, pickle.dumps({"a": 1})), "weights alone"),
    "a zip archive": (write_zip, "Unzip it"),
    "Keras": (lambda _, path: write(path, b"\x89HDF\r\n\x1a\n" + bytes(500)), "neither a PyTorch.* ONNX"),
    "a web page": (lambda _, path: write(path, "\n<!DOCTYPE html><html>"), "is a web page"),
    "empty": (lambda _, path: write(path, b""), "cut or damaged"),
    "cut": (lambda weights, path: (torch.save(weights, path), cut(path)), "cut or damaged"),
    "cut and old": (lambda weights, path: (torch.save(weights, path, **OLD_FORMAT), cut(path)), "cut or damaged"),
    "cut safetensors": (lambda weights, path: (safetensors.torch.save_file(weights, path), cut(path)), "cut or dam"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_what_cannot_be_loaded_gets_advice_that_fits(tiny, tmp_path, case):
    save, message = UNUSABLE[case]
    save(tiny.state_dict(), tmp_path / "model.pt")
    with pytest.raises(UserError, match=message) as error:
        initialise_backbone(Model(backbone="small").build(), tmp_path / "model.pt")
    assert ("Restore" in str(error.value)) == message.startswith("cut")


def test_an_onnx_file_gives_no_pytorch_weights(tiny, tmp_path):
    with pytest.raises(UserError, match="has no PyTorch weights"):
        initialise_backbone(tiny, write(tmp_path / "m.onnx", ""))


@pytest.mark.parametrize("name", ["m.onnx", "m.pt", "m.safetensors", "m.npz", "run/checkpoints/1/state.pt"])
def test_a_git_lfs_pointer_is_named(tmp_path, pair_list, name):
    write(tmp_path / name, LFS_POINTER)
    with pytest.raises(UserError, match="is a Git LFS pointer"):
        facenoise.verify(tmp_path / name.split("/")[0], pair_list)


def test_a_git_lfs_pointer_is_named_in_the_place_of_the_detector(tmp_path):
    with pytest.raises(UserError, match="is a Git LFS pointer"):
        load_weights(write(tmp_path / "retinaface.pth", LFS_POINTER))


def test_running_out_of_memory_is_not_blamed_on_the_file(tiny, tmp_path, pair_list, monkeypatch):
    torch.save(tiny.state_dict(), tmp_path / "model.pt")
    failure = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.")
    monkeypatch.setattr(torch, "load", Mock(side_effect=failure))
    with pytest.raises(UserError, match="The machine ran out of memory"):
        facenoise.verify(tmp_path / "model.pt", pair_list)


@pytest.mark.slow
def test_an_export_claims_no_pixel_format_and_int8_is_calibrated_in_the_one_found(tiny, faces, tmp_path, monkeypatch):
    torch.save(tiny.state_dict(), tmp_path / "model.pt")
    found = PixelFormat("bgr", "0..255")
    monkeypatch.setattr("facenoise.embedding.scaling_trial._choose", lambda *_: Choice(found, ""))
    facenoise.export(tmp_path / "model.pt", tmp_path / "m.onnx", precision="int8", data=faces)
    exported = OnnxEmbedder(tmp_path / "m.onnx")
    assert len(exported.formats) == 8
    crops = to_inputs(torch.from_numpy(decode(next(faces.glob("*/*.jpg")).read_bytes())[None]))
    assert torch.cosine_similarity(exported.fed_as(found).forward(crops), tiny(found.convert(crops))) > 0.98
