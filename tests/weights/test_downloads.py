"""Downloads from a server on loopback that stalls, cuts and corrupts its answers."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import write

from facenoise import UserError
from facenoise.alignment import weights
from facenoise.caching import cache_folder
from facenoise.data import downloads
from facenoise.data.downloads import download

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
CAUSES = {
    "silent": "the server sent nothing",
    "stalled": "the server sent nothing",
    "cut": "the connection was cut",
    "cut with no length": "invalid hash",
    "corrupt": "invalid hash",
    "busy": "503",
}


class Unreliable(BaseHTTPRequestHandler):
    """Answers each request with the next of the server's `faults`, and then properly."""

    def do_GET(self):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "busy":
            return self.send_error(503)
        if fault != "silent":
            self.send_response(200)
            if fault != "cut with no length":
                self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write({None: CONTENT, "corrupt": CONTENT[::-1]}.get(fault, CONTENT[:1000]))
        if fault in ("silent", "stalled"):
            self.server.closing.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
    with ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as running:
        running.faults = []
        running.requests = 0
        running.closing = threading.Event()
        running.url = f"http://127.0.0.1:{running.server_port}/file"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.closing.set()
        running.shutdown()


@pytest.mark.parametrize("fault", CAUSES)
def test_a_failed_attempt_is_repeated(server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(downloads, "STALL_SECONDS", 1)
    server.faults = [fault]
    download(server.url, tmp_path / "file", "", SHA256)
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert server.requests == 2


@pytest.mark.parametrize("fault", CAUSES)
def test_a_lasting_fault_gets_its_cause_and_the_cure_and_leaves_nothing(server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(downloads, "STALL_SECONDS", 0.2 if fault in ("silent", "stalled") else 30)
    server.faults = [fault] * 10
    with pytest.raises(UserError, match=f"{CAUSES[fault]}.* Ask a friend.$"):
        download(server.url, tmp_path / "file", "Ask a friend.", SHA256)
    assert len(server.faults) == 10 - 1 - downloads.RETRIES
    assert list(tmp_path.iterdir()) == []


def test_a_cut_file_is_noticed_without_a_hash(server, tmp_path):
    server.faults = ["cut"]
    download(server.url, tmp_path / "file", "")
    assert (tmp_path / "file").read_bytes() == CONTENT


def test_damaged_detector_weights_are_downloaded_again(server, monkeypatch):
    monkeypatch.setattr(weights, "URL", server.url)
    monkeypatch.setattr(weights, "SHA256", SHA256)
    write(cache_folder() / "retinaface_mnet025.pth", bytes(len(CONTENT)))
    assert weights._download().read_bytes() == CONTENT
