"""The review's page, in a real browser: each action reaches only what it shows, and `pack` writes what it says."""

import random
import re
import shutil
from collections import Counter
from urllib.parse import urlencode

import pytest
from pages import PHONE, card, press, settled
from reviews import packed_labels

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)  # Only so that a fault fails the test.
pytestmark = pytest.mark.slow


@pytest.fixture
def show(page, editable, serve):
    """Opens a view of the review of `editable`."""
    address = serve(editable)

    def open_view(**view):
        page.goto(f"{address}#{urlencode(view)}")
        settled(page)

    return open_view


@pytest.fixture
def packed(audited, editable, tmp_path):
    return lambda: packed_labels(audited / "data", editable, tmp_path / "cleaned")


def fate(page, path):
    return card(page, path).locator(".fate")


def click(page, text, within=None):
    (within or page).get_by_role("button", name=text, exact=True).first.click()
    settled(page)


def name_it(page, typed, choice):
    page.fill("#target", typed)
    page.locator("#choices button", has_text=choice).first.click()
    settled(page)


def test_merges_add_up_and_a_drop_says_whom_it_takes(page, show, packed):
    show()
    click(page, "Merge as alias")
    expect(page.locator(".merge > .fate")).to_have_text("✓ Merged as alias")
    show(identity="p01")
    click(page, "Merge…")
    name_it(page, "p20", "Merge into p20")
    expect(page.locator(".merge > .fate")).to_have_text("✓ Merged as p20")

    show(identity="p20")
    expect(page.locator(".heading:has-text('Moved or merged') + .cards .card")).to_have_count(8 + 5)
    click(page, "Drop identity")
    expect(page.locator("header .fate")).to_have_text("✓ Dropped, and so are the images of alias, p01")
    expect(page.locator("#message")).to_have_text("You dropped p20. That drops 21 images.")
    show(identity="p09")
    click(page, "Move", card(page, "p09/1.jpg"))
    name_it(page, "p20", "Move to p20, which is dropped")
    expect(fate(page, "p09/1.jpg")).to_have_text("✓ Dropped with p20")
    expect(page.locator("#message")).to_contain_text("But pack will not write 1 image")
    assert not {"alias/0.jpg", "p01/0.jpg", "p20/0.jpg", "p09/1.jpg"} & packed().keys()


def test_a_typed_name_is_never_guessed_and_can_become_an_identity(page, show, packed):
    show(identity="p00")
    click(page, "Select these")
    click(page, "Move…")
    page.fill("#target", "Zo")
    press(page, "Enter")
    expect(page.locator("#chooser")).to_be_visible()
    name_it(page, "Zo", "Create a new identity, Zo")
    expect(page.locator("#message")).to_have_text("You created Zo and moved 2 images to Zo.")
    show(identity="Zo")
    expect(page.locator(".card")).to_have_count(2)
    click(page, "Rename…")
    page.fill("#target", "Žofia")
    press(page, "Enter")
    expect(page.locator("h3")).to_have_text("Žofia")
    page.fill("#search", "zofia")
    expect(page.locator("#list h2")).to_have_text("Identities: 1")
    assert {path for path, label in packed().items() if label == "Žofia"} == {"p00/2.jpg", "p00/3.jpg"}


def test_select_all_spares_accepted_faces_and_originals(page, show, packed):
    show(identity="Zoë")
    card(page, "Zoë/5.jpg").focus()
    press(page, "a", "d")
    show(show="copies")
    press(page, "a", "d")
    expect(page.locator("[data-queue=copies] b")).to_have_text("✓ All 1 done")
    labels = packed()
    assert {f"Zoë/{number}.jpg" for number in range(2, 8)} | {"p02/6.jpg"} < labels.keys()
    assert not {"Zoë/0.jpg", "p02/7.jpg"} & labels.keys()


def test_spare_copies_are_dropped_at_once_unless_kept(page, show, packed):
    show(show="copies")
    click(page, "Drop all spare copies")
    expect(page.locator(".card .fate")).to_have_text(["✓ Dropped as a copy", "Kept"])
    click(page, "Keep", card(page, "p02/7.jpg"))
    expect(page.locator(".card .fate")).to_have_text(["✓ Kept", "Kept"])
    assert "p02/7.jpg" in packed()


def test_a_key_too_many_reaches_nothing_else(page, show, packed):
    show(show="wrong")
    card(page, "007/1.jpg").locator("xpath=../*[1]").focus()
    press(page, *"ddddd")
    assert len(packed()) == 239 - 1


def test_a_key_goes_to_what_is_in_sight(page, show, packed):
    show(q="/3.jpg")
    page.set_viewport_size(PHONE)
    card(page, "p02/3.jpg").locator("input").check()
    card(page, "p24/3.jpg").focus()
    press(page, "d")
    expect(page.locator("#selected")).to_have_text("1 selected")
    expect(page.locator("#drop")).to_be_in_viewport()
    assert {"p02/3.jpg", "p24/3.jpg"} & packed().keys() == {"p02/3.jpg"}


def test_a_key_after_a_closer_look_at_a_merge_decides_the_merge(page, show):
    show()
    page.locator(".merge .subject").first.click()
    press(page, "Escape", "k")
    expect(page.locator(".merge > .fate")).to_have_text("✓ Kept apart")


def test_a_failed_save_stays_in_sight_until_it_is_tried_again(page, show, packed):
    show(q="/3.jpg")
    page.set_viewport_size(PHONE)
    page.route("**/decide", lambda route: route.abort(), times=1)
    click(page, "Drop", card(page, "p23/3.jpg"))
    click(page, "Drop", card(page, "p24/3.jpg"))
    expect(fate(page, "p23/3.jpg")).to_have_text("Kept")
    expect(page.locator("#problems")).to_contain_text("Not saved: dropping p23/3.jpg")
    expect(page.locator("#problems")).to_be_in_viewport()
    click(page, "Try again")
    expect(page.locator("#problems")).to_be_empty()
    assert not {"p23/3.jpg", "p24/3.jpg"} & packed().keys()


def test_undo_says_what_it_undid_and_a_double_click_is_one_step(page, show):
    show(identity="p09")
    card(page, "p09/1.jpg").get_by_text("Drop", exact=True).dblclick()
    click(page, "Drop", card(page, "p09/1.jpg"))
    click(page, "Undo")
    expect(page.locator("#message")).to_have_text("Undone: you had dropped p09/1.jpg.")
    expect(page.locator("#undo")).to_be_disabled()


def test_the_queues_are_worked_through_from_the_contested_folder_on(page, contested_audit, serve, tmp_path):
    audit = shutil.copytree(contested_audit / "audit", tmp_path / "audit")
    page.goto(serve(audit))
    expect(page.locator("#list h2")).to_have_text("Contested folders: 1")
    expect(page.locator("[data-queue=contested] b")).to_have_text("1 of 1 left")
    press(page, "j")
    expect(page.locator(".merge")).to_be_focused()
    first, second = page.locator("[data-side]").all()
    click(page, "This is Kim", second)
    expect(page.locator("[data-side] h4 a")).to_have_text(["Kim (2)", "Kim"])
    click(page, "Drop this person", first)
    expect(page.locator("[data-queue=contested] b")).to_have_text("✓ All 1 done")
    labels = packed_labels(contested_audit / "data", audit, tmp_path / "out")
    assert {path for path, label in labels.items() if "Kim" in label} == {f"Kim/{i}.png" for i in range(20, 26)}
    assert labels["Kim/20.png"] == "Kim"


def test_next_undecided_goes_from_queue_to_queue(page, show):
    show(show="all")
    for _ in range(int(re.search(r"\d+", page.inner_text("#undecided"))[0])):
        page.keyboard.press("j")
        expect(page.locator("#list :focus:not(.decided)")).to_be_visible()
        press(page, "k")
    expect(page.locator("#undecided")).to_have_text("All decided")


def act_at_random(page, show, rng):
    """Open one of a few related views, and use a random control in it."""
    names = ["p00", "p01", "p02", "alias", "Zoë"]
    show(**rng.choice([{"show": "split"}, {"show": "copies"}, *({"identity": name} for name in names)]))
    if rng.random() < 0.3:
        rng.choice(page.locator("#list [tabindex='0']").all()).focus()
        press(page, *rng.choice(["k", "d", "dd", "m", "ad", "ak", "xm", "u"]))
    else:
        wanted = "#list :not(.card) > .controls button, .heading button" if rng.random() < 0.6 else "#list button"
        rng.choice(page.locator(wanted).all()).click()
    if page.locator("#chooser").is_visible():
        page.fill("#target", rng.choice([*names, "Noa", "Lee"]))
        choices = page.locator("#choices button").all()
        (rng.choice(choices) if choices else page.locator("#cancel")).click()
    settled(page)


@pytest.mark.parametrize("seed", range(2))
def test_after_any_actions_the_page_shows_what_pack_writes(page, show, packed, seed):
    rng = random.Random(seed)
    for _ in range(20):
        act_at_random(page, show, rng)
    read_fates = "(all) => all.map((each) => [each.title, each.querySelector('.fate').textContent])"
    fates = page.locator("#list figure").evaluate_all(read_fates)  # These are as the last action left them.
    for number in range(1, 6):
        show(q=".jpg", page=number)
        fates += page.locator(".card").evaluate_all(read_fates)

    labels = packed()
    assert len(dict(fates)) == 246
    for path, text in fates:
        text = text.removeprefix("✓ ")
        shown = {"Kept": path.partition("/")[0], "To": text.removeprefix("To "), "Dropped": None}[text.split()[0]]
        assert shown == labels.get(path), (path, text)
    sizes = Counter(labels.values())
    expect(page.locator("#outcome")).to_contain_text(f"write {len(labels)} images of {len(sizes)} identities")
    for number in (1, 2):
        show(show="all", page=number)
        for header in page.locator("header").all():
            size = re.search(r"Will have (\d+)", header.locator(".fate").inner_text())
            assert sizes[header.locator("h3").inner_text()] == (int(size[1]) if size else 0)
