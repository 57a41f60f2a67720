import shutil
import threading
from contextlib import ExitStack

import pytest
from werkzeug.serving import make_server

from facenoise.cleaning.reviewing import Review
from facenoise.report.review_server import LOOPBACK, make_app


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A tab. The test fails if a script in it does, or if a name runs as one."""
    tab = browser.new_page()
    faults = []
    tab.on("pageerror", lambda error: faults.append(str(error)))
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield tab
    tab.close()
    assert not faults


@pytest.fixture
def serve():
    """Starts the review of an audit's folder, and returns its address."""
    with ExitStack() as stack:

        def start(folder):
            server = make_server(LOOPBACK, 0, make_app(Review(folder), "token"), threaded=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://{LOOPBACK}:{server.port}/token/"

        yield start
