"""The interface of a model that embeds images, and its implementation for PyTorch backbones."""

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
from facenoise.errors import is_out_of_memory
from facenoise.networks.inputs import USUAL_FORMAT, PixelFormat
from facenoise.progress import log

FINGERPRINT_DIGITS = 24
BATCH_SIZES = {"cpu": 64, "cuda": 512}  # The most images that one process loads and embeds at once.


class ImageEmbedder(ABC):
    """A model that turns images into embeddings.

    Attributes:
        size: The width and height of the model's input. It also takes 112×112 crops.
        device: The device on which it takes its images and returns their embeddings.
        batch_size: The most images in one forward pass. It is halved when memory runs out.
        formats: The pixel formats that it may have been trained with. It is fed the first. An embedder from
            `open_embedder` has only one.
    """

    size = (CROP, CROP)
    device = CPU
    batch_size = BATCH_SIZES["cpu"]
    formats: Sequence[PixelFormat] = (USUAL_FORMAT,)

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Return the (B, d) embeddings, not normalised, of (B, 3, H, W) RGB images in [-1, 1]."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest of what the model computes, which does not depend on its file's name or place."""

    def describe(self) -> str:
        """Return a sentence for the user, without its full stop, that says how the model is fed."""
        pixels = self.formats[0]
        return f"The model gets {pixels.channels.upper()} scaled as {pixels.scaling}"

    def fed_as(self, pixels: PixelFormat) -> Self:
        """Return a copy that shares the model, and feeds it in the format `pixels`."""
        other = copy.copy(self)
        other.formats = [pixels]
        return other

    def width(self) -> int:
        """Return d, the size of an embedding."""
        return self.forward(torch.zeros(1, 3, CROP, CROP, device=self.device)).shape[1]

    def size_for(self, images: Images) -> tuple[int, int]:
        """Return the size to decode at: the model's input size if the images already have it, and otherwise 112×112."""
        with suppress(BadImage):
            if size_of(images.read(images.spread(1))[0]) == self.size:
                return self.size
        return CROP, CROP

    def embed(self, images: Tensor) -> Tensor:
        """Return the result of `forward`, computed in batches that fit in memory."""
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
    """An embedder that runs a PyTorch backbone in fp32, like the exported file. The backbone is put in eval mode."""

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
