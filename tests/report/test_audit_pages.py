"""The audit's report and its review, in a real browser."""

import json
import shutil

import numpy as np
import pytest
from coded_faces import records_of

import facenoise

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)  # Only so that a fault fails the test.
pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 390, "height": 844}


@pytest.fixture(params=["report", "review"])
def address(request, audited, editable, serve, tmp_path, monkeypatch):
    if request.param == "review":
        return serve(editable)
    monkeypatch.setattr("facenoise.report.audit_report._SHARD", 8)  # Most faces then load on demand.
    monkeypatch.setattr("facenoise.report.audit_report._PICTURED_WHOLE", 0)  # Some then load from their own files.
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "again")
    return (tmp_path / "again/report.html").as_uri()


def card(page, path):
    return page.locator(f"#list figure[title={json.dumps(path, ensure_ascii=False)}]").last


def expect_pictures(page):
    """Every face on the page has loaded."""
    expect(page.locator("#list .face i")).to_have_count(0)
    for picture in page.locator("#list img").all():
        picture.scroll_into_view_if_needed()
        expect(picture).to_have_js_property("naturalWidth", 112)


def test_a_search_finds_people_however_they_are_typed_and_any_image(page, address):
    page.set_viewport_size(PHONE)
    page.goto(address)
    for typed, name in (("ZOE", "Zoë"), ("bye, Say.", 'say "hi"; ok, bye'), ("<IMG", MARKUP)):
        page.fill("#search", typed)
        expect(page.locator("h3")).to_have_text([name])
    for typed, path, verdict in (
        ("Zoë/0.jpg", "Zoë/0.jpg", "Closed-set: p00"),
        ("C:\\x\\P07\\3.jpg", "p07/3.jpg", "Clean"),
    ):
        page.fill("#search", typed)
        expect(card(page, path)).to_contain_text(verdict)
        expect(card(page, path)).to_be_in_viewport()
        expect_pictures(page)
    page.fill("#search", "nobody at all")
    expect(page.locator("#status")).to_have_text("Nothing matches")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_an_identity_shows_a_range_of_faces_its_second_person_and_a_closer_look(page, address):
    page.goto(f"{address}#show=second")
    expect(page.locator("h3")).to_have_text(["p00"])
    accepted = page.locator(".accepted figure")
    assert len({figure.get_attribute("title") for figure in accepted.all()}) == 6
    expect(page.locator("h4:has-text('A second person') + .cards figure")).to_have_count(2)
    expect_pictures(page)
    card(page, "p00/2.jpg").locator(".subject").click()
    assert page.locator("#closer .subject img").bounding_box()["width"] > 300
    page.keyboard.press("Escape")
    page.click("h3 a")
    expect(page.locator("#list figcaption:has-text('p00/')")).to_have_count(8)


def test_merges_and_copies_show_both_sides(page, address):
    for name in ("alias", "p01"):
        page.goto(f"{address}#identity={name}")
        expect(page.locator("h3")).to_have_text([name])
        expect(page.locator(".merge")).to_contain_text("The name p01 stays. Similarity")
        expect(page.locator(".merge figure")).to_have_count(10)
    page.goto(f"{address}#show=copies")
    expect(page.locator(".copies figcaption a")).to_have_text(["p02", "p02"])
    expect_pictures(page)


def test_a_view_survives_a_reload_and_going_back(page, address):
    page.goto(f"{address}#show=all")
    expect(page.locator("h3")).to_have_count(20)
    page.click("#next")
    expect(page.locator("h3")).to_have_count(12)
    page.reload()
    expect(page.locator("#status")).to_have_text("Page 2 of 2")
    page.select_option("#filter", "small")
    expect(page.locator("h3")).to_have_text(["lone"])
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("h3")).to_have_text(["lone"])
    expect(page.locator("#filter")).to_have_value("small")
    page.go_back()
    expect(page.locator("h3")).to_have_count(12)


def test_a_page_names_its_data_and_its_model_and_warns_of_a_weak_one(page, audited, finished_run, tmp_path):
    page.goto((audited / "audit/report.html").as_uri())
    expect(page.locator("h1")).to_have_text(f"Audit of {audited.name}/data")
    expect(page.locator("#overview")).to_contain_text("judged by model.npz")
    expect(page.locator("body > .notice")).to_have_count(0)

    paths = np.load(audited / "model.npz")["paths"]
    np.savez(tmp_path / "weak.npz", paths=paths, embeddings=np.random.default_rng(0).normal(size=(len(paths), 16)))
    facenoise.audit(audited / "data", model=tmp_path / "weak.npz", out=tmp_path / "weak")
    page.goto((tmp_path / "weak/report.html").as_uri())
    expect(page.locator("body > .notice")).to_contain_text("These verdicts are unreliable")
    page.goto((finished_run / "audit/report.html").as_uri())
    expect(page.locator("#overview")).to_contain_text("judged by the run")
    expect(page.locator("body > .notice")).to_be_visible()


def changes_of(audited, audit, out):
    facenoise.pack(audited / "data", out, audit=audit)
    return {row["path"]: (row["new_label"], row["reason"]) for row in records_of(out / "changes.csv")}


def test_decisions_by_mouse_reach_pack(page, audited, editable, serve, tmp_path):
    page.goto(serve(editable))
    expect(page.locator("#outcome")).to_have_text("pack would drop 7, move 5 and merge 5 images.")
    expect(page.locator("#command")).to_contain_text(f"--audit {editable}")
    page.click("text=Merge as alias")
    expect(page.locator(".merge > .fate")).to_have_text("✓ Merged as alias")

    page.fill("#search", "p00")
    page.click("text=Select suspects")
    page.click("#keep")
    page.fill("#search", "p09/1")
    card(page, "p09/1.jpg").locator("text=Move").click()
    page.fill("#target", "zoe")
    page.keyboard.press("Enter")
    expect(card(page, "p09/1.jpg").locator(".fate")).to_have_text("✓ To Zoë")
    page.fill("#search", "lone")
    page.click("text=Drop identity")
    expect(page.locator("#outcome")).to_have_text("pack would drop 6, move 6 and merge 8 images.")

    changes = changes_of(audited, editable, tmp_path / "cleaned")
    assert changes["p01/0.jpg"] == ("alias", "manual merge")
    assert changes["p09/1.jpg"] == ("Zoë", "manual relabel")
    assert changes["lone/0.jpg"] == ("", "its identity is dropped")
    assert "p00/2.jpg" not in changes


def test_decisions_by_keyboard_reach_pack(page, audited, editable, serve, tmp_path):
    def press(*keys):
        expect(page.locator("#list")).to_have_attribute("aria-busy", "false")
        for key in keys:
            page.keyboard.press(key)

    page.goto(serve(editable))
    press("ArrowRight", "k")
    expect(page.locator(".merge > .fate")).to_have_text("✓ Kept apart")
    press("/")
    page.keyboard.type("p10/")
    expect(page.locator("h2").last).to_have_text("Images: 8")
    press("Enter", *["ArrowRight"] * 7, "d", "x", "ArrowRight", "x", "d", "ArrowRight", "d", "u", "m")
    page.keyboard.type("p11")
    press("Enter")
    expect(page.locator("#outcome")).to_have_text("pack would drop 10, move 6 and merge 0 images.")

    changes = changes_of(audited, editable, tmp_path / "cleaned")
    assert {path: label for path, (label, _) in changes.items() if path.startswith(("p10", "alias"))} == {
        "p10/0.jpg": "",
        "p10/1.jpg": "",
        "p10/2.jpg": "",
        "p10/4.jpg": "p11",
    }


def test_a_decision_that_was_not_saved_is_not_shown_as_made(page, editable, serve):
    page.goto(serve(editable))
    expect(page.locator(".merge > .fate")).to_have_text("Merged as p01")
    page.route("**/decide", lambda route: route.abort())
    page.click("text=Keep apart")
    expect(page.locator("#problem")).to_contain_text("That was not saved")
    expect(page.locator(".merge > .fate")).to_have_text("Merged as p01")


def test_the_report_starts_with_a_contested_folder(page, contested_audit):
    page.goto((contested_audit / "audit/report.html").as_uri())
    expect(page.locator("h3").first).to_have_text("Kim")
    expect(page.locator("#list .merge").first).to_contain_text("the faces cannot say who owns the name")
    page.click("#list .merge a:text-is('Kim (2)')")
    expect(page.locator("h3")).to_have_text(["Kim (2)"])
    expect(page.locator("#list figcaption:has-text('Kim/2')")).to_have_count(6)
    expect_pictures(page)


def test_the_review_starts_with_a_contested_folder_and_can_drop_either_person(page, contested_audit, serve, tmp_path):
    audit = shutil.copytree(contested_audit / "audit", tmp_path / "audit")
    page.goto(serve(audit))
    expect(page.locator("#list h2").first).to_have_text("Contested folders: 1")
    expect(page.locator("#outcome")).to_contain_text("drop 10, move 6")
    page.click("text=Drop identity")
    expect(page.locator("#outcome")).to_contain_text("drop 18, move 6")
    page.click("#undo")
    page.click("#list .merge a:text-is('Kim (2)')")
    expect(page.locator("h3")).to_have_text(["Kim (2)"])
    page.click("text=Drop identity")
    expect(page.locator("#outcome")).to_contain_text("drop 16, move 0")
    assert facenoise.pack(contested_audit / "data", tmp_path / "out", audit=audit)["dropped"] == 16
