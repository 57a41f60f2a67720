"""Makes docs/images/audit.png, the README's picture of an audit's report. It needs Chromium on the PATH.

The faces are drawings, with injected noise. No model embeds them: each embedding is a simulated vector, near a
random centre for the person who was drawn. So the picture shows what a report looks like, not how accurate one is.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import facenoise
from facenoise.data.corruption.uniform import inject_noise
from facenoise.data.synthetic import synthetic_faces

PEOPLE = 60
PICTURES_EACH = 20
NOISE_RATE = 0.06  # Few enough suspects in each identity that several identities fit in the picture.
OPEN_FRACTION = 0.3
EMBEDDING_SIZE = 128
SEED = 0
WIDTH = 1200
HEIGHT = 1000
BROWSER_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--virtual-time-budget=5000",
)


def write_noisy_set(folder: Path, embeddings_file: Path) -> None:
    """Write class folders of drawn faces, some of them misfiled, and a simulated embedding for each face."""
    clean = synthetic_faces(PEOPLE, PICTURES_EACH, SEED)
    strangers = synthetic_faces(round(NOISE_RATE * len(clean)), 1, SEED, group="stranger")
    data, truth = inject_noise(clean, strangers.images, noise_rate=NOISE_RATE, open_fraction=OPEN_FRACTION, seed=SEED)

    paths = [f"{data.classes[label]}/{i:04d}.jpg" for i, label in enumerate(data.labels)]
    for path, encoded in zip(paths, data.images.read(np.arange(len(data))), strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(encoded)

    is_stranger = truth.labels < 0
    people = np.where(is_stranger, PEOPLE + np.arange(len(data)), truth.labels)
    rng = np.random.default_rng(SEED)
    centres = rng.standard_normal((PEOPLE + len(data), EMBEDDING_SIZE))
    embeddings = centres[people] + rng.standard_normal((len(data), EMBEDDING_SIZE))
    np.savez(embeddings_file, paths=np.array(paths), embeddings=embeddings)


def take_screenshot(browser: str, page: Path, picture: Path, profile: Path) -> None:
    """Save the top of `page` as the PNG `picture`. `profile` is a new folder for the browser's own files."""
    command = [browser, *BROWSER_FLAGS, f"--user-data-dir={profile}"]
    command += [f"--window-size={WIDTH},{HEIGHT}", f"--screenshot={picture}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium does not start as root with its sandbox.
        command.append("--no-sandbox")
    subprocess.run([*command, page.as_uri()], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/images/audit.png"))
    options = parser.parse_args()
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        sys.exit("This needs chromium or google-chrome on the PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_noisy_set(folder / "demo/synthetic-faces", folder / "embeddings.npz")
        facenoise.audit(folder / "demo/synthetic-faces", model=folder / "embeddings.npz", out=folder / "audit")
        options.out.parent.mkdir(parents=True, exist_ok=True)
        take_screenshot(browser, folder / "audit/report.html", options.out.resolve(), folder / "profile")


if __name__ == "__main__":
    main()
