"""Fetches a model's file, and checks that it is the expected one."""

from pathlib import Path

import torch

from facenoise.errors import UserError
from facenoise.progress import shows_bars


def download(url: str, path: Path, cure: str, sha256: str | None = None) -> None:
    """Writes what `url` holds to `path`, whole or not at all.

    Raises:
        UserError: If that fails, or the file lacks the given `sha256`. The message ends with `cure`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(url, str(path), hash_prefix=sha256, progress=shows_bars())
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot download {url} ({error}). {cure}") from None
