import os
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from coded_faces import write_reader
from helpers import TINY, write_cifar, write_folders
from hypothesis import settings

import facenoise
from facenoise.alignment.detector import Faces
from facenoise.alignment.warp import TEMPLATE
from facenoise.data.synthetic import synthetic_faces

pytest_plugins = ["audits"]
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
    monkeypatch.setattr("facenoise.training.finishing.export_backbone", lambda *_: 0.0)
    monkeypatch.setattr("facenoise.training.finishing.write_report", lambda *_: None)
    monkeypatch.setattr("facenoise.training.finishing._final_audit", lambda *_: None)

    def run(*changes, recipe="ms1mv0_extended_t3", data=faces, out="run", **options):
        return facenoise.train(recipe, data=data, out=tmp_path / out, settings=[*TINY, *changes], **options)

    return run


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """Read only."""
    return write_cifar(tmp_path_factory.mktemp("cifar"))


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    """The model for the pictures of coded_faces.py."""
    return write_reader(tmp_path_factory.mktemp("reader") / "reader.onnx")


@pytest.fixture
def tmp_url(tmp_path, monkeypatch):
    """The address of a server on loopback that serves `tmp_path`."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


class WholeFrame:
    """Takes any image that is not black for a face that fills it."""

    def __init__(self, *_):
        pass

    def detect(self, images, threshold):
        return [self.faces_in(image) for image in images]

    def faces_in(self, image):
        count = int(image.any())
        landmarks = TEMPLATE * len(image) / 112
        return Faces(np.ones(count), np.tile([0, 0, 9, 9], (count, 1)), np.tile(landmarks, (count, 1, 1)))


@pytest.fixture
def no_weights(monkeypatch):
    """Stands in for RetinaFace, for tests of what happens around it."""
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", WholeFrame)
    monkeypatch.setattr("facenoise.alignment.locator.load_weights", lambda _: None)
