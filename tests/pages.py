"""Helpers for the tests that open an audit's pages in a browser."""

import json

PHONE = {"width": 390, "height": 844}


def card(page, path):
    return page.locator(f"#list .card[title={json.dumps(path, ensure_ascii=False)}]").last


def settled(page):
    """Wait until the view has been built and, in a review, until every decision has been answered."""
    page.evaluate("""async () => {
      do {
        await (typeof requests === "undefined" ? null : requests);
        await new Promise((resolve) => setTimeout(resolve, 10));
      } while (document.getElementById("list").ariaBusy !== "false");
    }""")


def press(page, *keys):
    for key in keys:
        settled(page)
        page.keyboard.press(key)
    settled(page)
