"""Detects packages that are installed in several builds. The builds share a folder, and so break each other."""

from importlib import metadata

from facenoise.progress import warn_once

BUILDS = {
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "faiss": ("faiss-cpu", "faiss-gpu", "faiss-gpu-cu12"),
    "OpenCV": ("opencv-python-headless", "opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    "DALI": ("nvidia-dali-cuda130", "nvidia-dali-cuda120", "nvidia-dali-cuda110"),
}


def installed_builds(package: str) -> dict[str, str]:
    """Return the version of each installed build of `package`, which is a key of `BUILDS`."""
    return {name: found.version for name in BUILDS[package] for found in metadata.distributions(name=name)}


def clash(package: str) -> str | None:
    """Return a message with the cause and the cure if several builds of `package` are installed, and otherwise None."""
    builds = installed_builds(package)
    if len(builds) < 2:
        return None
    return f"{' and '.join(builds)} overwrite each other. Uninstall them all, then install one."


def warn_of_clash(package: str) -> None:
    if message := clash(package):
        warn_once(message)
