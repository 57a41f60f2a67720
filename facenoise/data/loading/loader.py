"""Decodes batches of given sample ids. A loader has no randomness, and no state that a checkpoint must save."""

import os
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from facenoise.data.formats.opening import ALIGN_FIRST
from facenoise.data.images import BadImage, CannotOpen, Images, WrongSize, decode, decoding_error
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import cores
from facenoise.distributed import all_max, world_size
from facenoise.errors import UserError
from facenoise.progress import rank_log

# A run stops when more than this share of its images is bad.
MAX_BAD_SHARE = 0.01
# This many bad images are tolerated even in a small set.
_ALWAYS_TOLERATED = 3
_NAMED_IN_LOG = 10
_MOST_WORKERS = 8  # This many workers decoded 25,000 crops a second, which is twice the training speed of one H200.


class Loader(Protocol):
    """A source of batches of network inputs."""

    def __len__(self) -> int: ...

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield, for each batch of ids, the ids that were really loaded and their network inputs on the device.

        A bad image and its id are replaced by the next good image and its id, so that shapes never change.
        """
        ...


class BadImages:
    """A count of the distinct images that were skipped. It stops the run when there are too many."""

    def __init__(self, images: Images) -> None:
        self.images = images
        self.seen = np.zeros(len(images), bool)
        self.count = 0

    def add(self, position: int, reason: str) -> None:
        if self.seen[position]:
            return
        self.seen[position] = True
        self.count += 1
        problem = f"{self.images.name(position)} {reason}"
        if self.count <= _NAMED_IN_LOG:
            rank_log.warning("Skipping a bad image: %s.", problem)
        self._check(position, f"The latest: {problem}.")

    def merge(self) -> None:
        """Add the images that the other ranks have skipped."""
        if world_size() > 1:
            self.seen = all_max(torch.from_numpy(self.seen).byte()).bool().numpy()
            self.count = int(self.seen.sum())
            first = int(self.seen.argmax())
            self._check(first, f"An example is {self.images.name(first)}.")

    def _check(self, position: int, example: str) -> None:
        if is_too_many(self.count, len(self.images)):
            raise UserError(
                f"{self.count:,} of {len(self.images):,} images cannot be used, over the limit of "
                f"{MAX_BAD_SHARE:.0%}. {example} {self._cure(position)}"
            )

    def _cure(self, position: int) -> str:
        """Return the advice that fits the bad image at `position`."""
        error = decoding_error(self.images.read(np.array([position]))[0])
        if isinstance(error, WrongSize):
            return ALIGN_FIRST
        if isinstance(error, CannotOpen):
            return "Make the files readable, and run the same command again."
        return "`facenoise pack` writes a copy without them."


@dataclass
class Read:
    """One batch, as a worker returns it."""

    ids: np.ndarray
    content: Any
    reasons: dict[int, str]  # This maps the id of each replaced image to the reason why it is bad.

    def pin_memory(self) -> "Read":
        """Return the batch in pinned memory. `DataLoader` calls this method."""
        return Read(self.ids, self.content.pin_memory(), self.reasons) if isinstance(self.content, Tensor) else self


def read_batch(images: Images, ids: np.ndarray, convert: Callable[[bytes], Any]) -> Read:
    """Read a batch whose `content` lists `convert(encoded image)`. A bad image is replaced by the next id's image."""
    read = Read(np.array(ids), [], {})
    for row, data in enumerate(images.read(read.ids)):
        while len(read.content) == row:
            try:
                read.content.append(convert(data))
            except BadImage as error:
                read.reasons[int(read.ids[row])] = str(error)
                if is_too_many(len(read.reasons), len(images)):
                    return read  # The loader raises an error when it counts these bad images.
                read.ids[row] = (read.ids[row] + 1) % len(images)
                (data,) = images.read(read.ids[row : row + 1])
    return read


def is_too_many(bad: int, total: int) -> bool:
    return bad == total or bad > max(_ALWAYS_TOLERATED, MAX_BAD_SHARE * total)


def read_pixels(images: Images, ids: np.ndarray) -> Read:
    read = read_batch(images, ids, decode)
    read.content = torch.from_numpy(np.array(read.content))
    return read


def pad_for_ranks(ids: np.ndarray) -> np.ndarray:
    """Return `ids`, repeated if there are fewer ids than ranks, so that every rank gets an image."""
    return np.resize(ids, max(len(ids), world_size()))


def default_workers(device: torch.device) -> int:
    """Return the default number of workers. It is 0 on a CPU, where they would only take cores from the network."""
    if device.type != "cuda":
        return 0
    own_cores = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(own_cores, _MOST_WORKERS), 1)


def _outlive_sigterm(_: int) -> None:
    """Ignore SIGTERM in a worker. A scheduler signals every process, but the trainer needs workers until it saves."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextmanager
def explain_dead_workers() -> Iterator[None]:
    """Turn a dead worker's error into `UserError`. PyTorch raises it from a signal handler, in any running code."""
    try:
        yield
    except RuntimeError as error:
        if "DataLoader worker" not in str(error):
            raise
        raise UserError(
            f"A loader process died: {str(error).strip()} If memory ran out, lower runtime.workers. "
            "Run the same command to resume."
        ) from None


def _read_or_error(read: Callable[[Images, np.ndarray], Read], images: Images, ids: Any) -> Read | UserError:
    try:
        return read(images, ids)
    except UserError as error:
        return error  # If a worker raised this error, it would reach the user wrapped in a traceback.


class ImageLoader:
    """A loader that decodes with OpenCV in `workers` processes, or in the current process if `workers` is 0."""

    name = "OpenCV"

    def __init__(self, images: Images, device: torch.device, workers: int = 0) -> None:
        self.images = images
        self.device = device
        self.workers = workers
        self.bad = BadImages(images)

    def __len__(self) -> int:
        return len(self.images)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        # On this stream, the copy to the GPU runs at the same time as the previous step.
        side = torch.cuda.Stream() if self.device.type == "cuda" else None
        for read in self._in_workers(read_pixels, batches):
            with torch.cuda.stream(side) if side else nullcontext():
                pixels = read.content.to(self.device, non_blocking=True)
            if side:
                torch.cuda.current_stream().wait_stream(side)
                pixels.record_stream(torch.cuda.current_stream())
            yield read.ids, to_inputs(pixels)
        self.bad.merge()

    def _in_workers(
        self, read: Callable[[Images, np.ndarray], Read], batches: Sequence[np.ndarray]
    ) -> Generator[Read, None, None]:
        if not len(batches):
            return
        results: DataLoader[np.ndarray] = DataLoader(
            batches,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=partial(_read_or_error, read, self.images),  # A worker calls this with each batch of ids.
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # This leaves PyTorch's global generator unchanged.
            worker_init_fn=_outlive_sigterm,
        )
        stream = iter(results)
        try:
            for result in stream:
                if isinstance(result, UserError):
                    raise result
                yield self._counted(result)
        finally:
            if self.workers:  # The workers ignore the SIGTERM that Python would end them with.
                stream._shutdown_workers()  # type: ignore[attr-defined]

    def _counted(self, read: Read) -> Read:
        for position, reason in read.reasons.items():
            self.bad.add(position, reason)
        return read
