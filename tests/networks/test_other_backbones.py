"""ViTs, a function of the user's, timm's networks, and the further margins."""

import math
import sys
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY
from torch import nn
from torch.testing import assert_close
from toy import passing_net

import facenoise
from facenoise import UserError, load_recipe
from facenoise.data.formats.cifar import open_cifar
from facenoise.data.loading.augment import to_inputs
from facenoise.embedding.frozen_features import FeatureLoader
from facenoise.networks import vit
from facenoise.networks.backbones import BACKBONES
from facenoise.networks.folding import folded_copy
from facenoise.networks.outside_backbones import frozen_timm
from facenoise.recipe import Head, Model

IMAGES = torch.rand(3, 3, 112, 112, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("vit_t", 19_137_792),
        ("vit_s", 76_023_296),
        ("vit_b", 113_833_472),
        ("vit_l", 255_684_352),
        ("iresnet200", 118_833_920),
    ],
)
def test_a_network_has_as_many_weights_as_arcface_torchs(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Model(backbone=name).build().parameters()) == count


def test_a_vits_attention_is_the_formula():
    block = vit.Block(16, drop_path=0)
    tokens = torch.randn(1, 5, 16)
    queries, keys, values = block.queries_keys_values(tokens)[0].split(16, dim=1)
    heads = [slice(2 * head, 2 * head + 2) for head in range(8)]
    mixed = [(queries[:, head] @ keys[:, head].T / math.sqrt(2)).softmax(1) @ values[:, head] for head in heads]
    assert_close(block._attend(tokens)[0], block.projection(torch.cat(mixed, dim=1)))


@pytest.fixture
def small_vit(monkeypatch):
    monkeypatch.setitem(BACKBONES, "vit_t", partial(vit.vit, size=vit.Size(16, 2, 0.3)))


@pytest.mark.parametrize("name", ["vit_t", pytest.param("iresnet18", marks=pytest.mark.slow)])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(small_vit, name):
    def gradients_and_kept(checkpointing):
        torch.manual_seed(0)
        backbone = Model(backbone=name, embedding_size=8, checkpointing=checkpointing).build()
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
        ):
            backbone(IMAGES)[0].sum().backward()
        return [parameter.grad for parameter in backbone.parameters() if parameter.requires_grad], len(kept)

    (expected, all_kept), (found, kept) = gradients_and_kept(False), gradients_and_kept(True)
    assert_close(found, expected)
    assert kept < all_kept / 1.5


class Own(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 16, 16)
        self.linear = nn.Linear(4 * 7 * 7, width)

    def forward(self, images):
        features = self.conv(images).relu()
        return self.linear(features.view(len(features), -1))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", [Own, "vit_t"])
def test_such_a_run_resumes_verifies_and_exports(small_vit, faces, pair_list, tmp_path, monkeypatch, backbone):
    recipe = load_recipe("ms1mv0_triage", TINY)
    recipe = replace(recipe, model=Model(backbone=backbone, embedding_size=32))
    train = partial(facenoise.train, recipe, data=faces, eval=[pair_list], out=tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("facenoise.engine.monitor.Monitor.round_done", Mock(side_effect=KeyboardInterrupt))
        train()
    if backbone is Own:
        with pytest.raises(UserError, match="function:Own, and no stored file holds its code"):
            facenoise.verify(tmp_path / "run", pair_list)
    auc = train()["verification"][0]["auc"]
    facenoise.export(tmp_path / "run", tmp_path / "m.onnx")
    for model in (tmp_path / "run", tmp_path / "m.onnx"):
        assert facenoise.verify(model, pair_list)[0].auc == pytest.approx(auc, abs=0.01)


@pytest.mark.parametrize(
    "function",
    [
        lambda: Own(8),
        Own,
        partial(Own, width=8),
        lambda size, rate: Own(size),
        lambda *, embedding_size: Own(embedding_size),
    ],
)
def test_a_function_gets_what_it_asks_for(function):
    assert Model(backbone=function, embedding_size=8).build()(IMAGES).shape == (3, 8)
    assert "0x" not in replace(load_recipe("demo"), model=Model(backbone=function)).as_dict()["model"]["backbone"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": lambda: Own(8)}, r"the shape \(8,\), but model.embedding_size is 512"),
        ({"backbone": lambda: None}, "must return a torch.nn.Module"),
        ({"backbone": lambda: nn.Linear(5, 512)}, "must take"),
        ({"backbone": lambda a, b, c: None}, "may ask only for"),
        ({"backbone": Own, "dropout": 0.1}, "takes no `dropout`"),
        ({"backbone": Own(8)}, "a function that makes a module"),
        ({"backbone": "mbf", "pretrained": True}, "is for timm"),
    ],
)
def test_a_bad_backbone_gets_a_clear_error(options, message):
    with pytest.raises(UserError, match=message):
        Model(**options).build()


class NormWithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.fixture
def timm(monkeypatch):
    """A stand-in with timm's interface. It records what it was asked for, and what its network was given."""

    def create_model(name, pretrained, num_classes):
        network = nn.Sequential(nn.Conv2d(3, 6, 16, 16), NormWithActivation(6), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        network.pretrained_cfg = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 0.1)}
        network.register_forward_pre_hook(lambda _, inputs: module.given.append(inputs[0]))
        module.asked.append((name, pretrained, num_classes))
        return network

    module = SimpleNamespace(asked=[], given=[], create_model=create_model, __spec__=ModuleSpec("timm", None))
    module.is_model = lambda name: name.endswith("net")
    module.list_models = lambda _: ["net"]
    module.get_pretrained_cfg = lambda _: None
    monkeypatch.setitem(sys.modules, "timm", module)
    yield module
    frozen_timm.cache_clear()


def test_timms_network_gets_its_own_scaling_and_folds_unharmed(timm):
    backbone = Model(backbone="timm:net", embedding_size=8).build().eval()
    backbone(torch.ones(1, 3, 112, 112))
    assert timm.given[-1][0, :, 0, 0].tolist() == pytest.approx([1.8, 3.2, 7])
    assert_close(folded_copy(backbone)(IMAGES), backbone(IMAGES))
    for name in ("timm:nte", "timm:hf-hub:somebody/net"):
        with pytest.raises(UserError, match="timm has no network"):
            Model(backbone=name).build()


def test_only_a_new_run_downloads_timms_weights(timm, train, pair_list, tmp_path):
    train("model.backbone=timm:net", "model.pretrained=true", "schedule.epochs=1", recipe="ms1mv0_arcface")
    facenoise.verify(tmp_path / "run", pair_list)
    assert timm.asked == [("net", True, 0), ("net", False, 0)]


def test_frozen_features_are_the_network_s_and_each_image_is_embedded_once(timm, cifar):
    data = open_cifar("cifar10", cifar)
    FeatureLoader("net", data.select(np.arange(50)).images, torch.device("cpu"))
    embedded = []
    for _ in range(2):
        timm.given.clear()
        loader = FeatureLoader("net", data.images, torch.device("cpu"))
        embedded.append(sum(map(len, timm.given)))
    assert embedded[0] - embedded[1] == len(data) - 50
    assert embedded[1] < 10  # These images only identify the network.

    ids = np.array([70, 3, 199])
    ((_, features),) = loader.load([ids])
    network, _ = frozen_timm("net")
    expected = network.eval()(to_inputs(torch.from_numpy(data.images.array()[ids])))
    assert_close(features, expected, atol=0.03, rtol=0.03)  # The features may be computed in bf16.


def test_a_recipe_learns_from_frozen_features_and_repeats_with_a_warm_cache(timm, cifar, tmp_path):
    settings = ["model.backbone=frozen-timm:net", "schedule.batch_size=32", "schedule.epochs=5", "data.noise_rate=0.2"]
    first, second = (
        facenoise.train("frozen_cifar10_ce", data=cifar, out=tmp_path / name, settings=settings) for name in "ab"
    )
    assert first["accuracy"]["cifar10"] > 50
    assert first["history"][-1]["figures"] == second["history"][-1]["figures"]


# Margins


def embeddings_and_labels():
    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(12, 6, generator=generator) * torch.linspace(0.5, 3, 12)[:, None]
    return embeddings.requires_grad_(), torch.randint(6, (12,), generator=generator)


def slow_losses(embeddings, labels, with_margin):
    losses = []
    for row, (cosines, label) in enumerate(zip(F.normalize(embeddings), labels, strict=True)):
        logits = [with_margin(cosine, row) if place == label else cosine for place, cosine in enumerate(cosines)]
        losses.append(F.cross_entropy(8 * torch.stack(logits), label))
    return torch.stack(losses)


def test_adaface_is_its_formula_with_its_gradient():
    embeddings, labels = embeddings_and_labels()
    lengths = embeddings.detach().norm(dim=1)
    quality = (0.333 * (lengths - lengths.mean()) / (lengths.std(correction=0) + 1e-3)).clamp(-1, 1)
    expected = slow_losses(
        embeddings, labels, lambda cosine, i: (cosine.acos() - 0.4 * quality[i]).cos() - 0.4 * quality[i] - 0.4
    )
    logits = passing_net(6, Head(kind="adaface", scale=8, learn_scale=False, margin=0.4))(embeddings)
    for found in (logits.margin_loss(labels), logits.margin_loss(labels[:, None])[:, 0]):
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
        gradients = [torch.autograd.grad(each.sum(), embeddings, retain_graph=True) for each in (found, expected)]
        assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert_close(logits.rows(slice(4, 8)).margin_loss(labels[4:8]), expected[4:8], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "combined", "margins": (1.05, 0.2, 0.1)},
        {"kind": lambda cosine, _: (1.05 * cosine.acos() + 0.2).cos() - 0.1},
    ],
)
def test_the_combined_margin_and_one_of_your_own(options):
    embeddings, labels = embeddings_and_labels()
    expected = slow_losses(embeddings, labels, lambda cosine, _: (1.05 * cosine.acos() + 0.2).cos() - 0.1)
    assert_close(
        passing_net(6, Head(scale=8, learn_scale=False, **options))(embeddings).margin_loss(labels),
        expected,
        rtol=1e-4,
        atol=1e-4,
    )
