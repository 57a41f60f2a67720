"""Loads a frozen network's features in place of CIFAR's images. Each image's features are computed once and cached."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from facenoise.caching import cache_subfolder
from facenoise.data.images import Images, checksum_of
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import gains_from_bf16, send
from facenoise.embedding.cache import EmbeddingCache
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.networks.outside_backbones import frozen_timm
from facenoise.progress import track

_IMAGES_AT_ONCE = 1024  # An interrupted job loses the work on at most this many images.


class FeatureLoader:
    """A loader whose batches are (B, d) features.

    Args:
        name: The name of a pretrained timm network.
        images: Images that are held decoded, as CIFAR's are.
        device: The device that computes and holds the features.
    """

    def __init__(self, name: str, images: Images, device: torch.device) -> None:
        pixels = images.array()
        assert pixels is not None
        network, width = frozen_timm(name)
        embedder = TorchEmbedder(network.to(device, memory_format=torch.channels_last))  # type: ignore[call-overload]
        store = EmbeddingCache(cache_subfolder("embeddings", embedder.fingerprint()), width)
        checksums = np.frombuffer(b"".join(checksum_of(image.tobytes()) for image in pixels), "<u8")
        missing = np.flatnonzero(store.look_up(checksums).positions < 0)
        starts = range(0, len(missing), _IMAGES_AT_ONCE)
        for start in track(starts, len(starts), "Computing features"):
            ids = missing[start : start + _IMAGES_AT_ONCE]
            with torch.autocast(device.type, torch.bfloat16, enabled=gains_from_bf16(device)):
                features = embedder.embed(to_inputs(send(pixels[ids], device)))
            store.add(checksums[ids], features.float().cpu().numpy())
        self.features = torch.from_numpy(store.look_up(checksums)[:]).to(device, torch.float)

    def __len__(self) -> int:
        return len(self.features)

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        for ids in batches:
            yield ids, self.features.index_select(0, send(ids, self.features.device))
