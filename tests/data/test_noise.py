from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import read_all
from hypothesis import given
from hypothesis import strategies as st

from facenoise import UserError
from facenoise.data.corruption.uniform import corrected, inject_noise
from facenoise.data.corruption.web import inject_web_noise
from facenoise.data.dataset import Dataset
from facenoise.data.images import MemoryImages
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.data.split import KEPT_PER_CLASS, split_validation


def toy(count, classes):
    images = MemoryImages([b"in%d" % i for i in range(count)])
    return Dataset(images, np.arange(count, dtype=np.int32) % classes, np.arange(classes).astype(str))


OUTSIDE = MemoryImages([b"out%d" % i for i in range(100)])


@given(st.integers(0, 99), st.integers(0, 100), st.integers(0, 1000))
def test_counts_are_exact_and_the_noise_types_disjoint(rate, share, seed):
    data = toy(100, 7)
    options = {"noise_rate": rate / 100, "open_fraction": share / 100, "seed": seed}
    noisy, truth = inject_noise(data, OUTSIDE, **options)
    images = np.array(read_all(noisy))
    replaced = np.char.startswith(images, b"out")
    flipped = noisy.labels != data.labels
    assert replaced.sum() == rate * share // 100
    assert flipped.sum() == rate - replaced.sum()
    assert len(set(images)) == 100
    assert truth.noise_types.tolist() == np.where(replaced, OPEN, np.where(flipped, CLOSED, CLEAN)).tolist()
    assert truth.labels.tolist() == np.where(replaced, -1, data.labels).tolist()
    again = inject_noise(data, OUTSIDE, **options)[0]
    assert (read_all(again), again.labels.tolist()) == (images.tolist(), noisy.labels.tolist())


def test_a_flip_that_may_keep_the_label_counts_as_clean_when_it_does():
    _, truth = inject_noise(toy(20_000, 10), None, noise_rate=0.6, open_fraction=0, flip_includes_true=True, seed=0)
    assert truth.rates()["noise_rate"] == pytest.approx(0.6 * 0.9, abs=0.01)


def test_too_few_outside_images():
    with pytest.raises(UserError, match="needs 250 outside images, and there are 100"):
        inject_noise(toy(1000, 5), OUTSIDE, noise_rate=0.5, open_fraction=0.5, seed=0)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.floats(0, 0.5), st.integers(0, 99))
def test_validation_never_starves_a_class(sizes, share, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    kept, held_out = split_validation(labels, share, seed)
    assert sorted([*kept, *held_out]) == list(range(len(labels)))
    assert (np.bincount(labels[kept]) >= np.minimum(sizes, KEPT_PER_CLASS)).all()
    assert len(held_out) == min(round(share * len(labels)), sum(max(size - KEPT_PER_CLASS, 0) for size in sizes))


@given(st.integers(0, 1000))
def test_web_noise_has_look_alikes_uneven_rates_recurring_strangers_and_second_names(seed):
    data = toy(1200, 40)
    angles = np.arange(1200) % 40 * 2 * np.pi / 40
    ring = np.stack([np.cos(angles), np.sin(angles)], 1)  # A person's look-alikes are their neighbours.
    outside = replace(toy(600, 60), images=MemoryImages([b"out%d" % i for i in range(600)]))
    noisy, truth = inject_web_noise(data, outside, ring, noise_rate=0.4, open_fraction=0.5, seed=seed)
    images = read_all(noisy)
    person = truth.person[noisy.labels]
    strangers = truth.noise_types == OPEN
    assert np.bincount(truth.noise_types).tolist() == [720, 240, 240]
    assert len(set(images)) == 1200
    assert [image.startswith(b"out") for image in images] == strangers.tolist()
    assert set((person - data.labels)[truth.noise_types == CLOSED] % 40) <= {1, 2, 3, 37, 38, 39}
    assert (person == data.labels)[truth.noise_types != CLOSED].all()
    assert np.bincount(data.labels, truth.noise_types != CLEAN).std() / 30 > 0.12  # Uniform noise has 0.09.
    visits = Counter((noisy.labels[i], int(images[i][3:]) % 60) for i in np.flatnonzero(strangers))
    assert sum(count for count in visits.values() if count > 1) > 80
    assert len(set(noisy.labels)) == len(noisy.classes) == 42
    assert noisy.classes[40:].tolist() == [f"{label} (alias)" for label in truth.person[40:]]
    assert truth.person[truth.labels[~strangers]].tolist() == data.labels[~strangers].tolist()
    assert (truth.labels[strangers] == -1).all()


@pytest.mark.parametrize("is_web_like", [False, True])
def test_correcting_gives_back_the_clean_set_less_the_replaced_images(is_web_like):
    data = toy(400, 20)
    options = {"noise_rate": 0.4, "open_fraction": 0.5, "seed": 0}
    if is_web_like:
        outside = Dataset(OUTSIDE, np.arange(100) // 5, np.arange(20).astype(str))
        noisy, truth = inject_web_noise(data, outside, np.random.default_rng(0).normal(size=(400, 8)), **options)
        assert len(noisy.classes) == 21
    else:
        noisy, truth = inject_noise(data, OUTSIDE, **options)

    fixed, truth = corrected(noisy, truth)

    origins = [int(image.removeprefix(b"in")) for image in read_all(fixed)]
    assert len(origins) == 320
    assert fixed.labels.tolist() == truth.labels.tolist() == data.labels[origins].tolist()
    assert fixed.classes.tolist() == data.classes.tolist()
    assert truth.rates()["noise_rate"] == 0
