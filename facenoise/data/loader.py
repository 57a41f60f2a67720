"""Decodes batches of given sample ids. It has no state or randomness, so resuming needs nothing from it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from facenoise.data.augment import to_inputs
from facenoise.data.images import CROP, BadImage, Images, decode
from facenoise.errors import UserError
from facenoise.progress import log

MAX_BAD_SHARE = 0.01
_ALWAYS_TOLERATED = 3
_NAMED_IN_LOG = 10


class Loader(Protocol):
    def __len__(self) -> int: ...

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """For each batch of ids: the ids really loaded, and their network inputs on the device.

        A bad image gives way to a good one of the same batch, id and all, so that shapes never change.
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
            log.warning("Skipping a bad image: %s.", problem)
        if self.count > max(_ALWAYS_TOLERATED, MAX_BAD_SHARE * len(self.images)):
            raise UserError(
                f"{self.count:,} of {len(self.images):,} images cannot be used, over the limit of "
                f"{MAX_BAD_SHARE:.0%}. The latest: {problem}. `facenoise pack` writes a copy without them."
            )


_Decoded = tuple[Tensor, Tensor, dict[int, str]]  # ids, pixels, and why each bad image is bad


class _Decoder(Dataset[_Decoded | UserError]):
    def __init__(self, images: Images, batches: Sequence[np.ndarray]) -> None:
        self.images, self.batches = images, batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> _Decoded | UserError:
        ids = np.array(self.batches[index])
        try:
            encoded = self.images.read(ids)
        except UserError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.
        pixels, good, reasons = np.zeros((len(ids), CROP, CROP, 3), np.uint8), np.ones(len(ids), bool), {}
        for row, data in enumerate(encoded):
            try:
                pixels[row] = decode(data)
            except BadImage as error:
                good[row], reasons[int(ids[row])] = False, str(error)
        if reasons and good.any():
            stand_ins = np.resize(np.flatnonzero(good), (~good).sum())
            ids[~good], pixels[~good] = ids[stand_ins], pixels[stand_ins]
        return torch.from_numpy(ids), torch.from_numpy(pixels), reasons


class ImageLoader:
    """OpenCV on the CPU, in `workers` processes (0: in this one)."""

    def __init__(self, images: Images, device: torch.device, workers: int = 0) -> None:
        self.images, self.device, self.workers = images, device, workers
        self.bad = BadImages(images)

    def __len__(self) -> int:
        return len(self.images)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        decoded = DataLoader(
            _Decoder(self.images, batches),
            batch_size=None,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Leaves the global generator alone.
        )
        for result in decoded:
            if isinstance(result, UserError):
                raise result
            ids, pixels, reasons = result
            for position, reason in reasons.items():
                self.bad.add(position, reason)
            yield ids.numpy(), to_inputs(pixels.to(self.device, non_blocking=True))
