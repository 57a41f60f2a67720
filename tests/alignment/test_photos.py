import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from facenoise.alignment.photos import read_photo
from facenoise.alignment.warp import TEMPLATE, crop_face, similarity
from facenoise.data.images import BadImage


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_every_colour_mode(mode):
    grey = Image.new(mode, (40, 30), 128 * 257) if mode == "I;16" else Image.new("L", (40, 30), 128).convert(mode)
    assert read_photo(saved(grey, "JPEG" if mode == "CMYK" else "PNG")) == pytest.approx(
        np.full((30, 40, 3), 128), abs=2
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "HEIC"])
def test_every_format(kind):
    source = Path(__file__).with_name("red.heic") if kind == "HEIC" else saved(Image.new("RGB", (64, 32), "red"), kind)
    assert read_photo(source) == pytest.approx(np.full((32, 64, 3), (255, 0, 0)), abs=4)


def test_camera_rotation():
    upright = np.random.default_rng(0).integers(255, size=(30, 40, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(read_photo(saved(Image.fromarray(np.rot90(upright)), "PNG", exif=exif)), upright)


def claiming(width, height):
    """Return a tiny PNG whose header claims this size."""
    data = picture(suffix=".png")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 99 99\n", "is not an image"),
        (picture(size=400)[:1500], "cut short"),
        (picture(size=8), "under 16 pixels"),
        (claiming(12_000, 12_000), "over the limit"),
        (claiming(100_000, 100_000), "over the limit"),
        (claiming(40_000, 20), "over the limit"),
    ],
    ids=range(7),
)
def test_rejects(data, reason):
    with pytest.raises(BadImage, match=reason):
        read_photo(data)


@given(st.integers(0, 999))
def test_the_similarity_is_the_least_squares_one(seed):
    points = np.random.default_rng(seed).uniform(0, 300, (5, 2))
    design = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, right, down = np.linalg.lstsq(design, TEMPLATE.ravel().astype(float))[0]
    assert similarity(points) == pytest.approx(np.array([[a, -b, right], [b, a, down]]), abs=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.integers(0, 999))
def test_crops_equal_insightfaces(seed):
    norm_crop = pytest.importorskip("insightface.utils.face_align").norm_crop
    rng = np.random.default_rng(seed)
    photo = rng.integers(255, size=(250, 200, 3), dtype=np.uint8)
    points = TEMPLATE * rng.uniform(0.5, 2) + rng.normal(0, 6, (5, 2)) + 20
    assert np.array_equal(crop_face(photo, points), norm_crop(photo, points))


@pytest.mark.parametrize(("points", "reason"), [(np.full((5, 2), 9.0), "one point"), (TEMPLATE + 500, "outside")])
def test_impossible_landmarks(points, reason):
    with pytest.raises(BadImage, match=reason):
        crop_face(np.zeros((112, 112, 3), np.uint8), points)
