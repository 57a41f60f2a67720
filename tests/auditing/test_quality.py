"""Sharpness, copies that the pixels confirm, and the reasons for rejected photos."""

import cv2
import numpy as np
import pytest
from coded_faces import photo, records_of, write_people
from helpers import picture, write
from scipy import ndimage

import facenoise
from facenoise.auditing.duplicates import best_copies, pixel_correlation
from facenoise.auditing.quality import sharpness_of
from facenoise.data.images import decode, encode_jpeg, encode_png


def degraded(encoded, side=60):
    small = cv2.resize(decode(encoded), (side, side), interpolation=cv2.INTER_AREA)
    return encode_jpeg(cv2.resize(small, (112, 112)), quality=50)


def test_sharpness_falls_with_blur_but_not_with_contrast():
    sharp = photo(0, 0)
    face = decode(sharp)[36:104, 24:88, 0].astype(float)
    assert sharpness_of(sharp) == pytest.approx(100 * ndimage.laplace(face, mode="mirror").std() / face.std())
    assert sharpness_of(sharp) > sharpness_of(degraded(sharp)) > sharpness_of(degraded(sharp, 22))
    assert sharpness_of(encode_png(decode(sharp) // 2)) == pytest.approx(sharpness_of(sharp), rel=0.02)
    assert np.isnan(sharpness_of(b"not an image"))


def test_the_pixels_tell_a_copy_from_another_photo():
    original = photo(0, 0)
    moved = encode_png(np.roll(decode(original), 2, axis=0))
    assert min(pixel_correlation(original, copy) for copy in (degraded(original), moved)) > 0.95
    assert pixel_correlation(original, photo(0, 1)) < 0.9
    assert np.isnan(pixel_correlation(original, picture()))
    lopsided = np.hstack([decode(original)[:, :56], decode(photo(1, 0))[:, 56:]])
    assert pixel_correlation(encode_png(lopsided), encode_png(lopsided[:, ::-1])) > 0.99


def test_the_best_copy_is_sharp_large_and_kept():
    first_copy = np.array([-1, 0, 0, -1, -1, 4, -1, 6])
    sharpness = np.array([10, 30, 20, 99, 20, 20, 50, 10], float)
    file_sizes = np.array([9, 9, 9, 9, 1, 9, 9, 9])
    is_kept = np.arange(8) != 6
    assert best_copies(first_copy, sharpness, file_sizes, is_kept).tolist() == [1, -1, 1, -1, 5, -1, 7, -1]


def test_pack_keeps_the_better_copy_whatever_its_name(reader, tmp_path):
    root = write_people(tmp_path / "data", {f"p{i:02d}": i for i in range(12)}, range(1, 6))
    for person in range(12):
        write(root / f"p{person:02d}/0.jpg", degraded(photo(person, 1)))
    assert facenoise.audit(root, model=reader, out=tmp_path / "audit")["duplicates"] == 12
    facenoise.pack(root, tmp_path / "out", audit=tmp_path / "audit", layout="folders", drop_duplicates=True)
    assert sorted(path.suffix for path in (tmp_path / "out").glob("*/*")) == [".png"] * 60


def test_different_photos_with_equal_embeddings_are_no_copies(tmp_path):
    root = write_people(tmp_path / "data", {f"p{i:02d}": i for i in range(12)})
    paths = sorted(path.relative_to(root).as_posix() for path in root.glob("*/*"))
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(12, 64)).repeat(6, axis=0) + 0.7 * rng.normal(size=(72, 64))
    rows[1::6] = rows[::6]
    write(root / "p00/1.png", photo(0, 0))
    np.savez(tmp_path / "weak.npz", paths=paths, embeddings=rows)
    facenoise.audit(root, model=tmp_path / "weak.npz", out=tmp_path / "audit")
    assert [row["path"] for row in records_of(tmp_path / "audit/duplicates.csv")] == ["p00/1.png"]


@pytest.mark.parametrize("size", [112, 224])
def test_a_small_photo_is_not_called_unreadable(no_weights, reader, tmp_path, size):
    root = write_people(tmp_path / "data", {f"p{i:02d}": i for i in range(12)}, size=size)
    write(root / "p00/small.png", photo(0, 9, 14))
    write(root / "p00/wide.png", encode_png(np.zeros((16, 32_001, 3), np.uint8)))
    write(root / "p00/cut.png", photo(0, 9, 224)[:200])
    junk = facenoise.audit(root, model=reader, out=tmp_path / "audit")["junk"]
    assert junk == {"too small": 1, "too large": 1, "unreadable": 1}
