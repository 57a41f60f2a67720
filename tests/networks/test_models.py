import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from facenoise.networks.backbones import BACKBONES, Model
from facenoise.networks.head import ShardedHead
from facenoise.networks.logits import Head, _LogSumExp


@pytest.mark.parametrize(
    ("backbone", "size", "count"),
    [
        ("mobilefacenet", 128, 1_003_136),
        ("mobilefacenet", 512, 1_200_512),
        ("mbf", 512, 2_059_520),
        ("iresnet18", 512, 24_025_600),
        ("iresnet50", 512, 43_590_848),
    ],
)
def test_parameter_counts_are_the_published_ones(backbone, size, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Model(backbone=backbone, embedding_size=size).build().parameters()) == count


def test_mobilefacenet_does_221_million_multiply_adds():
    with FlopCounterMode(display=False) as counter:
        Model(embedding_size=128).build().eval()(torch.zeros(1, 3, 112, 112))
    assert round(counter.get_total_flops() / 2e6) == 221


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_embeds_a_crop(backbone):
    with torch.device("meta"):
        width = 512 if backbone.startswith("preact") else 24
        assert Model(backbone=backbone, embedding_size=width).build()(torch.zeros(2, 3, 112, 112)).shape == (2, width)


@given(st.sampled_from(["arcface", "cosface"]), st.floats(0, 0.8), st.integers(0, 99))
def test_the_loss_matches_a_slow_version(kind, margin, seed):
    torch.manual_seed(seed)
    head = ShardedHead(Head(kind=kind, margin=margin, learn_scale=False), 5, 3)
    embeddings, labels = torch.randn(6, 3), torch.arange(6) % 5
    losses = head(embeddings).with_margin(labels).cross_entropy(labels)
    for embedding, label, loss in zip(embeddings, labels, losses, strict=True):
        cosines = F.cosine_similarity(embedding, head.centres).tolist()
        angle = math.acos(min(max(cosines[label], -1), 1))
        if kind == "cosface":
            cosines[label] -= margin
        elif angle + margin <= math.pi:
            cosines[label] = math.cos(angle + margin)
        else:
            cosines[label] -= margin * math.sin(margin)
        expected = math.log(sum(math.exp(32 * cosine) for cosine in cosines)) - 32 * cosines[label]
        assert loss.item() == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("options", [{}, {"kind": "cosface", "filter": 0.4, "sub_centres": 2}])
@pytest.mark.parametrize("classes", [torch.arange(6) % 5, torch.arange(12).view(6, 2) % 5])
def test_a_learned_scale_starts_at_4_and_gives_a_fixed_one_s_loss(options, classes):
    learned = ShardedHead(Head(learn_scale=True, **options), 5, 3)
    fixed = ShardedHead(Head(scale=4, learn_scale=False, **options), 5, 3)
    fixed.centres.data.copy_(learned.centres)
    embeddings = torch.randn(6, 3)
    torch.testing.assert_close(learned(embeddings).margin_loss(classes), fixed(embeddings).margin_loss(classes))


def test_a_learned_scale_gets_no_gradient_from_the_margin():
    head = ShardedHead(Head(kind="cosface", learn_scale=True), 5, 3)
    embeddings = torch.randn(5, 3)
    head(embeddings).margin_loss(torch.arange(5)).sum().backward()

    cosines = F.normalize(embeddings) @ F.normalize(head.centres.detach()).T
    softmax = (4 * (cosines - 0.5 * torch.eye(5))).softmax(1)
    by_scale = (softmax * cosines).sum() - cosines.trace()
    torch.testing.assert_close(head.scale_logit.grad, by_scale * 4 * (1 - 4 / 32))


@pytest.mark.parametrize("limit", [2, 32])
def test_a_learned_scale_stays_under_its_limit(limit):
    head = ShardedHead(Head(scale=limit, learn_scale=True), 5, 3)
    assert 0 < head.scale < limit
    head.scale_logit.data.fill_(100)
    assert head.scale == limit


def test_the_margin_is_never_a_reward():
    cosine = torch.linspace(0, math.pi, 1801, dtype=torch.double).cos()
    target = cosine - Head().penalty(cosine)
    assert (target.diff() <= 0).all()
    assert (target <= cosine).all()


def test_gradients_are_finite_at_the_extremes():
    head, labels = ShardedHead(Head(), 3, 4), torch.zeros(3, dtype=torch.long)
    embeddings = (torch.tensor([[1.0], [-1.0], [0.0]]) * head.centres[0].detach()).requires_grad_()
    head(embeddings).with_margin(labels).cross_entropy(labels).sum().backward()
    assert embeddings.grad.isfinite().all()
    assert head.centres.grad.isfinite().all()


def test_the_reductions_match_the_dense_logits():
    head, embeddings, weights = ShardedHead(Head(learn_scale=False), 9, 4), torch.randn(5, 4), torch.rand(9, 2)
    logits, dense = head(embeddings).times(0.5), 16 * F.normalize(embeddings) @ F.normalize(head.centres).T
    classes = torch.randint(9, (5, 3))
    torch.testing.assert_close(logits.logsumexp(), dense.logsumexp(1))
    torch.testing.assert_close(logits.take(classes), dense.gather(1, classes))
    torch.testing.assert_close(logits.topk(2), tuple(dense.topk(2)))
    torch.testing.assert_close(logits.class_sum(weights), dense.softmax(1) @ weights)


def test_a_class_scores_as_its_nearest_sub_centre():
    head, embeddings = ShardedHead(Head(sub_centres=3, learn_scale=False), 5, 4), torch.randn(6, 4)
    cosines = F.cosine_similarity(embeddings[:, None, None], head.centres.view(5, 3, 4), dim=3)
    torch.testing.assert_close(head(embeddings).take(torch.arange(5).repeat(6, 1)), 32 * cosines.amax(2))


def test_the_filter_ignores_close_other_classes_but_never_the_target():
    head, label = ShardedHead(Head(filter=0.4, margin=0, learn_scale=False), 3, 2), torch.tensor([0])
    head.centres.data = torch.tensor([[1.0, 0], [0.8, 0.6], [0.28, 0.96]])
    logits = head(torch.tensor([[1.0, 0]])).with_margin(label).take(torch.tensor([[0, 1, 2]]))
    assert logits[0].tolist() == pytest.approx([32, 0, 32 * 0.28])


@given(st.integers(0, 999), st.floats(0.05, 0.9))
def test_partial_fc_is_the_softmax_over_the_batch_and_a_sample(seed, rate):
    torch.manual_seed(seed)
    head, embeddings, labels = ShardedHead(Head(sample_rate=rate), 50, 4), torch.randn(8, 4), torch.randint(20, (8,))
    every = torch.arange(50).repeat(8, 1)
    dense = head(embeddings).take(every)
    with head.using(head.draw(labels, seed)):
        logits = head(embeddings)
        torch.testing.assert_close(head.eval()(embeddings).take(every), dense)  # Scans see every class.
    used = logits.take(every)[0] > -1e6
    assert used[labels].all()
    assert 0.6 * rate * 50 <= used.sum() <= math.ceil(rate * 50) + 8
    expected = F.cross_entropy(dense.where(used, -math.inf), labels, reduction="none")
    torch.testing.assert_close(logits.cross_entropy(labels), expected)
    logits.cross_entropy(labels).sum().backward()
    assert not head.centres.grad[~used].any()


def test_partial_fc_samples_every_class_evenly():
    head, counts = ShardedHead(Head(sample_rate=0.1), 95, 2), torch.zeros(95)
    for seed in range(1000):
        with head.using(head.draw(torch.tensor([0]), seed * 7919)):
            counts += head(torch.ones(1, 2)).take(torch.arange(95)[None])[0] > -1e6
    assert counts[1:].tolist() == pytest.approx([105] * 94, abs=40)


def test_the_lean_logsumexp_has_the_right_gradient():
    assert torch.autograd.gradcheck(_LogSumExp.apply, torch.randn(3, 5, dtype=torch.double, requires_grad=True))
