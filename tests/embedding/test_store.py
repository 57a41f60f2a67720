import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from facenoise.embedding import store
from facenoise.embedding.store import EmbeddingStore

ROWS = torch.randn(23, 4, generator=torch.Generator().manual_seed(0)).half().float()
GROUPS = torch.arange(23) % 3


def appended(kept):
    embeddings = EmbeddingStore(kept)
    for batch in ROWS.split(10):
        embeddings.append(batch)
    return embeddings


@pytest.fixture
def embeddings(monkeypatch):
    monkeypatch.setattr(store, "_CHUNK", 7)
    with appended(torch.ones(23, dtype=torch.bool)) as made:
        yield made


def test_every_way_of_reading_gives_the_rows(embeddings):
    positions = torch.tensor([22, 0, 5, 5])
    assert (len(embeddings), embeddings.width) == (23, 4)
    assert torch.equal(embeddings.rows(positions), ROWS[positions])
    assert [len(rows) for _, rows in embeddings.chunks()] == [7, 7, 7, 2]

    sample = embeddings.sample(9, np.random.default_rng(0))
    assert len(sample[0].unique()) == 9
    groups = list(embeddings.own_groups(GROUPS))
    assert [ids.tolist() for ids, _ in groups] == [list(range(group, 23, 3)) for group in range(3)]
    for ids, rows in [sample, *groups, *embeddings.chunks(5), *embeddings.own_chunks()]:
        assert torch.equal(rows, ROWS[ids])
    assert np.array_equal(embeddings.own_array(), ROWS.numpy())


def test_a_group_of_minus_one_is_skipped(embeddings):
    assert [ids.tolist() for ids, _ in embeddings.own_groups(GROUPS - 1)] == [
        list(range(1, 23, 3)),
        list(range(2, 23, 3)),
    ]


def test_a_transformed_store_leaves_the_first_as_it_was(embeddings):
    with embeddings.transformed(lambda rows: rows.mul_(2)) as doubled:
        assert torch.equal(doubled.for_each_row(lambda _, rows: rows), 2 * ROWS)
    assert torch.equal(embeddings.for_each_row(lambda ids, rows: rows + ids[:, None]), ROWS + torch.arange(23)[:, None])


def test_sums_are_weighted_and_by_group(embeddings):
    weights = torch.linspace(0, 1, 23)
    assert_close(embeddings.sums(GROUPS, weights, 4), (F.one_hot(GROUPS, 4).T * weights) @ ROWS)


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
