"""A backbone with its head."""

import torch
from torch import Tensor, nn

from facenoise.distributed import gather_rows
from facenoise.models.head import CosineHead
from facenoise.models.logits import Logits


class Net(nn.Module):
    def __init__(self, backbone: nn.Module, head: CosineHead, *, bf16: bool = False) -> None:
        super().__init__()
        self.backbone, self.head, self.bf16 = backbone, head, bf16

    def embed(self, images: Tensor) -> Tensor:
        """(B, d) in fp32, not normalised. Only the backbone runs in bf16: cosines need more than 8 bits."""
        if images.dim() == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            return self.backbone(images).float()

    def forward(self, images: Tensor) -> Logits:
        """From this rank's images, the logits of the global batch."""
        return self.head(gather_rows(self.embed(images)))
