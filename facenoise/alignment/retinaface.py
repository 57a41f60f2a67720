"""RetinaFace (Deng et al. 2020) on MobileNetV1 at width 0.25, for inference."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from facenoise.alignment.detector import Faces, padded_side


class _Stage(NamedTuple):
    number: int  # The stage's number in the names of the weights.
    blocks: range
    halving: tuple[int, ...]  # The blocks that have stride 2.


# The weights from biubug6/Pytorch_Retinaface determine the following constants.
_MEAN_RGB = np.array((123, 117, 104), np.float32)
_STAGES = (_Stage(1, range(1, 6), (2, 4)), _Stage(2, range(6), (0,)), _Stage(3, range(2), (0,)))
_ANCHOR_SIDES = {8: (16, 32), 16: (64, 128), 32: (256, 512)}  # The key is a level's stride.
_HEAD_WIDTHS = {"Class": 2, "Bbox": 4, "Landmark": 10}  # The number of outputs of each head for each anchor.
_OFFSET_UNIT = 0.1  # An output of 1 moves a point by this share of its anchor's side.
_LOG_SIZE_UNIT = 0.2  # An output of 1 adds this to the logarithm of a box's size.
_NORM_EPSILON = 1e-5

SURE_SCORE = 0.9  # RetinaFace scores nearly every clear face above 0.99.
_MAX_OVERLAP = 0.4  # If two boxes have a larger intersection over union, the box with the lower score is dropped.
# These are the pixels in a batch. A CPU is fastest when the batch fits in its cache.
_BATCH_PIXELS = {"cpu": 1 << 19, "cuda": 1 << 23}


class RetinaFace:
    """A `Detector` that runs on `device`. `weights` is the state dict from `load_weights`."""

    def __init__(self, weights: dict[str, Tensor], device: torch.device) -> None:
        self.device = device
        self.layers = {
            name: (kernel.to(device, memory_format=torch.channels_last), bias.to(device))
            for name, (kernel, bias) in _fold_batch_norm(weights).items()
        }

    def detect(self, images: Sequence[np.ndarray], threshold: float, *, small_faces: bool = True) -> list[Faces]:
        """See `Detector`. Without `small_faces`, faces under about 45 pixels are missed, and it is a third faster."""
        first_level = 0 if small_faces else 1
        by_shape = defaultdict(list)
        for index, image in enumerate(images):
            height, width = map(padded_side, image.shape[:2])
            by_shape[height, width].append(index)

        found = {}
        for (height, width), indices in by_shape.items():
            batch_size = max(_BATCH_PIXELS[self.device.type] // (height * width), 1)
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                inputs = self._padded_batch([images[index] for index in batch], height, width)
                outputs = self._forward(inputs, first_level).cpu().numpy()
                for index, output in zip(batch, outputs, strict=True):
                    found[index] = _decode(output, _anchors(height, width)[-len(output) :], threshold)
        return [found[index] for index in range(len(images))]

    def _padded_batch(self, images: list[np.ndarray], height: int, width: int) -> Tensor:
        """Return a (B, 3, height, width) batch, with each image minus the mean colour in the top left corner."""
        pixels = np.zeros((len(images), height, 3 * width), np.float32)
        means = np.tile(_MEAN_RGB, width)
        for canvas, image in zip(pixels, images, strict=True):
            # NumPy is several times faster on whole rows than on pixels of three numbers.
            rows = np.ascontiguousarray(image).reshape(len(image), -1)
            np.subtract(rows, means[: rows.shape[1]], out=canvas[: len(rows), : rows.shape[1]])
        return torch.from_numpy(pixels).to(self.device).view(-1, height, width, 3).permute(0, 3, 1, 2)

    @torch.inference_mode()
    def _forward(self, inputs: Tensor, first_level: int) -> Tensor:
        """Return (B, anchors, 15): a score, 4 box offsets and 10 landmark offsets, from `first_level` on."""
        by_level = []
        for level, features in self._pyramid(inputs, first_level).items():
            by_level.append(self._heads(level, self._context(f"ssh{level + 1}", features)))
        outputs = torch.cat(by_level, dim=1)
        background_logit = outputs[..., :1]
        face_logit = outputs[..., 1:2]
        score = (face_logit - background_logit).sigmoid()
        return torch.cat([score, outputs[..., 2:]], dim=2)

    def _pyramid(self, inputs: Tensor, first_level: int) -> dict[int, Tensor]:
        """Return the features from `first_level` on, each merged with the coarser levels. Level 0 has stride 8."""
        x = self._conv("body.stage1.0.0", inputs, stride=2)
        levels = {}
        for level, stage in enumerate(_STAGES):
            for block in stage.blocks:
                name = f"body.stage{stage.number}.{block}"
                x = self._conv(f"{name}.0", x, stride=2 if block in stage.halving else 1)
                x = self._conv(f"{name}.3", x)
            if level >= first_level:
                levels[level] = self._conv(f"fpn.output{stage.number}.0", x)
        for level in reversed(range(first_level, 2)):
            merged = levels[level] + F.interpolate(levels[level + 1], scale_factor=2)
            levels[level] = self._conv(f"fpn.merge{level + 1}.0", merged)
        return levels

    def _context(self, name: str, x: Tensor) -> Tensor:
        """Apply the context module, whose three branches have receptive fields of 3×3, 5×5 and 7×7 cells."""
        narrow = self._conv(f"{name}.conv3X3.0", x)
        shared = self._conv(f"{name}.conv5X5_1.0", x)
        middle = self._conv(f"{name}.conv5X5_2.0", shared)
        wide = self._conv(f"{name}.conv7X7_2.0", shared)
        wide = self._conv(f"{name}.conv7x7_3.0", wide)
        return torch.cat([narrow, middle, wide], dim=1)

    def _heads(self, level: int, x: Tensor) -> Tensor:
        """Return (B, the level's anchors, 16): 2 class logits, 4 box offsets and 10 landmark offsets."""
        outputs = []
        for head, width in _HEAD_WIDTHS.items():
            output = self._conv(f"{head}Head.{level}.conv1x1", x, relu=False)
            outputs.append(output.permute(0, 2, 3, 1).reshape(len(x), -1, width))
        return torch.cat(outputs, dim=2)

    def _conv(self, name: str, x: Tensor, *, stride: int = 1, relu: bool = True) -> Tensor:
        kernel, bias = self.layers[name]
        x = F.conv2d(x, kernel, bias, stride, padding=kernel.shape[2] // 2, groups=x.shape[1] // kernel.shape[1])
        return x.relu_() if relu else x


def _fold_batch_norm(weights: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each convolution's kernel and bias by its name in the weights, with its batch norm folded in."""
    convolutions = [key.removesuffix(".weight") for key, tensor in weights.items() if tensor.dim() == 4]
    layers = {}
    for name in convolutions:
        kernel = weights[f"{name}.weight"]
        bias = weights.get(f"{name}.bias")
        if bias is None:  # A convolution without a bias is followed by a batch norm.
            parent, _, index = name.rpartition(".")
            norm = f"{parent}.{int(index) + 1}"
            kernel, bias = fuse_conv_bn_weights(
                kernel,
                conv_b=None,
                bn_rm=weights[f"{norm}.running_mean"],
                bn_rv=weights[f"{norm}.running_var"],
                bn_eps=_NORM_EPSILON,
                bn_w=weights[f"{norm}.weight"],
                bn_b=weights[f"{norm}.bias"],
            )
        if kernel.shape[1] == 3:
            kernel = kernel.flip(1)  # The network was trained on BGR, and its inputs here are RGB.
        layers[name] = kernel.detach(), bias.detach()
    return layers


@lru_cache(maxsize=32)
def _anchors(height: int, width: int) -> np.ndarray:
    """Return (anchors, 3) the x, y and side of each anchor, ordered by level, row, column and size."""
    levels = []
    for stride, sides in _ANCHOR_SIDES.items():
        rows = np.arange(stride / 2, height, stride)
        columns = np.arange(stride / 2, width, stride)
        y, x, side = np.meshgrid(rows, columns, sides, indexing="ij")
        levels.append(np.stack([x, y, side], -1).reshape(-1, 3))
    return np.concatenate(levels)


def _decode(output: np.ndarray, anchors: np.ndarray, threshold: float) -> Faces:
    """Return the faces in one image's (anchors, 15) output, after non-maximum suppression."""
    likely = output[:, 0] > threshold
    scores = output[likely, 0]
    centre_offsets = output[likely, 1:3]
    log_sizes = output[likely, 3:5]
    landmark_offsets = output[likely, 5:].reshape(-1, 5, 2)
    centres = anchors[likely, :2]
    sides = anchors[likely, 2:]

    sizes = sides * np.exp(_LOG_SIZE_UNIT * log_sizes)
    top_left = centres + _OFFSET_UNIT * centre_offsets * sides - sizes / 2
    boxes = np.hstack([top_left, top_left + sizes])
    landmarks = centres[:, None] + _OFFSET_UNIT * landmark_offsets * sides[:, None]

    rectangles = np.hstack([top_left, sizes]).tolist()
    kept = np.array(cv2.dnn.NMSBoxes(rectangles, scores.tolist(), 0, _MAX_OVERLAP), int)
    return Faces(scores[kept], boxes[kept], landmarks[kept], SURE_SCORE)
