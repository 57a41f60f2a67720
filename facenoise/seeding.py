"""Derives all randomness from the seed and a position in the run, so that no generator state needs saving."""

import hashlib

import numpy as np

_FLOAT32_BITS = 24  # Integers of this many bits are exact in float32.


def derive(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed for one purpose, such as ("order", round)."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a new generator, which gives the same numbers whenever the seed and the purpose are the same."""
    return np.random.default_rng(derive(seed, *purpose))


def uniform_by_id(seed: int, ids: np.ndarray, count: int) -> np.ndarray:
    """Return (len(ids), count) uniform float32 numbers in [0, 1). A sample's row does not depend on its batch."""
    positions = ids.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
    top_bits = _split_mix_64(seed, positions) >> np.uint64(64 - _FLOAT32_BITS)
    return top_bits.astype(np.float32) / np.float32(1 << _FLOAT32_BITS)


def _split_mix_64(seed: int, positions: np.ndarray) -> np.ndarray:
    """Return the outputs of the generator SplitMix64 at any `positions`. The constants are the standard ones."""
    x = positions * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
