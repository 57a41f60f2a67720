"""RetinaFace (Deng et al. 2020) on MobileNetV1 at width 0.25, for inference."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from facenoise.alignment.detector import Faces, padded_side

_MEAN_RGB = np.array((123, 117, 104), np.float32)
_STAGES = ((1, range(1, 6), (2, 4)), (2, range(6), (0,)), (3, range(2), (0,)))  # its blocks, and those of stride 2
_ANCHORS = ((8, (16, 32)), (16, (64, 128)), (32, (256, 512)))  # stride, sides
_HEADS = (("Class", 2), ("Bbox", 4), ("Landmark", 10))
_OVERLAP = 0.4  # Of two boxes that overlap by more, the weaker is dropped.
_BATCH_PIXELS = {"cpu": 1 << 18, "cuda": 1 << 23}  # A CPU is quickest when a batch stays in its cache.


class RetinaFace:
    def __init__(self, weights: dict[str, Tensor], device: torch.device) -> None:
        self.device = device
        self.layers = {
            name: (kernel.to(device, memory_format=torch.channels_last), bias.to(device))
            for name, (kernel, bias) in _fold_batch_norm(weights).items()
        }

    def detect(self, images: Sequence[np.ndarray], threshold: float) -> list[Faces]:
        by_shape, found = defaultdict(list), {}
        for index, image in enumerate(images):
            by_shape[padded_side(image.shape[0]), padded_side(image.shape[1])].append(index)
        for (height, width), indices in by_shape.items():
            step = max(_BATCH_PIXELS[self.device.type] // (height * width), 1)
            for batch in (indices[start : start + step] for start in range(0, len(indices), step)):
                pixels = np.zeros((len(batch), height, width, 3), np.float32)
                for canvas, index in zip(pixels, batch, strict=True):
                    image = images[index]
                    canvas[: image.shape[0], : image.shape[1]] = image - _MEAN_RGB
                outputs = self._forward(torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2)).cpu().numpy()
                for index, output in zip(batch, outputs, strict=True):
                    found[index] = _decode(output, _anchors(height, width), threshold)
        return [found[index] for index in range(len(images))]

    def _conv(self, name: str, x: Tensor, *, stride: int = 1, relu: bool = True) -> Tensor:
        kernel, bias = self.layers[name]
        x = F.conv2d(x, kernel, bias, stride, kernel.shape[2] // 2, groups=x.shape[1] // kernel.shape[1])
        return x.relu_() if relu else x

    @torch.inference_mode()
    def _forward(self, x: Tensor) -> Tensor:
        """(B, anchors, 15): a score, 4 box offsets and 10 landmark offsets."""
        x, levels = self._conv("body.stage1.0.0", x, stride=2), []
        for stage, blocks, halving in _STAGES:
            for block in blocks:
                x = self._conv(f"body.stage{stage}.{block}.0", x, stride=2 if block in halving else 1)
                x = self._conv(f"body.stage{stage}.{block}.3", x)
            levels.append(self._conv(f"fpn.output{stage}.0", x))
        for level in (1, 0):
            merged = levels[level] + F.interpolate(levels[level + 1], scale_factor=2)
            levels[level] = self._conv(f"fpn.merge{level + 1}.0", merged)
        outputs = torch.cat(
            [self._heads(level, self._context(f"ssh{level + 1}", x)) for level, x in enumerate(levels)], 1
        )
        return torch.cat([(outputs[..., 1:2] - outputs[..., :1]).sigmoid(), outputs[..., 2:]], 2)

    def _context(self, name: str, x: Tensor) -> Tensor:
        shared = self._conv(f"{name}.conv5X5_1.0", x)
        widest = self._conv(f"{name}.conv7x7_3.0", self._conv(f"{name}.conv7X7_2.0", shared))
        return torch.cat([self._conv(f"{name}.conv3X3.0", x), self._conv(f"{name}.conv5X5_2.0", shared), widest], 1)

    def _heads(self, level: int, x: Tensor) -> Tensor:
        parts = [(self._conv(f"{head}Head.{level}.conv1x1", x, relu=False), width) for head, width in _HEADS]
        return torch.cat([part.permute(0, 2, 3, 1).reshape(len(x), -1, width) for part, width in parts], 2)


def _fold_batch_norm(weights: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """A kernel and a bias for each convolution, under its name in the file."""
    layers = {}
    for name in (key.removesuffix(".weight") for key, tensor in weights.items() if tensor.dim() == 4):
        kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        if bias is None:
            parent, _, index = name.rpartition(".")
            mean, variance, gain, offset = (
                weights[f"{parent}.{int(index) + 1}.{part}"]
                for part in ("running_mean", "running_var", "weight", "bias")
            )
            kernel, bias = fuse_conv_bn_weights(kernel, None, mean, variance, 1e-5, gain, offset)
        if kernel.shape[1] == 3:
            kernel = kernel.flip(1)  # It was trained on BGR.
        layers[name] = kernel.detach(), bias.detach()
    return layers


@lru_cache(maxsize=32)
def _anchors(height: int, width: int) -> np.ndarray:
    """(anchors, 3): x, y and side, by level, row, column and size."""
    levels = []
    for stride, sides in _ANCHORS:
        rows, columns = (np.arange(stride / 2, length, stride) for length in (height, width))
        y, x, side = np.meshgrid(rows, columns, sides, indexing="ij")
        levels.append(np.stack([x, y, side], -1).reshape(-1, 3))
    return np.concatenate(levels)


def _decode(output: np.ndarray, anchors: np.ndarray, threshold: float) -> Faces:
    likely = output[:, 0] > threshold
    output, centres, sides = output[likely], anchors[likely, :2], anchors[likely, 2:]
    sizes = sides * np.exp(0.2 * output[:, 3:5])
    corners = centres + 0.1 * output[:, 1:3] * sides - sizes / 2
    kept = np.array(cv2.dnn.NMSBoxes(np.hstack([corners, sizes]).tolist(), output[:, 0].tolist(), 0, _OVERLAP), int)
    landmarks = centres[:, None] + 0.1 * output[:, 5:].reshape(-1, 5, 2) * sides[:, None]
    return Faces(output[kept, 0], np.hstack([corners, corners + sizes])[kept], landmarks[kept])
