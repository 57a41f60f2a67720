"""Stored embeddings that are damaged or out of date must never be used."""

import cv2
import numpy as np
import pytest
from coded_faces import photo, write_people
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

import facenoise
from facenoise import UserError
from facenoise.caching import cache_folder
from facenoise.embedding.cache import EmbeddingCache

ROWS = np.random.default_rng(0).normal(size=(20, 8)).astype(np.float16)
CHECKSUMS = np.arange(20, dtype=np.uint64) * 7919  # The first is 0, like a zeroed entry.
DAMAGE = {
    "zeros": lambda content, start, size: content[:start] + bytes(size) + content[start + size :],
    "other bytes": lambda content, start, size: content[:start] + content[::-1][:size] + content[start + size :],
    "a lost part": lambda content, start, size: content[:start] + content[start + size :],
    "a cut": lambda content, start, _: content[:start],
}


@given(st.sampled_from(["checksums", "embeddings"]), st.sampled_from(list(DAMAGE)), st.floats(0, 1), st.integers(1, 99))
def test_a_damaged_row_is_never_served_and_can_be_replaced(tmp_path_factory, file, damage, place, size):
    folder = tmp_path_factory.mktemp("embeddings")
    EmbeddingCache(folder, 8).add(CHECKSUMS, ROWS)
    content = (folder / file).read_bytes()
    write(folder / file, DAMAGE[damage](content, int(place * len(content)), size))

    cache = EmbeddingCache(folder, 8)
    found = cache.look_up(CHECKSUMS)
    is_found = found.positions >= 0
    np.testing.assert_array_equal(found[:][is_found], ROWS[is_found])
    assert is_found[: int(place * len(ROWS))].all()
    cache.add(CHECKSUMS[~is_found], ROWS[~is_found])
    for opened in (cache, EmbeddingCache(folder, 8)):
        np.testing.assert_array_equal(opened.look_up(CHECKSUMS)[:], ROWS)


@pytest.mark.parametrize("file", ["checksums", "embeddings"])
def test_an_audit_after_a_power_cut_is_the_same(reader, tmp_path, file):
    data = write_people(tmp_path / "data", {f"p{i}": i for i in range(12)})
    before = facenoise.audit(data, model=reader, out=tmp_path / "before")
    (path,) = cache_folder().glob(f"embeddings/*/{file}")
    size = path.stat().st_size
    write(path, path.read_bytes()[: size * 2 // 3].ljust(size, b"\0"))
    assert facenoise.audit(data, model=reader, out=tmp_path / "after") == before


def test_a_file_of_embeddings_does_not_serve_for_a_picture_that_was_replaced(reader, tmp_path):
    data = write_people(tmp_path / "data", {f"p{i}": i for i in range(12)})
    facenoise.embed(data, tmp_path / "e.npz", model=reader)
    write(data / "p0/1.png", photo(5, 99))
    with pytest.raises(UserError, match=r"other bytes than 1 images have, such as p0/1\.png.* embed"):
        facenoise.audit(data, model=tmp_path / "e.npz", out=tmp_path / "refused")

    for path in data.glob("*/*.png"):  # A converted copy of the whole set is matched by its paths.
        write(path, cv2.imencode(".bmp", cv2.imread(str(path)))[1].tobytes())
    assert facenoise.audit(data, model=tmp_path / "e.npz", out=tmp_path / "audit")["images"] == 72
