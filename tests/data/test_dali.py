import io
import logging

import numpy as np
import pytest
import torch
from helpers import picture, read_all, write_rec
from PIL import Image

from facenoise import UserError
from facenoise.data.formats.opening import open_dataset
from facenoise.data.formats.records import write_records
from facenoise.data.images import MemoryImages, decode
from facenoise.data.loading.dali import DaliDecoder, DaliLoader, has_dali
from facenoise.data.loading.loader import ImageLoader
from facenoise.data.synthetic import synthetic_faces
from facenoise.engine.feed import Feed
from facenoise.methods import ArcFace
from facenoise.recipe import Augment, Recipe, Runtime
from facenoise.training import build
from facenoise.weights.backbone_files import load_backbone

pytestmark = pytest.mark.skipif(not has_dali(), reason="needs nvidia-dali-cuda130")
CPU = torch.device("cpu")
FACES = read_all(synthetic_faces(10, 4, seed=0))


def resaved(kind, mode="RGB", **options):
    Image.fromarray(decode(FACES[0])).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_same(images, batches):
    loaders = DaliLoader(images, CPU), ImageLoader(images, CPU)
    for (ids, pixels), (expected_ids, expected) in zip(
        *(list(loader.load(batches)) for loader in loaders), strict=True
    ):
        assert ids.tolist() == expected_ids.tolist()
        assert torch.equal(pixels, expected)
    assert loaders[0].bad.seen.tolist() == loaders[1].bad.seen.tolist()
    return loaders[0].bad.count


@pytest.mark.parametrize("augment", [None, Augment(rotate=5, colour=0.1)])
def test_both_loaders_feed_the_same_batches_over_epochs_and_after_a_resume(tmp_path, caplog, augment):
    write_records(tmp_path, [(face, str(i // 4), "") for i, face in enumerate(FACES)])
    data = open_dataset(tmp_path)
    labels = torch.from_numpy(data.labels).long()
    dali, opencv = (Feed(kind(data.images, CPU), labels, 12, augment) for kind in (DaliLoader, ImageLoader))
    next(dali.batches(0, 0, 0))  # An epoch that is abandoned must not leak into the next.
    for epoch, step in ((0, 0), (1, 0), (2, 1)):
        expected = list(opencv.batches(0, epoch, 0))[step:]
        for found, wanted in zip(dali.batches(0, epoch, step), expected, strict=True):
            torch.testing.assert_close(vars(found), vars(wanted), rtol=0, atol=0)
    assert not caplog.records  # DALI decoded them itself.


def test_unusual_images_decode_alike(caplog):
    turned = Image.Exif()
    turned[0x0112] = 6
    odd = [resaved("PNG"), resaved("JPEG", "L"), resaved("JPEG", "CMYK"), resaved("JPEG", progressive=True)]
    odd += [resaved("JPEG", exif=turned), resaved("JPEG", subsampling=0), FACES[1] + b"trailer", picture()]
    assert assert_same(MemoryImages(odd), [np.arange(5), np.arange(5, 8)]) == 0
    assert not caplog.records


@pytest.mark.parametrize(
    "bad",
    [
        b"",
        b"junk",
        FACES[0][:1500],
        picture(size=250),
        FACES[0].replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x0f"),
    ],
    ids=["empty", "junk", "cut", "big", "bad table"],
)
def test_a_corrupt_image_is_the_same_counted_skip(bad):
    assert assert_same(MemoryImages([*FACES[:5], bad, *FACES[5:11]]), list(np.arange(12).reshape(3, 4))) == 1


def test_random_damage_is_handled_alike():
    rng = np.random.default_rng(0)
    for _ in range(40):
        damaged = np.frombuffer(FACES[0], np.uint8).copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.choice([0, 255, 37], 2)
        assert assert_same(MemoryImages([damaged.tobytes(), FACES[1]]), [np.arange(2)]) <= 1


def test_too_many_corrupt_images_stop_the_run():
    with pytest.raises(UserError, match="over the limit of 1%"):
        list(DaliLoader(MemoryImages(FACES + [b"junk"] * 4), CPU).load([np.arange(44)]))


def test_red_is_channel_0_with_workers_too(tmp_path):
    loader = DaliLoader(open_dataset(write_rec(tmp_path, [(0, 0, picture())])).images, CPU, workers=1)
    ((_, images),) = loader.load([np.array([0])])
    assert images.mean((0, 2, 3)).tolist() == pytest.approx([1, -1, -1], abs=0.02)


def test_training_with_dali_gives_the_same_weights(train, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "facenoise"):
        train("runtime.loader=dali", out="dali")
        train(out="default")
    assert [line for line in caplog.messages if "Loading" in line] == ["Loading with DALI.", "Loading with OpenCV."]
    dali, default = (load_backbone(tmp_path / name).state_dict() for name in ("dali", "default"))
    torch.testing.assert_close(dali, default, rtol=0, atol=0)


def test_dali_is_the_default_with_a_gpu(monkeypatch):
    monkeypatch.setattr(build, "dali_problem", lambda _: None)
    assert build.pick_loader(Recipe(method=ArcFace()), torch.device("cuda")) is DaliLoader
    monkeypatch.setattr(build, "has_dali", lambda: False)
    assert build.pick_loader(Recipe(method=ArcFace()), torch.device("cuda")) is ImageLoader
    with pytest.raises(UserError, match="needs DALI"):
        build.pick_loader(Recipe(method=ArcFace(), runtime=Runtime(loader="dali")), CPU)


@pytest.mark.parametrize("failing", ["__init__", "__call__"])
def test_when_dali_keeps_failing_opencv_takes_over_for_good(monkeypatch, caplog, failing):
    attempts = []

    def fail(*_):
        attempts.append(1)
        raise RuntimeError("nvJPEG error 8")

    monkeypatch.setattr(DaliDecoder, failing, fail)
    batches = list(np.arange(40).reshape(10, 4))
    expected = list(ImageLoader(MemoryImages(FACES), CPU).load(batches))
    loader = DaliLoader(MemoryImages(FACES), CPU)
    for _ in range(2):
        torch.testing.assert_close(list(loader.load(batches)), expected, rtol=0, atol=0)
    assert len(attempts) == 3
    assert caplog.messages == ["DALI keeps failing on intact images, so OpenCV takes over: nvJPEG error 8"]
