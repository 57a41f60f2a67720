"""Runs the examples in docs/python.md in order, on drawn faces."""

import re
from pathlib import Path

import pytest
from coded_faces import photo, write_people
from helpers import TINY, write

import facenoise

PAGE = Path(__file__).parents[2] / "docs/python.md"


@pytest.mark.slow
def test_the_examples_run(finished_run, reader, pair_list, no_weights, tmp_path, monkeypatch, caplog, capsys):
    caplog.set_level("WARNING", "facenoise")  # This restores the level that the last example changes.
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("runs/mine").symlink_to(finished_run)
    Path("theirs.onnx").symlink_to(reader)
    write(Path("a.jpg"), photo(0, 0, 224))
    write(Path("b.jpg"), photo(0, 1, 224))
    write_people(Path("faces"), {f"p{i:02d}": i for i in range(25)})
    write(Path("faces/p00/wrong.png"), photo(7, 99))
    facenoise.pack(pair_list, "pairs.bin")
    train = facenoise.train
    monkeypatch.setattr(facenoise, "train", lambda *a, settings, **k: train(*a, settings=[*settings, *TINY], **k))

    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)

    assert names["vectors"].shape == (2, 32)
    assert names["suspects"].tolist() == names["files"][names["is_wrong"]].tolist() == ["p00/wrong.png"]
    assert names["benchmark"].pairs == 40
    assert capsys.readouterr().out.endswith("The image missing.jpg does not exist.\n")


def test_dir_lists_the_public_names():
    assert {"audit", "load_model", "read_audit", "UserError"} <= set(dir(facenoise))
    assert all(hasattr(facenoise, name) for name in dir(facenoise))
