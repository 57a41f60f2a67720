import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors
from torch.testing import assert_close
from toy import batch_of, build, random_case
from vector_runs import trainer

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.methods import Triage
from facenoise.recipe import Head, Model, Recipe


@pytest.mark.parametrize(("resample", "negatives"), [(False, 1), (True, 3.5), (True, 0)])
def test_the_loss_is_its_formula(resample, negatives):
    z, y = random_case(0)
    options = Triage(resample=resample, negatives=negatives)
    method = build(options, y.clone(), 6, Head(kind="cosface", scale=8, learn_scale=False, margin=0.3))
    method.probabilities[:, CLEAN] = torch.linspace(0, 1, 24)
    y[:2] = (y[:2] + 1) % 6  # These were relabelled.
    method.targets.copy_(y)
    unit = F.normalize(z)
    terms = []
    for i in range(24):
        of_classes = (8 * (unit[i] - 0.3 * F.one_hot(y[i], 6))).exp()
        of_faces = (8 * unit[y != y[i]] @ unit[i]).exp()
        terms.append(-(of_classes[y[i]] / (of_classes.sum() + negatives * of_faces.sum())).log())
    weights = torch.cat([torch.ones(2), torch.linspace(0, 1, 24)[2:] ** 2])

    # The weights act once: on the draws, or on the loss.
    [stream] = method.streams()
    if resample:
        assert_close(stream.weights, weights)
        weights = torch.ones(24)
    else:
        assert stream.weights is None
    assert_close(method.loss(batch_of(z, y))["loss"], weights @ torch.stack(terms) / weights.sum())


@pytest.mark.parametrize(("warmup", "first_scan"), [(None, 1), (0.15, 3), (0, 0)])
def test_scans_start_after_the_warm_up(warmup, first_scan):
    rounds = build(Triage(warmup=warmup), torch.arange(6), 6, Head()).plan()
    assert [round_.epoch for round_ in rounds] == list(range(20))
    assert [round_.epoch for round_ in rounds if round_.prepare] == list(range(first_scan, 20, 2))


def scanned(tmp_path, scans, **noise):
    vectors, labels, true = noisy_vectors(spread=0.7, **noise)
    run = trainer(Recipe(method=Triage(relabel=0.7)), tmp_path, (vectors, labels), torch.nn.Identity, 64)
    for _ in range(scans):
        run.method.update_labels(run)
    return run.method, labels, true


def test_it_relabels_the_closed_set_and_sets_the_open_set_aside(tmp_path):
    method, labels, true = scanned(tmp_path, scans=3)
    noise_types = torch.where(true < 0, OPEN, torch.where(true == labels, CLEAN, CLOSED))
    assert (method.probabilities.argmax(1) == noise_types).float().mean() > 0.97
    assert (method.targets == true)[true >= 0].float().mean() > 0.98
    assert (method.targets == labels)[true < 0].float().mean() > 0.95
    assert torch.equal(method.targets[noise_types == CLEAN], labels[noise_types == CLEAN])
    moved = (method.targets != labels) & (true >= 0)
    assert torch.equal(method.targets[moved], true[moved])

    weights = method.streams()[0].weights
    assert weights[noise_types == CLEAN].mean() > 0.9
    assert weights[noise_types == CLOSED].mean() > 0.98
    assert weights[noise_types == OPEN].mean() < 0.1

    estimate = method.noise_estimate()
    _, closed_rate, open_rate = (noise_types.bincount() / len(labels)).tolist()
    assert (estimate.closed_rate, estimate.open_rate) == pytest.approx((closed_rate, open_rate), abs=0.015)
    assert estimate.settled


def test_one_scan_moves_no_label(tmp_path):
    method, labels, _ = scanned(tmp_path, scans=1)
    assert torch.equal(method.targets, labels)
    # No label moves, although the scan is sure about most of the 20% of samples that are closed-set.
    assert (method.probabilities[:, CLOSED] > method.options.relabel).float().mean() > 0.15


def test_clean_labels_are_left_alone(tmp_path):
    method, labels, _ = scanned(tmp_path, scans=3, closed=0, outside=0)
    assert torch.equal(method.targets, labels)
    assert method.probabilities[:, CLEAN].min() > 0.99


def test_a_wrong_move_is_undone_and_a_right_one_stays(tmp_path):
    vectors, labels, true = noisy_vectors(spread=0.7)
    run = trainer(Recipe(method=Triage(relabel=0.7)), tmp_path, (vectors, labels), torch.nn.Identity, 64)
    method = run.method
    right = (true == labels).nonzero()[:20, 0]
    flipped = ((true != labels) & (true >= 0)).nonzero()[:20, 0]
    method.targets[right] = (labels[right] + 1) % 100
    method.targets[flipped] = true[flipped]
    method.update_labels(run)
    assert torch.equal(method.targets[right], labels[right])
    assert torch.equal(method.targets[flipped], true[flipped])


def test_two_names_of_one_person_become_one_class(tmp_path):
    vectors, labels, true = noisy_vectors(spread=0.7, closed=0.05, outside=0.05)
    labels[:14] = 100
    run = trainer(Recipe(method=Triage(relabel=0.7)), tmp_path, (vectors, labels), torch.nn.Identity, 64)
    for _ in range(2):
        run.method.update_labels(run)
    assert len(run.method.targets[true == 0].unique()) == 1
    assert (run.method.targets == true)[true > 0].float().mean() > 0.99


def test_by_default_only_a_teacher_moves_labels(tmp_path):
    vectors, labels, true = noisy_vectors(spread=0.7)
    alone, taught = (
        trainer(
            Recipe(method=Triage(), model=Model(teacher=teacher)), tmp_path, (vectors, labels), torch.nn.Identity, 64
        )
        for teacher in (None, "the vectors")
    )
    for run in (alone, alone, taught):
        run.method.update_labels(run)
    assert torch.equal(alone.method.targets, labels)
    assert (taught.method.targets == true)[true >= 0].float().mean() > 0.97
