import pytest
import torch
from helpers import noisy_vectors

from facenoise.noise import search

VECTORS = noisy_vectors(classes=20)[0]


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("has_faiss", [True, False])
def test_search_finds_what_a_full_sort_does(monkeypatch, has_faiss, rows):
    monkeypatch.setattr(search, "has_faiss", lambda: has_faiss)
    monkeypatch.setattr(search, "_TILE_BASE_ROWS", 33)  # The last tile is shorter than k.
    monkeypatch.setattr(search, "_TILE_SCORES", 33 * 70)
    scores, order = (VECTORS @ VECTORS[:rows].T).sort(descending=True)
    found = search.index(VECTORS[:rows], 4)(VECTORS)
    torch.testing.assert_close(found, (scores[:, :4], order[:, :4]))


def test_a_million_classes_are_searched_a_thousand_queries_at_a_time(monkeypatch):
    shapes = set()
    topk = torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda scores, k: shapes.add(scores.shape) or topk(scores, k))
    search.nearest(torch.empty(2048, 8, device="meta"), torch.empty(1_000_000, 8, device="meta"), 3)
    assert {queries for queries, _ in shapes} == {1024}
    assert max(shape.numel() for shape in shapes) == 1 << 25


@pytest.mark.parametrize("width", [64, 63, 512])
def test_a_long_base_still_gives_every_row_that_stands_out_with_its_exact_score(monkeypatch, width):
    monkeypatch.setattr(search, "_CODED_FROM", 1000)
    base, noise = torch.randn(2, 1000, width, generator=torch.Generator().manual_seed(0))
    base = torch.nn.functional.normalize(base)
    queries = base + 0.7 * torch.nn.functional.normalize(noise)
    scores, rows = search.index(base, 4)(queries)
    assert rows[:, 0].tolist() == (queries @ base.T).argmax(1).tolist()
    torch.testing.assert_close(scores, (queries @ base.T).gather(1, rows), atol=1e-3, rtol=1e-4)
