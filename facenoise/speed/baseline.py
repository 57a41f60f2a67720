"""The training step that users have today, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.recipe import Recipe


class PlainTrainer(nn.Module):
    """Eager, with the backbone in mixed precision if `bf16`, a dense fp32 ArcFace head, and standard SGD."""

    def __init__(self, recipe: Recipe, classes: int, device: torch.device, *, bf16: bool) -> None:
        super().__init__()
        self.recipe = recipe
        self.bf16 = bf16
        self.backbone = recipe.model.build().to(device)
        self.centres = nn.Parameter(0.01 * torch.randn(classes, recipe.model.embedding_size, device=device))
        options = recipe.schedule
        self.optimiser = torch.optim.SGD(self.parameters(), options.lr, options.momentum, 0, options.weight_decay)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        scale = self.recipe.head.scale
        margin = self.recipe.head.margin
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            embeddings = self.backbone(images.contiguous())
        cosines = F.linear(F.normalize(embeddings.float()), F.normalize(self.centres))
        with torch.no_grad():  # In place and outside autograd, which is the cheapest way.
            angles = cosines.gather(1, labels[:, None]).clamp(-1, 1).arccos()
            turned = angles.cos() - margin * math.sin(margin)
            cosines.scatter_(1, labels[:, None], (angles + margin).cos().where(angles + margin < math.pi, turned))
        return F.cross_entropy(scale * cosines, labels)

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss(images, labels)
        loss.backward()
        if self.recipe.schedule.clip:
            nn.utils.clip_grad_norm_(self.backbone.parameters(), self.recipe.schedule.clip)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()
