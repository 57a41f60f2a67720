"""Decodes batches of given sample ids. It has no state or randomness, so resuming needs nothing from it."""

import os
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from facenoise.data.formats.opening import ALIGN_FIRST
from facenoise.data.images import BadImage, CannotOpen, Images, WrongSize, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import cores
from facenoise.distributed import all_max, world_size
from facenoise.errors import UserError
from facenoise.progress import rank_log

MAX_BAD_SHARE = 0.01
_ALWAYS_TOLERATED = 3
_NAMED_IN_LOG = 10
_MOST_WORKERS = 8  # So many decoded 25,000 crops a second, twice what one H200 trains on.


class Loader(Protocol):
    def __len__(self) -> int: ...

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """For each batch of ids: the ids really loaded, and their network inputs on the device.

        A bad image gives way to the next good one, id and all, so that shapes never change.
        """
        ...


class BadImages:
    """Counts the distinct images that were skipped, and stops the run when they are too many."""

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
        """Add what the other ranks have skipped."""
        if world_size() > 1:
            self.seen = all_max(torch.from_numpy(self.seen).byte()).bool().numpy()
            self.count = int(self.seen.sum())
            first = int(self.seen.argmax())
            self._check(first, f"One is {self.images.name(first)}.")

    def _check(self, position: int, example: str) -> None:
        if is_too_many(self.count, len(self.images)):
            raise UserError(
                f"{self.count:,} of {len(self.images):,} images cannot be used, over the limit of "
                f"{MAX_BAD_SHARE:.0%}. {example} {self._cure(position)}"
            )

    def _cure(self, position: int) -> str:
        """The advice that fits the bad image at `position`."""
        try:
            decode(self.images.read(np.array([position]))[0])
        except WrongSize:
            return ALIGN_FIRST
        except CannotOpen:
            return "Make the files readable, and run the same command again."
        except BadImage:
            pass
        return "`facenoise pack` writes a copy without them."


@dataclass
class Read:
    """One batch, as a worker hands it over."""

    ids: np.ndarray
    content: Any
    reasons: dict[int, str]  # Why each image that was replaced is bad.

    def pin_memory(self) -> "Read":
        """DataLoader calls this."""
        return Read(self.ids, self.content.pin_memory(), self.reasons) if isinstance(self.content, Tensor) else self


def read_batch(images: Images, ids: np.ndarray, convert: Callable[[bytes], Any]) -> Read:
    """`content` is a list of `convert(encoded image)`. Where that finds a bad image, the next id stands in."""
    read = Read(np.array(ids), [], {})
    for row, data in enumerate(images.read(read.ids)):
        while len(read.content) == row:
            try:
                read.content.append(convert(data))
            except BadImage as error:
                read.reasons[int(read.ids[row])] = str(error)
                if is_too_many(len(read.reasons), len(images)):
                    return read  # The loader stops when it counts these.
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
    """`ids`, repeated if they are fewer than the ranks, so that no rank goes without an image."""
    return np.resize(ids, max(len(ids), world_size()))


def default_workers(device: torch.device) -> int:
    """On a CPU, decoding would only take cores from the network."""
    if device.type != "cuda":
        return 0
    own_cores = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(own_cores, _MOST_WORKERS), 1)


def _outlive_sigterm(_: int) -> None:
    """A scheduler signals every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextmanager
def explain_dead_workers() -> Iterator[None]:
    """torch reports a dead worker from a signal handler, in whatever code is running at the time."""
    try:
        yield
    except RuntimeError as error:
        if "DataLoader worker" not in str(error):
            raise
        raise UserError(
            f"A loader process died: {str(error).strip()} If memory ran out, lower runtime.workers. "
            "Run the same command to resume."
        ) from None


class _Batches(Dataset[Read | UserError]):
    def __init__(self, read: Callable[[Images, np.ndarray], Read], images: Images, ids: Sequence[np.ndarray]) -> None:
        self.read = read
        self.images = images
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Read | UserError:
        try:
            return self.read(self.images, self.ids[index])
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


class ImageLoader:
    """OpenCV on the CPU, in `workers` processes (0: in this one)."""

    name = "OpenCV"

    def __init__(self, images: Images, device: torch.device, workers: int = 0) -> None:
        self.images = images
        self.device = device
        self.workers = workers
        self.bad = BadImages(images)

    def __len__(self) -> int:
        return len(self.images)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        side = torch.cuda.Stream() if self.device.type == "cuda" else None  # The copy overlaps the step before.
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
        results = DataLoader(
            _Batches(read, self.images, batches),
            batch_size=None,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Leaves the global generator alone.
            worker_init_fn=_outlive_sigterm,
        )
        stream = iter(results)
        try:
            for result in stream:
                if isinstance(result, UserError):
                    raise result
                yield self._counted(result)
        finally:
            if self.workers:  # They would not heed the SIGTERM that Python ends them with.
                stream._shutdown_workers()  # type: ignore[attr-defined]

    def _counted(self, read: Read) -> Read:
        for position, reason in read.reasons.items():
            self.bad.add(position, reason)
        return read
