"""The review's server and its decisions. tests/report has its page."""

import json
import shutil
import signal
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from coded_faces import records_of
from helpers import snapshot, write
from reviews import decide, packed_labels

import facenoise
from facenoise import UserError
from facenoise.cleaning.reviewing import Review
from facenoise.report.review_server import make_app


def changes(data, audit, out):
    counts = facenoise.pack(data, out, audit=audit)
    return {row["path"]: row["new_label"] for row in records_of(out / "changes.csv")}, counts


@pytest.fixture
def client(editable):
    return make_app(Review(editable), "token").test_client()


def test_what_the_review_foretells_is_what_pack_does(audited, editable, tmp_path):
    before = snapshot(editable)
    review = decide(
        editable,
        ("p05/0.jpg", "drop"),
        ("p05/0.jpg", "move", "p06"),
        ("Zoë/1.jpg", "keep"),
        ("p08/0.jpg", "keep"),
        ("p08", "drop"),
        ("alias", "separate", "p01"),
        ("p20", "merge", "p21"),
        ("p22", "drop"),
    )
    review.undo()
    changed, counts = changes(audited / "data", editable, tmp_path / "cleaned")
    assert counts | review.changes.counts() == counts
    assert (changed["p05/0.jpg"], changed["p08/0.jpg"], changed["p20/3.jpg"]) == ("p06", "", "p21")
    assert not {"Zoë/1.jpg", "alias/0.jpg", "p22/0.jpg"} & changed.keys()
    assert {path: content for path, content in snapshot(editable).items() if path.name != "decisions.json"} == before


def test_a_decision_overrules_an_edit_of_the_tables_and_says_so(audited, editable, tmp_path, caplog):
    table = (editable / "samples.csv").read_text(encoding="utf-8")
    for path in ("p05/0.jpg", "p05/1.jpg"):
        table = table.replace(f'"{path}","p05",clean', f'"{path}","p05",drop')
    write(editable / "samples.csv", table)
    assert decide(editable, ("p05/0.jpg", "keep")).changes.counts()["dropped"] == 8
    changed, _ = changes(audited / "data", editable, tmp_path / "cleaned")
    assert ("p05/0.jpg" in changed, changed["p05/1.jpg"]) == (False, "")
    assert "decisions.json: 1." in caplog.text


@pytest.mark.parametrize("merges", [[("p20", "p21"), ("p20", "p22")], [("p21", "p20"), ("p20", "p22")]])
def test_three_names_of_one_person_become_one(audited, editable, tmp_path, merges):
    decide(editable, *((name, "merge", other) for name, other in merges))
    labels = packed_labels(audited / "data", editable, tmp_path / "all")
    assert {labels[f"p2{i}/0.jpg"] for i in range(3)} == {"p22"}
    decide(editable, ("p20", "separate", "p22"))
    labels = packed_labels(audited / "data", editable, tmp_path / "apart")
    assert labels["p20/0.jpg"] == labels["p21/0.jpg"] != labels["p22/0.jpg"]


def test_an_identity_can_be_created_and_renamed_and_both_can_be_undone(audited, editable, tmp_path):
    decide(editable, ("Noa", "create"), ("p00/2.jpg", "move", "Noa"), ("Noa", "rename", "Noor"))
    review = decide(editable, ("p05", "rename", "P06"))
    labels = packed_labels(audited / "data", editable, tmp_path / "cleaned")
    assert [labels[path] for path in ("p00/2.jpg", "p05/0.jpg", "p06/0.jpg")] == ["Noor", "P06", "P06 (2)"]
    assert {"manual rename", "manual relabel"} < {row["reason"] for row in records_of(tmp_path / "cleaned/changes.csv")}
    for _ in range(4):
        review.undo()
    assert review.outcome.names.tolist() == review.record.keys == review.audit.classes.tolist()


@pytest.mark.parametrize("name", ["", " a", "a\nb", "x" * 201, "ZOË"])
def test_a_new_name_must_be_plain_and_free(editable, name):
    with pytest.raises(UserError, match="name"):
        decide(editable, (name, "create"))
    assert not (editable / "decisions.json").exists()


def test_a_copy_that_was_kept_stays(audited, editable, tmp_path):
    decide(editable, ("", "drop_copies"))
    assert "p02/7.jpg" not in packed_labels(audited / "data", editable, tmp_path / "without")
    decide(editable, ("p02/7.jpg", "keep"))
    assert "p02/7.jpg" in packed_labels(audited / "data", editable, tmp_path / "with", drop_duplicates=True)


def test_format_1_keeps_its_meaning(audited, editable, tmp_path):
    """There, a second merge replaced the first, and a decision did not apply if its name had another face."""
    steps = [[{"identity": "p20", "action": "merge", "other": other}] for other in ("p21", "p22")]
    steps.append([{"identity": "p05", "action": "drop", "other": None, "faces": {"p05": "1"}}])
    write(editable / "decisions.json", json.dumps({"format": 1, "steps": steps}))
    before = packed_labels(audited / "data", editable, tmp_path / "before")
    assert [before[f"{name}/0.jpg"] for name in ("p20", "p21", "p05")] == ["p22", "p21", "p05"]
    decide(editable, ("p09", "keep"))
    assert json.loads((editable / "decisions.json").read_text())["format"] == 2
    assert packed_labels(audited / "data", editable, tmp_path / "after") == before


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "steps", [None, [1], [[{"action": "drop"}]], [[{"identity": 7, "action": "drop", "other": None}]]]
)
def test_a_damaged_file_of_decisions_is_refused(audited, editable, tmp_path, steps, version):
    write(editable / "decisions.json", json.dumps({"format": version, "steps": steps}))
    with pytest.raises(UserError, match="is not as `facenoise review` wrote it"):
        facenoise.pack(audited / "data", tmp_path / "cleaned", audit=editable)


def test_it_needs_the_audited_data(audited, editable, faces, tmp_path):
    with pytest.raises(UserError, match="is not an audit of"):
        Review(editable, faces)
    assert len(Review(editable, shutil.copytree(audited / "data", tmp_path / "moved")).data) == 246
    with pytest.raises(UserError, match=r"has no audit\.json"):
        facenoise.review(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_only_its_own_page_with_the_token_is_answered(client, editable):
    step = {"step": [["image", 0, "drop", None]]}
    refused = [
        client.get("/"),
        client.get("/wrong/"),
        client.get("/wrong/face/0"),
        client.get("/token/", headers={"Host": "elsewhere.example"}),
        client.post("/token/decide", json=step, headers={"Origin": "http://elsewhere.example"}),
        client.post("/token/decide", json=step, headers={"Origin": "http://localhost:1"}),
        client.post("/token/decide", data=json.dumps(step), content_type="text/plain"),
        client.get("/token/decide"),
        *(
            client.get(f"/token/{path}")
            for path in ("audit.json", "static/x", "face/../audit.json", "face/-1", "face/246")
        ),
    ]
    assert all(400 <= response.status_code < 500 for response in refused)
    assert not (editable / "decisions.json").exists()
    assert client.get("/token/face/245").mimetype == "image/jpeg"
    assert client.post("/token/decide", json=step, headers={"Origin": "http://localhost"}).json["steps"] == 1


@pytest.mark.parametrize(
    "decision",
    [
        ["image", 246, "drop", None],
        ["image", -1, "drop", None],
        ["image", 0, "move", None],
        ["image", 0, "merge", 1],
        ["identity", 3, "merge", 3],
        ["image", "x", "drop", None],
        [],
    ],
)
def test_an_unsound_decision_is_refused_with_its_whole_step(client, editable, decision):
    assert client.post("/token/decide", json={"step": [["image", 1, "drop", None], decision]}).status_code == 400
    assert not (editable / "decisions.json").exists()


def test_the_command_serves_on_loopback_and_a_kill_loses_nothing(audited, editable, tmp_path):
    command = [sys.executable, "-m", "facenoise", "review", editable]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[1]
            assert address.startswith("http://127.0.0.1:")
            body = json.dumps({"step": [["image", 7, "drop", None]]}).encode()
            request = Request(f"{address}decide", body, {"Content-Type": "application/json"})
            build_opener(ProxyHandler({})).open(request).close()
        finally:
            server.send_signal(signal.SIGKILL)
    assert changes(audited / "data", editable, tmp_path / "cleaned")[0]["007/7.jpg"] == ""
