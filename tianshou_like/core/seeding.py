"""One seed, a separate stream for each consumer."""

import zlib

import numpy as np

from tianshou_like.core.errors import check_count


def resolve_seed(seed: int | None) -> int:
    """`seed` itself, or a fresh one from the operating system for None."""
    if seed is None:
        return int(np.random.SeedSequence().generate_state(1, np.uint64)[0] >> 1)
    return check_count("seed", seed, 0)


def derive_seed(seed: int, *keys: str | int) -> int:
    """A 63-bit seed for the consumer that `keys` name. Unlike `seed + i`, no two runs share it."""
    path = tuple(zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys)
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)[0] >> 1)


def generator(seed: int, *keys: str | int) -> np.random.Generator:
    """The generator of the consumer that `keys` name."""
    return np.random.default_rng(derive_seed(seed, *keys))
