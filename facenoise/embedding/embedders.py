"""What every model that embeds images can do, and those that PyTorch runs."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor, nn

from facenoise.data.images import CROP, BadImage, Images, size_of
from facenoise.devices import CPU, tensor_float_32
from facenoise.embedding.conventions import USUAL_FORMAT, PixelFormat
from facenoise.errors import is_out_of_memory
from facenoise.progress import log

FINGERPRINT_DIGITS = 24
BATCH_SIZES = {"cpu": 64, "cuda": 512}  # The most images that one process loads and embeds at once.


class ImageEmbedder(ABC):
    size = (CROP, CROP)  # The width and height of its own images. It also takes crops.
    device = CPU  # Where it takes its images, and leaves their embeddings.
    batch_size = BATCH_SIZES["cpu"]  # The most images in one forward pass. It is halved when memory runs out.
    # The pixel formats that it may have been trained with. It is fed the first. `settle_scaling` leaves only one.
    formats: Sequence[PixelFormat] = (USUAL_FORMAT,)

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) RGB in [-1, 1] to (B, d) embeddings, not normalised."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Names what the model computes, wherever its file is and whatever that is called."""

    def describe(self) -> str:
        """Return a sentence for the user, without its full stop, that says how the model is fed."""
        pixels = self.formats[0]
        return f"The model gets {pixels.channels.upper()} scaled as {pixels.scaling}"

    def fed_as(self, pixels: PixelFormat) -> Self:
        """Return an embedder that shares this one's model, and feeds it in another format."""
        other = copy.copy(self)
        other.formats = [pixels]
        return other

    def width(self) -> int:
        """d, the numbers in an embedding."""
        return self.forward(torch.zeros(1, 3, CROP, CROP, device=self.device)).shape[1]

    def size_for(self, images: Images) -> tuple[int, int]:
        """Return the size to decode at: the model's input size if the images already have it, and otherwise 112×112."""
        with suppress(BadImage):
            if size_of(images.read(images.spread(1))[0]) == self.size:
                return self.size
        return CROP, CROP

    def embed(self, images: Tensor) -> Tensor:
        """Return what `forward` does, computed in batches that fit in memory."""
        while True:
            try:
                return torch.cat([self.forward(batch) for batch in images.split(self.batch_size)])
            except Exception as error:
                tried = min(self.batch_size, len(images))
                if tried == 1 or not is_out_of_memory(error):
                    raise
            # The retry is outside the handler, whose traceback keeps the failed batch's tensors alive.
            self.batch_size = tried // 2
            log.info("Memory ran out, so the model now gets %d images at once.", self.batch_size)

    def mirrored(self, images: Tensor) -> Tensor:
        """Return (B, d): each image's embedding plus its mirror image's."""
        return self.embed(images) + self.embed(images.flip(3))


class TorchEmbedder(ImageEmbedder):
    """Runs in fp32, like the exported file. It puts `backbone` in eval mode."""

    def __init__(self, backbone: nn.Module, formats: Sequence[PixelFormat] = (USUAL_FORMAT,)) -> None:
        self.formats = formats
        self.backbone = backbone
        self.device = next(backbone.parameters()).device
        self.batch_size = BATCH_SIZES[self.device.type]

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        self.backbone.eval()
        with tensor_float_32(False):
            return self.backbone(self.formats[0].convert(images))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.backbone!r} {self.formats[0]}".encode())
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:FINGERPRINT_DIGITS]
