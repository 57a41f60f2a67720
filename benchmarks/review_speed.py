"""How long `facenoise review` takes to start, and Chromium to show each view. It suits audit_scale.py's audit."""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

VIEWS = (
    "show=all",
    "show=all&page=200",
    "show=second",
    "show=borderline",
    "show=blurriest",
    "q=0004321",
    "q=rec%23987654",
    "q=rec",
)
# From a change of the address until the page is built and has the server's state. Faces load after that.
TIME_A_VIEW = """async (view) => {
  const start = performance.now();
  history.replaceState(null, "", `#${view}`);
  await render();
  return performance.now() - start;
}"""
TIME_A_DECISION = """async () => {
  const start = performance.now();
  await send("decide", { step: [["image", 0, "drop", null]] });
  const took = performance.now() - start;
  await send("undo");
  return took;
}"""


def time_views(page: Page) -> None:
    for view in VIEWS:
        print(f"{view}: {page.evaluate(TIME_A_VIEW, view) / 1000:.2f} s")
        page.wait_for_timeout(1000)  # For its faces.
    print(f"A decision: {page.evaluate(TIME_A_DECISION) / 1000:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audit", type=Path)
    command = [sys.executable, "-m", "facenoise", "review", parser.parse_args().audit]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            assert server.stdout
            address = server.stdout.readline().split()[1]
            print(f"Start: {time.perf_counter() - start:.1f} s")
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(bypass_csp=True)
            page.goto(address, wait_until="networkidle")
            time_views(page)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
