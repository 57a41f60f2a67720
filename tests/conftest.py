import os
import tarfile
from pathlib import Path

import pytest
from helpers import TINY, write_cifar, write_folders
from hypothesis import settings

import facenoise
from facenoise.data.synthetic import synthetic_faces

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("FACENOISE_TEST_DATA", "unset"))
    if not folder.is_dir():
        pytest.skip("needs real data: set FACENOISE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    for name in ("lfw-112", "cfp-112", "photos"):
        with tarfile.open(shared / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def weights(shared):
    return shared / "models/retinaface_mnet025.pth"


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """Class folders of 7 synthetic people with 10 pictures each. Read only."""
    return write_folders(tmp_path_factory.mktemp("faces"), synthetic_faces(7, 10, seed=0))


@pytest.fixture(scope="session")
def pair_list(tmp_path_factory):
    """40 alternating pairs of 20 other people. Read only."""
    folder = write_folders(tmp_path_factory.mktemp("pairs"), synthetic_faces(20, 2, seed=0, group="p"))
    lines = [
        f"{int(other == i)} p_{i:04d}/00.jpg p_{other:04d}/01.jpg\n" for i in range(20) for other in (i, (i + 1) % 20)
    ]
    (folder / "toy_ann.txt").write_text("".join(lines))
    return folder / "toy_ann.txt"


@pytest.fixture(scope="session")
def finished_run(faces, pair_list, tmp_path_factory):
    """A whole Extended T-3 run, with its report and export. Read only."""
    out = tmp_path_factory.mktemp("runs") / "run"
    facenoise.train("ms1mv0_extended_t3", data=faces, eval=[pair_list], out=out, settings=TINY)
    return out


@pytest.fixture
def train(faces, tmp_path, monkeypatch):
    """`facenoise.train` on a tiny recipe, without the slow export, report and audit."""
    monkeypatch.setattr("facenoise.commands.train.export_backbone", lambda *_: 0.0)
    monkeypatch.setattr("facenoise.commands.train.write_report", lambda *_: None)
    monkeypatch.setattr("facenoise.commands.train._final_audit", lambda *_: None)

    def run(*changes, recipe="ms1mv0_extended_t3", data=faces, out="run", **options):
        return facenoise.train(recipe, data=data, out=tmp_path / out, settings=[*TINY, *changes], **options)

    return run


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """Read only."""
    return write_cifar(tmp_path_factory.mktemp("cifar"))
