"""The audit's report and its review, in a real browser."""

import shlex
import shutil

import numpy as np
import pytest
from coded_faces import write_people
from pages import PHONE, card, settled

import facenoise

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)  # Only so that a fault fails the test.
pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(params=["report", "review"])
def address(request, audited, editable, serve, tmp_path, monkeypatch):
    if request.param == "review":
        return serve(editable)
    monkeypatch.setattr("facenoise.report.audit_report._SHARD", 8)  # Most faces then load on demand.
    monkeypatch.setattr("facenoise.report.audit_report._PICTURED_WHOLE", 0)  # Some then load from their own files.
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "again")
    return (tmp_path / "again/report.html").as_uri()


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
    expect(page.locator("#list")).to_have_text("No name or path matches this search.")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_an_identity_shows_a_range_of_faces_its_second_person_and_a_closer_look(page, address):
    page.goto(f"{address}#show=second")
    expect(page.locator("h3")).to_have_text(["p00"])
    accepted = page.locator(".few figure")
    assert len({figure.get_attribute("title") for figure in accepted.all()}) == 6
    expect(page.locator(".heading:has-text('A second person') + .cards figure")).to_have_count(2)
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
        expect(page.locator(".merge")).to_contain_text("chose the name p01. Their similarity")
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
    expect(page.locator("#status")).to_have_text("2 of 2")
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
    expect(page.locator("#overview")).to_contain_text("The model is model.npz")
    expect(page.locator("h1 ~ p").first).to_contain_text("This audit can be trusted")
    expect(page.locator("footer")).not_to_contain_text("--force")

    paths = np.load(audited / "model.npz")["paths"]
    np.savez(tmp_path / "weak.npz", paths=paths, embeddings=np.random.default_rng(0).normal(size=(len(paths), 16)))
    facenoise.audit(audited / "data", model=tmp_path / "weak.npz", out=tmp_path / "weak")
    page.goto((tmp_path / "weak/report.html").as_uri())
    expect(page.locator("#trust")).to_contain_text("This audit cannot be trusted")
    expect(page.locator("footer .notice")).to_contain_text("add --force")
    expect(page.locator(".command").last).not_to_contain_text("--force")
    page.goto((finished_run / "audit/report.html").as_uri())
    expect(page.locator("#trust.notice")).to_be_visible()


def test_the_report_starts_with_a_contested_folder(page, contested_audit):
    page.goto((contested_audit / "audit/report.html").as_uri())
    expect(page.locator("h3").first).to_have_text("Kim")
    expect(page.locator("#list .merge").first).to_contain_text("the faces cannot say who owns the name")
    page.click("#list .merge a:text-is('Kim (2)')")
    expect(page.locator("h3")).to_have_text(["Kim (2)"])
    expect(page.locator("#list figcaption:has-text('Kim/2')")).to_have_count(6)
    expect_pictures(page)


@pytest.mark.parametrize("kind", ["report", "review"])
def test_a_search_transliterates_and_takes_a_folder_s_path(page, reader, serve, tmp_path, kind):
    data = write_people(tmp_path / "data", {"Søren": 0, "Wałęsa": 1, "Ann": 2, "Joann": 3, "Иван": 4})
    facenoise.audit(data, model=reader, out=tmp_path / "audit")
    page.goto(serve(tmp_path / "audit") if kind == "review" else (tmp_path / "audit/report.html").as_uri())
    expect(page.locator("h3")).to_have_count(5)  # With nothing to decide, it opens on the identities.
    for typed, name in (
        ("soren", "Søren"),
        ("walesa", "Wałęsa"),
        ("SØREN", "Søren"),
        ("ivan", "Иван"),
        (str(data / "Wałęsa"), "Wałęsa"),
        ('"C:\\faces\\Søren\\"', "Søren"),
    ):
        page.fill("#search", typed)
        settled(page)
        expect(page.locator("h3")).to_have_text([name])
        expect(page.locator("#list h2").last).to_have_text("Images: 6")


def test_a_phone_reaches_the_list_and_its_buttons_and_back_keeps_the_place(page, address):
    page.set_viewport_size(PHONE)
    page.goto(address)
    page.click(".tiles a[href='#show=wrong']")
    expect(page.locator("#list h2")).to_be_in_viewport()
    page.select_option("#filter", "all")
    settled(page)
    link = page.locator("h3 a").nth(12)
    link.scroll_into_view_if_needed()
    for button in page.locator("#bar button:visible").all():
        expect(button).to_be_in_viewport(ratio=1)
    assert min(button.bounding_box()["height"] for button in page.locator("button:visible").all()) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    place = page.evaluate("scrollY")
    for way_back in (page.go_back, lambda: page.click("#return")):
        link.click()
        expect(page.locator("#return")).to_be_in_viewport()
        way_back()
        expect(link).to_be_in_viewport()
        assert page.evaluate("scrollY") == place
    page.click("#next")
    expect(page.locator("#list h2")).to_be_in_viewport()


def test_a_report_that_was_copied_alone_says_what_is_missing(page, audited, tmp_path, monkeypatch):
    monkeypatch.setattr("facenoise.report.audit_report._SHARD", 8)
    monkeypatch.setattr("facenoise.report.audit_report._PICTURED_WHOLE", 0)
    monkeypatch.setattr("facenoise.report.audit_report._MOST_LISTED", 0)
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "audit")
    (tmp_path / "far/away").mkdir(parents=True)
    page.goto(shutil.copyfile(tmp_path / "audit/report.html", tmp_path / "far/away/report.html").as_uri())
    expect(page.locator("#no-faces")).to_be_in_viewport()
    page.fill("#search", "p09/")
    card(page, "p09/7.jpg").scroll_into_view_if_needed()
    expect(page.locator("#no-data")).to_be_in_viewport()


def test_the_last_command_on_the_page_cleans_the_set(page, audited, tmp_path, monkeypatch):
    data = shutil.copytree(audited / "data", tmp_path / "my data")
    monkeypatch.chdir(tmp_path)
    facenoise.audit("my data", model=audited / "model.npz", out="it's audited")
    page.goto((tmp_path / "it's audited/report.html").as_uri())
    program, command, source, destination, option, audit = shlex.split(page.locator(".command").last.inner_text())
    assert (program, command, source, option) == ("facenoise", "pack", str(data), "--audit")
    assert facenoise.pack(source, destination, audit=audit)["images"] == 239
