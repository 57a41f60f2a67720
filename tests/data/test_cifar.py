import hashlib
import os
import pickle
import tarfile

import numpy as np
import pytest
import torch
from helpers import picture, write, write_cifar
from scipy.io import savemat

from facenoise import UserError, load_recipe
from facenoise.data.formats.cifar import human_labels, open_cifar, open_outside
from facenoise.data.loading.augment import Augment
from facenoise.training.run_data import open_run_data


def test_the_official_layout_reads_as_torchvision_reads_it(cifar, monkeypatch):
    datasets = pytest.importorskip("torchvision.datasets")
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    for test in (False, True):
        ours = open_cifar("cifar10", cifar, test=test)
        theirs = datasets.CIFAR10(cifar, train=not test)
        assert np.array_equal(ours.images.array(), theirs.data)
        assert (ours.labels.tolist(), ours.classes.tolist()) == (theirs.targets, theirs.classes)


def test_cifar_100_opens_from_beside_cifar_10(cifar):
    data = open_cifar("cifar100", cifar / "cifar-10-batches-py")
    assert data.classes[data.labels].tolist() == [f"c{i}" for i in range(100)]


def test_what_is_absent_is_downloaded_and_checked(cifar, tmp_path, tmp_url, monkeypatch):
    with tarfile.open(tmp_path / "served.tar.gz", "w:gz") as archive:
        archive.add(cifar / "cifar-10-batches-py", "cifar-10-batches-py")
    md5 = hashlib.md5((tmp_path / "served.tar.gz").read_bytes()).hexdigest()
    served = {"cifar10": (f"{tmp_url}/served.tar.gz", f"md5:{md5}"), "svhn": (f"{tmp_url}/served.tar.gz", "md5:0")}
    monkeypatch.setattr("facenoise.data.formats.cifar._DOWNLOADS", served)
    monkeypatch.setattr("facenoise.data.downloads.RETRIES", 0)
    assert open_cifar("cifar10", tmp_path / "sets").labels.tolist() == list(range(10)) * 20
    with pytest.raises(UserError, match=r"invalid hash.* Get train_32x32\.mat another way"):
        open_outside("svhn", tmp_path / "sets")
    assert [path.name for path in (tmp_path / "sets").iterdir() if path.suffix != ".lock"] == ["cifar-10-batches-py"]


def test_a_batch_file_cannot_run_code(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(write_cifar(tmp_path) / "cifar-10-batches-py/data_batch_2", pickle.dumps(Hostile()))
    with pytest.raises(UserError, match=r"data_batch_2 .* could run code"):
        open_cifar("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_outside_images_come_from_svhn_imagenet32_or_a_folder(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    savemat(tmp_path / "train_32x32.mat", {"X": pixels.transpose(1, 2, 3, 0), "y": np.array([[1], [10], [2]])})
    batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(3, -1), "labels": [1, 1000, 5]}
    write(tmp_path / "Imagenet32_train/train_data_batch_1", pickle.dumps(batch))
    for name, classes in (("svhn", ["1", "0", "2"]), ("imagenet32", ["1", "1000", "5"])):
        outside = open_outside(name, tmp_path)
        assert np.array_equal(outside.images.array(), pixels)
        assert outside.classes[outside.labels].tolist() == classes
    write(tmp_path / "mine/a/red.png", picture(size=50, suffix=".png"))
    assert (open_outside(str(tmp_path / "mine"), tmp_path).images.array() == [255, 0, 0]).all()


def test_human_labels_replace_injected_noise(cifar, tmp_path):
    data = open_cifar("cifar10", cifar)
    worse = np.where(np.arange(200) < 50, (data.labels + 1) % 10, data.labels)
    torch.save({"worse_label": worse, "clean_label": data.labels}, tmp_path / "human.pt")
    settings = [f"data.path={cifar}", f"data.human_labels={tmp_path / 'human.pt'}", "data.validation=0"]
    run_data = open_run_data(load_recipe("cifar10_ce", settings))
    assert (run_data.train.labels.tolist(), run_data.truth.rates()["noise_rate"]) == (worse.tolist(), 0.25)
    with pytest.raises(UserError, match="one of: worse_label, clean_label"):
        human_labels(tmp_path / "human.pt", "worst", data)


def test_a_subset_is_the_first_images_with_their_share_of_the_noise(cifar, tmp_path):
    data = open_cifar("cifar10", cifar)
    settings = [f"data.path={cifar}", "data.validation=0", "data.subset=0.25"]
    run_data = open_run_data(load_recipe("cifar10_ce", [*settings, "data.open_fraction=0"]))
    assert run_data.truth.labels.tolist() == data.labels[:50].tolist()
    assert run_data.truth.rates()["noise_rate"] == 0.6
    assert len(run_data.test) == len(open_cifar("cifar10", cifar, test=True))

    worse = np.where(np.arange(200) < 10, (data.labels + 1) % 10, data.labels)
    torch.save({"worse_label": worse}, tmp_path / "human.pt")
    run_data = open_run_data(load_recipe("cifar10_ce", [*settings, f"data.human_labels={tmp_path / 'human.pt'}"]))
    assert run_data.train.labels.tolist() == worse[:50].tolist()
    with pytest.raises(UserError, match="for CIFAR recipes only"):
        load_recipe("ms1mv0_arcface", ["data.subset=0.5"])


def test_a_random_crop_is_a_window_of_the_padded_image():
    images = torch.rand(64, 3, 32, 32)
    crops = Augment(flip=False, crop=4).apply(images, np.arange(64), 0)
    shifts = set()
    for image, crop in zip(torch.nn.functional.pad(images, (4, 4, 4, 4), value=-1), crops, strict=True):
        (shift,) = ((y, x) for y, x in np.ndindex(9, 9) if torch.equal(image[:, y : y + 32, x : x + 32], crop))
        shifts.add(shift)
    assert len(shifts) > 30


# The stem's batch norm has 64 channels, and the batch norm that it replaces has 512.
@pytest.mark.parametrize(("backbone", "size"), [("preact18", 11_172_170), ("preact18_stem", 11_172_170 - 2 * 448)])
def test_preact_resnet_18_has_its_known_size(backbone, size):
    net = load_recipe("cifar10_ce", [f"model.backbone={backbone}"]).model.build()
    assert net(torch.zeros(2, 3, 32, 32)).shape == (2, 512)
    classifier = 512 * 10 + 10
    assert sum(p.numel() for p in net.parameters()) + classifier == size
