import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from helpers import picture, read_all, read_csv, snapshot, write
from reviews import edit, save, table

import facenoise
from facenoise import UserError
from facenoise.data.formats.opening import open_crops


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


def changes_of(folder):
    """(action, reason) by path."""
    return {row[0].lstrip("'"): (row[2], row[4]) for row in read_csv(folder / "changes.csv").values()}


def id_of(folder, path):
    return next(row[0] for row in table(folder / "samples.csv") if row[1] == path)


def restamp(folder, **fields):
    stamp = folder / "audit.json"
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | fields))


def remove_baseline(folder):
    """Makes it an audit of the kind that the first release wrote."""
    (folder / "baseline.npz").unlink()
    stamp = json.loads((folder / "audit.json").read_text())
    del stamp["baseline"]
    (folder / "audit.json").write_text(json.dumps(stamp))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


# These images have the three verdicts. The audit suggests p00 for the second.
CLEAN, CLOSED, OPEN = "p03/0.jpg", "Zoë/0.jpg", "Zoë/1.jpg"


@pytest.mark.parametrize("has_baseline", [True, False])
@pytest.mark.parametrize(
    ("path", "cells", "label", "reason"),
    [
        (CLEAN, {"label": "p09"}, "p09", "manual relabel"),
        (CLOSED, {"label": "p09"}, "p09", "manual relabel"),
        (OPEN, {"label": "p09"}, "p09", "manual relabel"),
        (CLEAN, {"suggested_label": "P09"}, "p09", "manual relabel"),
        (CLOSED, {"suggested_label": "p09"}, "p09", "manual relabel"),
        (OPEN, {"suggested_label": "p09"}, "p09", "manual relabel"),
        (CLEAN, {"verdict": "closed", "label": "p09"}, "p09", "manual relabel"),
        (CLOSED, {"verdict": "clean", "label": "p00"}, "p00", "manual relabel"),
        (CLOSED, {"verdict": " CLEAN "}, "Zoë", None),
        (OPEN, {"suggested_label": "Zoë"}, "Zoë", None),
        (CLEAN, {"verdict": "DROP"}, None, "manual drop"),
        (CLEAN, {"verdict": "open"}, None, "manual drop"),
        (CLOSED, {"verdict": "drop"}, None, "manual drop"),
        (OPEN, {"verdict": "OPEN"}, None, "open-set"),
    ],
)
def test_an_edit_of_a_sample_is_obeyed(editable, cleaned, tmp_path, has_baseline, path, cells, label, reason):
    if not has_baseline:
        remove_baseline(editable)
    edit(editable / "samples.csv", path, **cells)
    assert cleaned().get(path) == label
    if has_baseline:  # Without the original findings, an edit cannot be told from a verdict.
        assert changes_of(tmp_path / "cleaned").get(path, (None, None))[1] == reason


@pytest.mark.parametrize(
    ("name", "key", "cells", "message"),
    [
        ("samples", CLOSED, {"verdict": ""}, "not ''"),
        ("samples", CLOSED, {"suggested_label": ""}, "needs a suggested_label"),
        ("samples", CLEAN, {"verdict": "closed"}, "needs a suggested_label"),
        ("samples", CLEAN, {"label": ""}, "label is empty"),
        ("samples", OPEN, {"label": "nobody"}, "is no identity"),
        ("samples", CLEAN, {"label": "p08", "suggested_label": "p09"}, "disagree"),
        ("samples", CLEAN, {"verdict": "drop", "label": "p09"}, "disagree"),
        ("samples", OPEN, {"verdict": "clean", "suggested_label": "p09"}, "disagree"),
        ("samples", OPEN, {"p_clean": "1"}, "Edit the verdict"),
        ("identities", "p03", {"label": "Renamed"}, "To rename it"),
        ("identities", "p03", {"drop": "maybe"}, "yes or no"),
        ("identities", "p03", {"same_as": "nobody"}, "is no identity"),
        ("identities", "p00", {"second_person": "no"}, "second_person has no effect"),
        ("duplicates", "p02/7.jpg", {"path": "p02/6.jpg", "original_path": "p02/7.jpg"}, "path edited"),
        ("duplicates", "p02/7.jpg", {"label": "p09"}, "not labelled 'p09'"),
    ],
)
def test_an_edit_that_cannot_be_obeyed_is_refused(editable, cleaned, name, key, cells, message):
    edit(editable / f"{name}.csv", key, **cells)
    with pytest.raises(UserError, match=message):
        cleaned()


def test_an_image_cannot_be_moved_to_a_dropped_identity(editable, cleaned):
    edit(editable / "samples.csv", CLEAN, label="p09")
    edit(editable / "identities.csv", "p09", drop="yes")
    with pytest.raises(UserError, match=f"edited to keep {CLEAN}"):
        cleaned()


def test_edits_in_an_added_column_are_refused(editable, cleaned):
    header, first, *rows = table(editable / "samples.csv")
    save(editable / "samples.csv", [[*header, "Drop"], [*first, "x"], *rows])
    with pytest.raises(UserError, match="line 2: this table's column 'drop'"):
        cleaned()


def test_edits_in_a_later_copy_are_refused_and_a_backup_is_not(editable, cleaned):
    workbook = write(editable / "samples.xlsx", b"edited")
    with pytest.raises(UserError, match=r"samples\.xlsx was saved after"):
        cleaned()
    os.utime(workbook, (0, 0))
    assert len(cleaned()) == 239


def test_a_note_may_have_several_lines(editable, cleaned):
    edit(editable / "identities.csv", "p04", drop="yes")
    header, *rows = table(editable / "identities.csv")
    save(editable / "identities.csv", [["mine", *header], *(['ask "Al",\n\nthen Bo\n', *row] for row in rows)])
    assert len(cleaned()) == 239 - 8
    with (editable / "identities.csv").open("a") as file:
        file.write('"no end\n')
    with pytest.raises(UserError, match="quote is never closed"):
        cleaned("again")


def test_identities_can_be_renamed_and_a_merge_reversed(editable, cleaned, tmp_path):
    identities = editable / "identities.csv"
    save(identities, [*table(identities), ["New name"]])
    edit(identities, "p03", same_as="New name")
    edit(identities, "p01", same_as="alias")
    labels = cleaned()
    assert [labels[path] for path in (CLEAN, "p01/0.jpg", "alias/0.jpg")] == ["New name", "alias", "alias"]
    assert changes_of(tmp_path / "cleaned")["p01/0.jpg"] == ("merge", "manual merge")


def test_a_loop_of_three_merges_keeps_a_name_that_the_user_chose(editable, cleaned):
    edit(editable / "identities.csv", "p01", same_as="p03")
    edit(editable / "identities.csv", "p03", same_as="alias")
    labels = cleaned()
    assert {labels[f"{name}/3.jpg"] for name in ("p01", "p03", "alias")} == {"alias"}


def test_an_added_row_cannot_drop_a_mistyped_name(editable, cleaned):
    header, *rows = table(editable / "identities.csv")
    mistyped = [{"label": "p4", "drop": "yes"}.get(column, "") for column in header]
    save(editable / "identities.csv", [header, *rows, mistyped])
    with pytest.raises(UserError, match="'p4' has no images"):
        cleaned()


def list_copies(folder, *pairs):
    ids = [[id_of(folder, path) for path in pair] for pair in pairs]
    save(folder / "duplicates.csv", [["id", "original_id"], *ids])


def test_duplicates_can_be_swapped_added_and_deleted(editable, cleaned, tmp_path):
    list_copies(editable)
    everything = cleaned("all", drop_duplicates=True).keys()
    assert len(everything) == 239
    list_copies(editable, ("p02/6.jpg", "p02/7.jpg"), ("p03/1.jpg", "p03/0.jpg"))
    assert everything - cleaned(drop_duplicates=True).keys() == {"p02/6.jpg", "p03/1.jpg"}
    assert changes_of(tmp_path / "cleaned")["p02/6.jpg"] == ("drop", "manual drop of a duplicate")
    assert everything - cleaned("without").keys() == {"p02/6.jpg", "p03/1.jpg"}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("p02/6.jpg", "p02/7.jpg"), ("p02/7.jpg", "p02/6.jpg")], "a copy of itself"),
        ([("p02/6.jpg", "p02/6.jpg")], "a copy of itself"),
        ([("p02/6.jpg", "p02/1.jpg"), ("p02/6.jpg", "p02/2.jpg")], "has a row already"),
        ([("p03/0.jpg", "p02/0.jpg")], "does not stay under the same label"),
    ],
)
def test_duplicates_that_cannot_be_dropped_are_refused(editable, cleaned, pairs, message):
    list_copies(editable, *pairs)
    with pytest.raises(UserError, match=message):
        cleaned(drop_duplicates=True)


def test_changes_tell_the_audits_verdicts_from_a_users(editable, cleaned, tmp_path):
    edit(editable / "samples.csv", CLOSED, verdict="drop")
    cleaned()
    changes = changes_of(tmp_path / "cleaned")
    reasons = [changes[path][1] for path in (OPEN, CLOSED, "alias/0.jpg")]
    assert reasons == ["open-set", "manual drop", "two names of one person"]


def test_an_unreliable_audit_needs_force(editable, cleaned, tmp_path, caplog):
    restamp(editable, reliable=False, unreliable_because="The model is weak.")
    with pytest.raises(UserError, match=r'unreliable: "The model is weak\." .* --force'):
        cleaned()
    assert list(tmp_path.iterdir()) == [editable]
    assert len(cleaned(force=True)) == 239
    assert "unreliable" in warnings_in(caplog)[0]


def test_it_says_what_it_changes_and_warns_only_of_large_losses(editable, cleaned, caplog):
    caplog.set_level("INFO", "facenoise")
    cleaned("as audited")
    assert {"The audit changes 17 of 246 images.", "  merge 5: two names of one person"} <= set(caplog.messages)
    assert warnings_in(caplog) == []  # "alias" is merged, not emptied.

    header, *rows = table(editable / "samples.csv")
    for row in rows:
        if row[2].startswith(("p1", "p2")):
            row[header.index("verdict")] = "drop"
    save(editable / "samples.csv", [header, *rows])
    cleaned()
    most, emptied = warnings_in(caplog)
    assert "56% of the set" in most
    assert "15 of 32, such as p10, p11" in emptied


@pytest.mark.parametrize("path", [OPEN, "p03/1.jpg"])
def test_a_change_that_the_fingerprint_misses_is_refused(audited, tmp_path, path):
    other = shutil.copytree(audited / "data", tmp_path / "other")
    write(other / path, picture())
    assert open_crops(other).fingerprint() == open_crops(audited / "data").fingerprint()
    with pytest.raises(UserError, match=f"changed for 1 of 246 images, such as {path}"):
        facenoise.pack(other, tmp_path / "cleaned", audit=audited / "audit", force=True)


def test_an_audit_that_has_lost_its_baseline_is_refused(editable, cleaned):
    write(editable / "baseline.npz", (editable / "baseline.npz").read_bytes()[:-100])
    with pytest.raises(UserError, match="missing or damaged"):
        cleaned()
    (editable / "baseline.npz").unlink()
    with pytest.raises(UserError, match="missing or damaged"):
        cleaned()


@pytest.fixture
def packed(audited, tmp_path):
    """The audited set as records, and their audit from embeddings that are named by key."""
    facenoise.pack(audited / "data", tmp_path / "records")
    with np.load(audited / "model.npz") as model:
        by_path = dict(zip(model["paths"].tolist(), model["embeddings"], strict=True))
    embeddings = [by_path[path] for path in open_crops(audited / "data").images.paths]
    np.savez(tmp_path / "keys.npz", paths=[f"train.rec#{key}" for key in range(1, 247)], embeddings=embeddings)
    facenoise.audit(tmp_path / "records", model=tmp_path / "keys.npz", out=tmp_path / "audit")
    return tmp_path


def test_packed_records_are_shown_by_their_files_names(audited, packed):
    for name in ("samples.csv", "duplicates.csv"):
        assert table(packed / "audit" / name) == table(audited / "audit" / name)
    report = (packed / "audit/report.html").read_text(encoding="utf-8")
    assert "p00/2.jpg" in report
    assert "train.rec#" not in report
    facenoise.pack(packed / "records", packed / "cleaned", audit=packed / "audit")
    assert changes_of(packed / "cleaned")[OPEN] == ("drop", "open-set")
    assert open_crops(packed / "cleaned").images.source_name(0) == "007/2.jpg"


def test_an_older_audit_that_names_records_by_key_applies(packed):
    remove_baseline(packed / "audit")
    header, *rows = table(packed / "audit/samples.csv")
    by_key = [[i, f"train.rec#{int(i) + 1}", *rest] for i, _, *rest in rows]
    save(packed / "audit/samples.csv", [header, *by_key])
    assert facenoise.pack(packed / "records", packed / "cleaned", audit=packed / "audit")["images"] == 239


def test_swapped_names_are_other_data_and_no_edit(packed):
    label_map = packed / "records/label_map.json"
    label_map.write_text(label_map.read_text().replace("p03", "?").replace("p04", "p03").replace("?", "p04"))
    with pytest.raises(UserError, match="the label changed for 16 of 246"):
        facenoise.pack(packed / "records", packed / "cleaned", audit=packed / "audit")


def test_tables_for_excel_have_a_mark_and_still_apply(audited, tmp_path):
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "audit", bom=True)
    for name in ("samples.csv", "identities.csv", "duplicates.csv"):
        assert (tmp_path / "audit" / name).read_bytes() == b"\xef\xbb\xbf" + (audited / "audit" / name).read_bytes()
    assert facenoise.pack(audited / "data", tmp_path / "cleaned", audit=tmp_path / "audit", bom=True)["dropped"] == 7
    assert (tmp_path / "cleaned/changes.csv").read_bytes().startswith(b"\xef\xbb\xbfid,")
