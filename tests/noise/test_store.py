import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import rows_of
from torch.testing import assert_close

from facenoise.noise import store
from facenoise.noise.store import EmbeddingStore
from facenoise.noise.views import centred_view, unit_view, whiten_view

ROWS = torch.randn(23, 4, generator=torch.Generator().manual_seed(0)).half().float()
GROUPS = torch.arange(23) % 3


def appended(kept):
    embeddings = EmbeddingStore(kept)
    for batch in ROWS.split(10):
        embeddings.append(batch)
    return embeddings


@pytest.fixture(params=["file", "array"])
def embeddings(request, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK", 7)
    monkeypatch.setattr(store, "_ARRAY_CHUNK", 7)
    is_file = request.param == "file"
    with appended(torch.ones(23, dtype=torch.bool)) if is_file else EmbeddingStore(ROWS.double().numpy()) as made:
        yield made


def test_every_way_of_reading_gives_the_rows_through_the_view(embeddings):
    embeddings.view_through(lambda rows: rows.mul_(2))  # In place, which must not reach what is stored.
    wanted = 2 * ROWS
    positions = torch.tensor([22, 0, 5, 5])
    assert (len(embeddings), embeddings.width) == (23, 4)
    assert torch.equal(embeddings.rows(positions), wanted[positions])
    assert [len(rows) for _, rows in embeddings.chunks()] == [7, 7, 7, 2]

    sample = embeddings.sample(9, np.random.default_rng(0))
    assert len(sample[0].unique()) == 9
    groups = list(embeddings.own_groups(GROUPS))
    assert [ids.tolist() for ids, _ in groups] == [list(range(group, 23, 3)) for group in range(3)]
    for ids, rows in [sample, *groups, *embeddings.chunks(5), *embeddings.own_chunks()]:
        assert torch.equal(rows, wanted[ids])
    assert np.array_equal(embeddings.own_array(), ROWS.numpy())


def test_sums_are_weighted_and_by_group(embeddings):
    weights = torch.linspace(0, 1, 23)
    assert_close(embeddings.own_sums(GROUPS, weights, 4), (F.one_hot(GROUPS, 4).T * weights) @ ROWS)


@pytest.mark.parametrize("kept", [GROUPS == 1, GROUPS < 0])
def test_a_rank_supplies_only_the_rows_that_it_keeps(kept):
    own_part = ROWS * kept[:, None]
    positions = torch.tensor([22, 0, 4, 1])
    with appended(kept) as embeddings:
        assert torch.equal(embeddings.rows(positions), own_part[positions])
        assert torch.equal(torch.cat([rows for _, rows in embeddings.chunks(5)]), own_part)
        assert np.array_equal(embeddings.own_array(), ROWS[kept].numpy())


def test_a_file_has_no_name_and_its_array_outlives_it(tmp_path):
    with EmbeddingStore(torch.ones(23, dtype=torch.bool), tmp_path) as embeddings:
        embeddings.append(ROWS)
        array = embeddings.own_array()
        assert list(tmp_path.iterdir()) == []
    assert np.array_equal(array, ROWS.numpy())


def test_views_are_their_formulas_and_keep_an_unreadable_row_at_zero():
    readable = torch.arange(23)[:, None] > 0
    rows = (ROWS + 3) * readable
    unit = F.normalize(rows)
    every = torch.arange(23)
    assert_close(unit_view(rows.numpy()).rows(every), unit)
    assert_close(centred_view(rows.numpy()).rows(every), F.normalize(unit - unit.mean(0)) * readable)


def test_whitening_evens_out_a_dominant_direction():
    rows = torch.randn(2000, 16, generator=torch.Generator().manual_seed(0))
    rows[:, 0] *= 5
    rows[0] = 0
    with rows_of(rows) as embeddings:
        whiten_view(embeddings, np.random.default_rng(0))
        whitened = embeddings.rows(torch.arange(2000))
    variances = whitened.var(0)
    assert variances.max() < 2 * variances.min()  # They were 25 to 1.
    assert_close(whitened.norm(dim=1), (torch.arange(2000) > 0).float())
