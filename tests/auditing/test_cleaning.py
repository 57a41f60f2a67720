import csv
import shutil
import unicodedata

import pytest
from helpers import picture, read_all, read_csv, snapshot, write

import facenoise
from facenoise import UserError
from facenoise.data.formats.sources import open_crops


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def edit(path, key, /, **cells):
    header, *rows = table(path)
    (row,) = (row for row in rows if row[header.index("path" if "path" in header else "label")] == key)
    for column, value in cells.items():
        row[header.index(column)] = value
    save(path, [header, *rows])


@pytest.fixture
def cleaned(audited, editable, tmp_path):
    """Packs with the edited audit. Returns the new label of each source path that was kept."""
    source = open_crops(audited / "data")
    paths = {image: source.images.name(i) for i, image in enumerate(read_all(source))}

    def pack(name="cleaned", **options):
        facenoise.pack(audited / "data", tmp_path / name, audit=editable, **options)
        data = open_crops(tmp_path / name)
        return {paths[image]: data.classes[label] for image, label in zip(read_all(data), data.labels, strict=True)}

    return pack


def test_it_drops_relabels_and_merges_and_lists_every_change(audited, cleaned, tmp_path):
    before = snapshot(audited)
    labels = cleaned()
    assert snapshot(audited) == before
    assert len(labels) == 239
    assert [labels[path] for path in ("007/0.jpg", "alias/3.jpg", "lone/0.jpg")] == ["=1+1", "p01", "lone"]
    changes = {row[0].lstrip("'"): row[2] for row in read_csv(tmp_path / "cleaned/changes.csv").values()}
    everything = {path.relative_to(audited / "data").as_posix() for path in (audited / "data").rglob("*.jpg")}
    assert changes.keys() == {path for path in everything if labels.get(path) != path.partition("/")[0]}
    assert [changes[path] for path in ("007/0.jpg", "007/1.jpg", "alias/0.jpg")] == ["relabel", "drop", "merge"]
    assert labels.keys() - cleaned("fewer", drop_duplicates=True).keys() == {"p02/7.jpg"}


def test_it_counts_each_kind_of_change(audited, tmp_path):
    counts = facenoise.pack(audited / "data", tmp_path / "cleaned", audit=audited / "audit")
    assert counts == {"images": 239, "classes": 31, "skipped": 0, "dropped": 7, "relabelled": 5, "merged": 5}


def test_a_user_s_edits_count(editable, cleaned):
    samples = editable / "samples.csv"
    identities = editable / "identities.csv"
    edit(samples, "007/1.jpg", verdict="Clean")
    edit(samples, "p03/0.jpg", verdict="open")
    edit(samples, "p03/1.jpg", verdict="closed", suggested_label="zoë")
    edit(samples, "p00/2.jpg", verdict="closed", suggested_label="visitor")
    save(identities, [*table(identities), ["visitor"]])
    edit(identities, "alias", same_as="")
    edit(identities, "p04", drop="yes")
    edit(identities, "p05", same_as="p06")
    edit(identities, "p06", same_as="p05")
    labels = cleaned()
    paths = ("007/1.jpg", "p03/0.jpg", "p03/1.jpg", "p00/2.jpg", "alias/0.jpg", "p04/0.jpg")
    assert [labels.get(path) for path in paths] == ["007", None, "Zoë", "visitor", "alias", None]
    assert labels["p05/0.jpg"] == labels["p06/0.jpg"]


def test_tables_as_a_spreadsheet_saves_them_give_the_same_set(editable, cleaned):
    expected = cleaned("first")
    for path in editable.glob("*.csv"):
        header, *rows = table(path)
        rows = [["7" if cell == "007" else cell.replace("/", "\\") for cell in row] + ["a note"] for row in rows[::-1]]
        rows = [[unicodedata.normalize("NFD", cell) for cell in row] for row in rows]
        lines = [["Checked in May"], [], [*map(str.upper, header), "mine"], *rows, [""] * len(header)]
        save(path, lines, "utf-8-sig", delimiter=";")
    assert cleaned() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"verdict": "maybe"}, "clean, closed or open, not 'maybe'"),
        ({"verdict": "closed", "suggested_label": "p0"}, "'p0' is no identity"),
        ({"id": "0"}, "has a row already"),
        ({"id": "999"}, "whole number under 246"),
        ({"path": "p04/0.jpg"}, "sorted alone"),
    ],
)
def test_a_bad_edit_is_named_and_nothing_is_written(editable, cleaned, tmp_path, cells, message):
    edit(editable / "samples.csv", "p03/0.jpg", **cells)
    with pytest.raises(UserError, match=message):
        cleaned()
    assert list(tmp_path.iterdir()) == [editable]


def test_a_table_that_was_cut_short_is_refused(editable, cleaned):
    save(editable / "samples.csv", table(editable / "samples.csv")[:-3])
    with pytest.raises(UserError, match="lacks 3 of its 246 rows"):
        cleaned()


def test_an_audit_of_other_data_is_refused(audited, tmp_path):
    write(shutil.copytree(audited / "data", tmp_path / "other") / "007/0.jpg", picture())
    with pytest.raises(UserError, match="an audit of other data"):
        facenoise.pack(tmp_path / "other", tmp_path / "cleaned", audit=audited / "audit")
