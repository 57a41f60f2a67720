"""The review of raw photos: whole photos, other faces, photos without a face or a label, and quality."""

import pytest
from auditing.test_group_photos import PEOPLE, SIDE, SideBySide, group, shows
from coded_faces import records_of, write_people
from helpers import write
from pages import card, press, settled
from reviews import decide, edit, packed_labels

import facenoise
from facenoise import UserError

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)  # Only so that a fault fails the test.


@pytest.fixture
def audit(no_weights, monkeypatch, reader, tmp_path):
    """Audits tmp_path/photos, and returns the audit's folder."""
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", lambda *_: SideBySide())
    root = write_people(tmp_path / "photos", PEOPLE, range(5), SIDE)
    write_people(root, {".": 300}, range(100, 103), SIDE)
    write_people(root, {"p02": 2}, [7], 70)
    write(root / "p00/group.png", group(9, 500, 0, 501))
    write(root / "p01/notes.png", "no picture")
    write(root / "notes.png", "no picture either")

    def run(name="audit", **options):
        facenoise.audit(root, model=reader, out=tmp_path / name, scaling="-1..1", channels="rgb", **options)
        return tmp_path / name

    return run


def test_a_chosen_face_is_packed_and_is_judged_in_the_next_audit(audit, tmp_path):
    decide(audit(), ("p00/group.png", "face", 2), ("p00/group.png", "keep"))
    second = audit("second", decisions=tmp_path / "audit")
    (row,) = (row for row in records_of(second / "samples.csv") if row["path"] == "p00/group.png")
    assert (row["verdict"], row["box"].split()[0]) == ("open", str(2 * SIDE))
    for folder in (tmp_path / "audit", second):
        facenoise.pack(tmp_path / "photos", folder / "crops", audit=folder, layout="crops")
        assert shows((folder / "crops/p00/group.jpg").read_bytes(), 501, 9)
    with pytest.raises(UserError, match="does not have"):
        decide(second, ("p00/group.png", "face", 3))


def test_no_photo_is_packed_without_a_label(audit, tmp_path):
    folder = audit()
    decide(folder, ("100.png", "keep"))
    labels = packed_labels(tmp_path / "photos", folder, tmp_path / "out")
    assert (labels.get("100.png"), labels["101.png"]) == (None, "person 0001")
    edit(folder / "samples.csv", "101.png", verdict="clean")
    with pytest.raises(UserError, match="which has no label"):
        packed_labels(tmp_path / "photos", folder, tmp_path / "refused")


@pytest.mark.slow
def test_the_page_shows_whole_photos_new_identities_and_quality(page, audit, serve, tmp_path):
    folder = audit()
    page.goto(serve(folder))
    expect(page.locator("#list h2")).to_have_text("New identities: 1")
    page.keyboard.press("j")
    expect(page.locator("header")).to_be_focused()
    press(page, "r")
    page.fill("#target", "Noa")
    press(page, "Enter")
    expect(page.locator("#undecided")).to_have_text("All decided")

    page.select_option("#filter", "smallest")
    expect(page.locator(".card").first).to_contain_text("70 pixels")
    page.select_option("#filter", "groups")
    crop = card(page, "p00/group.png").locator(".subject img")
    first_url = crop.get_attribute("src")
    crop.click()
    expect(page.locator(".photo img")).to_have_js_property("naturalWidth", 3 * SIDE)
    expect(page.locator(".photo button")).to_have_count(3)
    page.get_by_label("Use face 3").click()
    expect(crop).not_to_have_attribute("src", first_url)

    page.select_option("#filter", "all")
    page.fill("#search", "notes")
    settled(page)
    expect(card(page, "notes.png").get_by_text("Keep")).to_be_disabled()
    card(page, "p01/notes.png").get_by_text("Keep").click()
    expect(card(page, "p01/notes.png").locator(".fate")).to_have_text("✓ Left out: it has no face to crop")

    counts = facenoise.pack(tmp_path / "photos", tmp_path / "crops", audit=folder, layout="crops")
    expect(page.locator("#outcome")).to_contain_text(
        f"write {counts['images']} images of {counts['classes']} identities"
    )
    assert shows((tmp_path / "crops/p00/group.jpg").read_bytes(), 501, 9)
    assert len(list((tmp_path / "crops/Noa").iterdir())) == 3
