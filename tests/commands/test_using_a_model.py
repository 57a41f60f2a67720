"""Tests the figures that `verify` gives beside the accuracy, and exports in fp16 and int8."""

import numpy as np
import onnx
import pytest
from helpers import write

import facenoise
from facenoise import UserError
from facenoise.evaluation.metrics import binomial_interval


@pytest.fixture
def planted(pair_list, tmp_path):
    """Embeddings that are right but for two people's pairs: p_0000's photos differ, and p_0011 is p_0012."""
    rows = np.repeat(np.eye(21)[:20], 2, 0)
    rows[0] = np.eye(21)[20]
    rows[22:24] = rows[24]
    paths = [f"p_{i:04d}/{j:02d}.jpg" for i in range(20) for j in range(2)]
    np.savez(tmp_path / "planted.npz", paths=paths, embeddings=rows)
    return tmp_path / "planted.npz"


@pytest.mark.parametrize(
    ("head", "line"),
    [("person,group\n", "{name},{group}\n"), ("\ufeffMine\r\nGROUP;Person\r\n", "{group};{upper}\r\n;\r\n")],
)
def test_each_group_gets_its_errors_at_the_common_threshold(planted, pair_list, tmp_path, head, line):
    lines = [line.format(name=f"p_{i:04d}", upper=f"P_{i:04d}", group="ab"[i // 10]) for i in range(20)]
    (result,) = facenoise.verify(planted, pair_list, groups=write(tmp_path / "groups.csv", head + "".join(lines)))
    figures = {
        group: [(rate["pairs"], round(rate["percent"], 1)) for rate in rates.values()]
        for group, rates in result.groups.items()
    }
    assert figures == {"a": [(10, 10), (9, 0)], "b": [(10, 0), (9, 11.1)]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("p_0000,a\np_0000,b\n", "line 3: 'p_0000' is in another group"),
        ("p_0000,\n", "line 2"),
        ("x,a\n", "No image of toy"),
    ],
)
def test_unclear_groups_are_refused(planted, pair_list, tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        facenoise.verify(planted, pair_list, groups=write(tmp_path / "groups.csv", f"person,group\n{table}"))


def test_the_worst_pairs_come_first_and_the_intervals_are_the_textbooks(planted, pair_list, tmp_path):
    (result,) = facenoise.verify(planted, pair_list, worst=tmp_path / "worst.html")
    page = " ".join((tmp_path / "worst.html").read_text().split())
    assert "wrongly rejected</b> <br>p_0000/00.jpg<br>p_0000/01.jpg" in page
    assert "wrongly accepted</b> <br>p_0011/00.jpg<br>p_0012/01.jpg" in page
    assert page.count("wrongly") == 2
    # Eight folds at 100 and two at 75: 95 ± 2.262 × 3.333.
    assert result.accuracy_interval == pytest.approx([87.46, 100], abs=0.01)
    assert binomial_interval(8, 10) == pytest.approx([49.02, 94.33], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.55), ("int8", 0.4)])
def test_an_export_in_fewer_bits_is_smaller_and_verifies_alike(
    finished_run, faces, pair_list, tmp_path, caplog, precision, share
):
    caplog.set_level("INFO", "facenoise")
    path = tmp_path / "m.onnx"
    assert 0 < facenoise.export(finished_run, path, precision=precision, data=faces) < 0.3
    onnx.checker.check_model(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.stat().st_size < share * (finished_run / "model.onnx").stat().st_size
    assert "MB (fp32: " in caplog.text
    small, whole = (facenoise.verify(model, pair_list)[0].auc for model in (path, finished_run))
    assert small == pytest.approx(whole, abs=0.03)
    assert "pixel formats" not in caplog.text  # The converted file still states its format, so no trial runs.


def test_int8_needs_crops(finished_run, tmp_path):
    with pytest.raises(UserError, match="Give --data"):
        facenoise.export(finished_run, tmp_path / "m.onnx", precision="int8")
