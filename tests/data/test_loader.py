import io

import numpy as np
import pytest
import torch
from helpers import picture
from PIL import Image

from facenoise import UserError
from facenoise.data.images import MemoryImages, decode
from facenoise.data.loading.augment import Augment, _affine_grid
from facenoise.data.loading.loader import ImageLoader
from facenoise.seeding import uniform_by_id

CPU = torch.device("cpu")


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_every_colour_mode_decodes_to_rgb(mode):
    grey = Image.new(mode, (112, 112), 128 * 257) if mode == "I;16" else Image.new("L", (112, 112), 128).convert(mode)
    grey.save(file := io.BytesIO(), "JPEG" if mode == "CMYK" else "PNG")
    assert decode(file.getvalue()) == pytest.approx(np.full((112, 112, 3), 128), abs=2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [b"", b"junk", picture()[:700], picture(size=250)], ids=["empty", "junk", "cut", "big"])
def test_a_bad_image_is_a_counted_skip(bad, workers):
    loader = ImageLoader(MemoryImages([picture(), bad, picture((0, 0, 255))]), CPU, workers)
    for ids, images in loader.load([np.arange(3)] * 2):
        assert ids.tolist() == [0, 2, 2]
        assert images.mean((2, 3)).argmax(1).tolist() == [0, 2, 2]
    assert loader.bad.count == 1


def test_too_many_bad_images_stop_the_run():
    loader = ImageLoader(MemoryImages([picture()] * 20 + [b"junk"] * 4), CPU)
    with pytest.raises(UserError, match=r"4 of 24 images .* image 23 is not a readable image"):
        list(loader.load([np.arange(24)]))


@pytest.mark.parametrize("augment", [Augment(), Augment(rotate=10, zoom=0.1, shift=0.1, colour=0.2)])
def test_a_view_depends_on_the_id_and_seed_not_on_the_batch(augment):
    images, ids = torch.rand(16, 3, 8, 8), np.arange(100, 116)
    views = augment.apply(images, ids, seed=1)
    torch.testing.assert_close(augment.apply(images[5:9], ids[5:9], seed=1), views[5:9])
    assert not torch.equal(augment.apply(images, ids, seed=2), views)


def test_the_warp_mirrors_the_same_samples_as_the_plain_flip():
    images, ids = torch.rand(200, 3, 8, 8), np.arange(200)
    flipped = Augment().apply(images, ids, seed=0)
    torch.testing.assert_close(Augment(shift=1e-9).apply(images, ids, seed=0), flipped)
    assert 70 < (flipped == images.flip(3)).flatten(1).all(1).sum() < 130
    assert torch.equal(Augment(flip=False).apply(images, ids, seed=0), images)


def test_the_grid_of_the_warp_is_pytorch_s():
    matrices = torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.affine_grid(matrices, [5, 3, 6, 9], align_corners=False)
    torch.testing.assert_close(_affine_grid(matrices, 6, 9), expected)


def test_draws_by_id_are_uniform_and_uncorrelated():
    draws = uniform_by_id(7, np.arange(20_000), 4)
    assert np.histogram(draws, 10, (0, 1))[0] == pytest.approx(8000, rel=0.05)
    assert np.corrcoef(draws.T) == pytest.approx(np.eye(4), abs=0.03)


def test_crops_are_told_from_other_images_that_the_same_encoder_wrote():
    sizes = [112, 112, 250, 112, 113, 112]
    images = [picture((40 * number, 0, 0), size) for number, size in enumerate(sizes)]
    found = MemoryImages([*images, images[0][:100], b""]).find_crops()
    assert found.tolist() == [size == 112 for size in sizes] + [False, False]
