"""Downloads files with a time-out, retries and a hash check."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from facenoise.errors import UserError, describe, first_line
from facenoise.files import staged
from facenoise.progress import log, shows_bars

STALL_SECONDS = 30  # An attempt fails when the server sends nothing for this long.
RETRIES = 2
WAIT_SECONDS = 300  # How long a process waits for another one that is downloading the same file.
_CHUNK_BYTES = 1 << 16


def download(url: str, path: Path, cure: str, known_hash: str | None = None) -> None:
    """Write the file at `url` to `path`, whole or not at all. A stalled, cut or corrupt transfer is tried again.

    Args:
        url: An HTTP or HTTPS address.
        path: The destination. An existing file is replaced.
        cure: A sentence that tells the user how to do without the download.
        known_hash: The file's SHA-256, or another hash with its name, as in "md5:…".

    Raises:
        UserError: If every attempt fails. The message ends with `cure`.
    """
    import pooch  # Importing pooch takes time, and most commands download nothing.

    log.info("Downloading %s", url)
    downloader = pooch.HTTPDownloader(progressbar=shows_bars(), chunk_size=_CHUNK_BYTES, timeout=STALL_SECONDS)
    pooch.get_logger().setLevel("WARNING")
    with staged(path) as scratch:
        fetcher = pooch.Pooch(
            scratch.parent,
            base_url="",
            registry={scratch.name: known_hash},
            urls={scratch.name: url},
            retry_if_failed=RETRIES,
        )
        try:
            fetcher.fetch(scratch.name, downloader=downloader)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot download {url}: {_cause(error)} {cure}") from None


@contextmanager
def download_lock(path: Path) -> Iterator[None]:
    """Make the other processes wait during the block, so that a job downloads `path` once.

    The lock only avoids repeated work, because a download appears whole or not at all. A process that has waited too
    long, for example for a suspended process, therefore continues without the lock.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path.with_name(f"{path.name}.lock"), timeout=WAIT_SECONDS))
        except Timeout:
            log.warning("Another process has not finished downloading %s, so this process stops waiting.", path.name)
        yield


def _cause(error: OSError | ValueError) -> str:
    """Return a sentence that says why the last attempt failed."""
    from requests import RequestException
    from requests.exceptions import ChunkedEncodingError

    if isinstance(error, ChunkedEncodingError):
        return "the connection was cut before the end of the file."
    if isinstance(error, RequestException):
        # A stall in the middle of the file is raised as a plain ConnectionError, so only its text identifies it.
        is_stall = "timed out" in str(error)
        return f"the server sent nothing for {STALL_SECONDS} seconds." if is_stall else f"{first_line(error)}."
    if isinstance(error, ValueError):
        return "the file has an invalid hash, so it is not the expected one."
    return describe(error)
