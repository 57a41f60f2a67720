"""The report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import facenoise

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync dump-dom"
VISIT = """
<script>
(async () => {
  const seen = {}, all = (selector) => [...document.querySelectorAll(selector)];
  async function look(name, id, value) {
    const control = document.getElementById(id);
    if (value === undefined) control?.click();
    else { control.value = value; control.dispatchEvent(new Event(id === "search" ? "input" : "change")); }
    await new Promise((done) => setTimeout(done, 500));
    seen[name] = {
      names: all("h3").map((h) => h.textContent),
      text: document.getElementById("list").textContent,
      widths: all("img").map((image) => image.naturalWidth),
    };
  }
  await look("first");
  await look("second", "next");
  await look("search", "search", "<IMG");
  await look("cleared", "search", "");
  for (const filter of ["split", "small", "copies"]) await look(filter, "filter", filter);
  document.title = JSON.stringify(seen);
})();
</script>
"""


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_report_pages_searches_filters_and_keeps_names_as_text(audited, tmp_path, monkeypatch):
    for limit in ("_FIRST_SHARD", "_SHARD"):  # So that most faces load on demand.
        monkeypatch.setattr(f"facenoise.report.audit_report.{limit}", 8)
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "audit")
    page = tmp_path / "audit/report.html"
    page.write_text(page.read_text(encoding="utf-8") + VISIT, encoding="utf-8")
    flags = [*FLAGS.split(), "virtual-time-budget=20000", f"user-data-dir={tmp_path / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [BROWSER, *(f"--{flag}" for flag in flags), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))

    markup = "<img src=x onerror=alert(1)>"
    assert set(seen["first"]["names"][:6]) == {"007", "=1+1", markup, 'say "hi"; ok, bye', "Zoë", "p00"}
    assert [len(seen[view]["names"]) for view in ("first", "second", "cleared")] == [20, 12, 20]
    assert [seen[view]["names"] for view in ("search", "split", "small")] == [[markup], ["alias"], ["lone"]]
    # A closed-set face stands between its given and its suggested identity; an open-set one beside the given.
    assert seen["search"]["widths"] == [72] * 5
    assert 'say "hi"; ok, bye (100%)' in seen["search"]["text"]
    assert "too few images to judge" in seen["small"]["text"]
    assert "p02/7.jpg" in seen["copies"]["text"]
    assert {width for view in seen.values() for width in view["widths"]} == {72}
