"""The vision transformers of InsightFace's arcface_torch. The layers are the same, so its weights load."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.data.images import CROP
from facenoise.networks.layers import Recomputable


class Size(NamedTuple):
    width: int
    blocks: int
    drop_path: float  # The last block's stochastic depth rate. The rate rises linearly from 0 in the first block.


SIZES = {"t": Size(256, 12, 0.1), "s": Size(512, 12, 0.1), "b": Size(512, 24, 0.05), "l": Size(768, 24, 0.05)}
_PATCH = 9  # A patch's side in pixels. It does not divide 112, so a crop's last 4 rows and columns are unused.
_TOKENS = (CROP // _PATCH) ** 2
_KEPT_TOKENS = int(0.9 * _TOKENS)  # In training, a random tenth of the tokens is masked.
_HEADS = 8
_HIDDEN_RATIO = 4
_INIT_STD = 0.02  # The standard deviation of the initial weights.
_NORM_EPSILON = 2e-5


class Block(Recomputable):
    """A transformer block: attention and then an MLP, each with a layer norm before it and a residual connection."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.attention_norm = nn.LayerNorm(width)
        self.perceptron_norm = nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width)
        hidden = _HIDDEN_RATIO * width
        self.perceptron = nn.Sequential(nn.Linear(width, hidden), nn.ReLU6(), nn.Linear(hidden, width))

    def forward(self, tokens: Tensor) -> Tensor:
        gates = tokens.new_ones(2, len(tokens), 1, 1)  # Stochastic depth has a gate for each branch and image.
        if self.training and self.drop_path:
            gates = F.dropout(gates, self.drop_path)
        return self.run(self._branches, tokens, gates)

    def _branches(self, tokens: Tensor, gates: Tensor) -> Tensor:
        tokens = tokens + gates[0] * self._attend(self.attention_norm(tokens))
        return tokens + gates[1] * self.perceptron(self.perceptron_norm(tokens))

    def _attend(self, tokens: Tensor) -> Tensor:
        by_head = self.queries_keys_values(tokens).unflatten(2, (3, _HEADS, -1))
        queries, keys, values = by_head.permute(2, 0, 3, 1, 4)  # (B, heads, tokens, width / heads) each
        return self.projection(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    """The part of the network that maps (B, 3, 112, 112) images to (B, tokens, width)."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.positions = nn.Parameter(_INIT_STD * torch.randn(1, _TOKENS, size.width))
        self.hidden_token = nn.Parameter(_INIT_STD * torch.randn(1, 1, size.width))
        self.patches = nn.Conv2d(3, size.width, _PATCH, _PATCH)
        drop_paths = (size.drop_path * block / (size.blocks - 1) for block in range(size.blocks))
        self.blocks = nn.Sequential(*(Block(size.width, drop_path) for drop_path in drop_paths))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        if not self.training:
            return self.norm(self.blocks(tokens))
        kept = torch.rand(tokens.shape[:2], device=tokens.device).argsort(1)[:, :_KEPT_TOKENS]
        kept = kept[..., None].expand(-1, -1, tokens.shape[2])
        encoded = self.norm(self.blocks(tokens.gather(1, kept)))
        return self.hidden_token.to(encoded.dtype).expand_as(tokens).scatter(1, kept, encoded)


def vit(embedding_size: int, dropout: float, *, size: Size) -> nn.Module:
    """Return the encoder, followed by two linear layers over all its tokens."""
    net = nn.Sequential(
        Encoder(size),
        nn.Flatten(),
        nn.Linear(_TOKENS * size.width, size.width, bias=False),
        nn.BatchNorm1d(size.width, eps=_NORM_EPSILON),
        nn.Dropout(dropout),
        nn.Linear(size.width, embedding_size, bias=False),
        nn.BatchNorm1d(embedding_size, eps=_NORM_EPSILON),
    )
    for module in net.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=_INIT_STD)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return net
