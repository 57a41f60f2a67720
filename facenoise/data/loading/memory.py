"""Keeps a small set's network inputs on the device, so that a batch is one indexing operation."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from facenoise.data.images import Images
from facenoise.data.loading.augment import to_inputs
from facenoise.data.loading.loader import ImageLoader
from facenoise.devices import send
from facenoise.errors import require

_MAX_BYTES = 8 << 30
_CHUNK = 512


class MemoryLoader(ImageLoader):
    """A loader that decodes the whole set once. `shrink` reduces a batch of inputs to the network's size."""

    name = "the whole set in memory"

    def __init__(self, images: Images, device: torch.device, shrink: Callable[[Tensor], Tensor]) -> None:
        super().__init__(images, device)
        # This is the id that is loaded for each id. They differ only for a bad image.
        self.ids = np.arange(len(images))
        self.inputs = torch.empty(0)
        chunks = np.split(self.ids.copy(), range(_CHUNK, len(images), _CHUNK))
        pixels = images.array()
        if pixels is None:
            decoded = super().load(chunks)
        else:
            decoded = ((ids, to_inputs(torch.from_numpy(pixels[ids]).to(device))) for ids in chunks)
        for wanted, (loaded, inputs) in zip(chunks, decoded, strict=True):
            inputs = shrink(inputs).permute(0, 2, 3, 1)
            if not len(self.inputs):
                size = len(images) * inputs[0].nbytes
                require(
                    size <= _MAX_BYTES,
                    f"runtime.loader=memory holds up to {_MAX_BYTES >> 30} GiB, and this set needs {size >> 30}. "
                    "Set runtime.loader=auto.",
                )
                self.inputs = inputs.new_empty(len(images), *inputs.shape[1:])
            self.ids[wanted] = loaded
            self.inputs[wanted[0] : wanted[-1] + 1] = inputs

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        for ids in batches:
            rows = send(ids, self.device)
            yield self.ids[ids], self.inputs.index_select(0, rows).permute(0, 3, 1, 2)
