"""Fixtures: an audit with planted faults."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
from coded_faces import write_people
from helpers import picture, write

import facenoise

NAMES = ["007", "=1+1", "<img src=x onerror=alert(1)>", 'say "hi"; ok, bye', "Zoë", *(f"p{i:02d}" for i in range(25))]


@pytest.fixture(scope="session")
def audited(tmp_path_factory):
    """30 synthetic people with 8 images each, planted faults, and their audit. Read only.

    Image 0 of each of the first five is of the next person, and image 1 is of a stranger. Two more of p00's are of
    one stranger. "alias" is p01, "lone" has one image, and p02's image 7 is a copy of its image 6.
    """
    root, rng = tmp_path_factory.mktemp("audited"), np.random.default_rng(0)
    centres = dict(zip([*NAMES, "lone", "visitor"], rng.normal(size=(32, 128)), strict=True))
    shown = {f"{name}/{i}.jpg": centres[name] for name in NAMES for i in range(8)}
    for name, following in pairwise(NAMES[:6]):
        shown |= {f"{name}/0.jpg": centres[following], f"{name}/1.jpg": rng.normal(size=128)}
    shown |= {f"p00/{i}.jpg": centres["visitor"] for i in (2, 3)} | {"lone/0.jpg": centres["lone"]}
    shown |= {f"alias/{i}.jpg": centres["p01"] for i in range(5)}
    rows = {path: centre + 0.7 * rng.normal(size=128) for path, centre in shown.items()}
    rows["p02/7.jpg"] = rows["p02/6.jpg"] + 0.02 * rng.normal(size=128)
    for path in rows:
        write(root / "data" / path, picture(tuple(rng.integers(256, size=3))))
    np.savez(root / "model.npz", paths=list(rows), embeddings=list(rows.values()))
    facenoise.audit(root / "data", model=root / "model.npz", out=root / "audit")
    return root


@pytest.fixture
def editable(audited, tmp_path):
    return shutil.copytree(audited / "audit", tmp_path / "audit")


@pytest.fixture(scope="session")
def contested_audit(reader, tmp_path_factory):
    """A set in which "Kim" holds 8 photos of one person and 6 of another, and its audit. Read only.

    The folder p00 has a higher share of wrong labels, but they are all of different people.
    """
    root = tmp_path_factory.mktemp("contested")
    write_people(root / "data", {f"p{i:02d}": i for i in range(20)} | {"Kim": 100}, range(8))
    write_people(root / "data", {"Kim": 101}, range(20, 26))
    for number in range(20, 30):
        write_people(root / "data", {"p00": 200 + number}, [number])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACENOISE_CACHE", str(root / "cache"))
        facenoise.audit(root / "data", model=reader, out=root / "audit")
    return root
