"""What every model that embeds images can do, and those that PyTorch runs."""

import hashlib
from abc import ABC, abstractmethod
from contextlib import suppress

import torch
from torch import Tensor, nn

from facenoise.data.images import CROP, BadImage, Images, size_of
from facenoise.devices import CPU, tensor_float_32

FINGERPRINT_DIGITS = 24


class ImageEmbedder(ABC):
    size = (CROP, CROP)  # The width and height of its own images. It also takes crops.
    device = CPU  # Where it takes its images, and leaves their embeddings.

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) RGB in [-1, 1] to (B, d) embeddings, not normalised."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Names what the model computes, wherever its file is and whatever that is called."""

    def width(self) -> int:
        """d, the numbers in an embedding."""
        return self.forward(torch.zeros(1, 3, CROP, CROP, device=self.device)).shape[1]

    def size_for(self, images: Images) -> tuple[int, int]:
        """That in which to decode `images`: its own if they were aligned for it, and otherwise a crop's."""
        with suppress(BadImage):
            if size_of(images.read(images.spread(1))[0]) == self.size:
                return self.size
        return CROP, CROP

    def mirrored(self, images: Tensor) -> Tensor:
        """(B, d) each image's embedding plus its mirror image's."""
        return self.forward(images) + self.forward(images.flip(3))


class TorchEmbedder(ImageEmbedder):
    """Runs in fp32, like the exported file. It puts `backbone` in eval mode."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self.device = next(backbone.parameters()).device

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        self.backbone.eval()
        with tensor_float_32(False):
            return self.backbone(images)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.backbone).encode())
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:FINGERPRINT_DIGITS]
