"""The review's server and its decisions. tests/report has its page."""

import json
import shutil
import signal
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from coded_faces import records_of
from helpers import picture, snapshot, write

import facenoise
from facenoise import UserError
from facenoise.cleaning.decisions import Decision
from facenoise.cleaning.reviewing import Review
from facenoise.report.review_server import make_app


def decide(folder, *decisions):
    """Each is (path or name, action), and perhaps another name."""
    review = Review(folder)
    labels = review.data.classes.tolist()
    paths = review.data.images.paths.tolist()
    for subject, action, *other in decisions:
        kind, number = ("image", paths.index(subject)) if subject in paths else ("identity", labels.index(subject))
        review.decide([Decision(kind, number, action, *map(labels.index, other))])
    return review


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


def test_decisions_follow_their_images_into_a_second_audit(audited, tmp_path, caplog):
    data = shutil.copytree(audited / "data", tmp_path / "data")
    model = audited / "model.npz"
    facenoise.audit(data, model=model, out=tmp_path / "first")
    decide(tmp_path / "first", ("p05/1.jpg", "drop"), ("p06/1.jpg", "drop"), ("p20", "merge", "p21"))
    (data / "007/5.jpg").unlink()  # Every later id changes.
    write(data / "p06/1.jpg", picture((1, 2, 3)))

    with pytest.raises(UserError, match="give --decisions"):
        facenoise.audit(data, model=model, out=tmp_path / "first")
    facenoise.audit(data, model=model, out=tmp_path / "forgetful")
    assert "first has a review of this data" in caplog.text
    facenoise.audit(data, model=model, out=tmp_path / "second", decisions=tmp_path / "first")
    assert "has changed or gone: 1" in caplog.text
    changed, _ = changes(data, tmp_path / "second", tmp_path / "cleaned")
    assert [path for path in changed if path.startswith(("p05", "p06"))] == ["p05/1.jpg"]
    assert changed["p20/0.jpg"] == "p21"


@pytest.mark.parametrize(
    "steps", [None, [1], [[{"action": "drop"}]], [[{"identity": 7, "action": "drop", "other": None}]]]
)
def test_a_damaged_file_of_decisions_is_refused(audited, editable, tmp_path, steps):
    write(editable / "decisions.json", json.dumps({"format": 1, "steps": steps}))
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
