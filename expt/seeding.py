"""Seeds as functions of a position in the run, so that no generator state is ever saved."""

import enum
import functools
import hashlib
import random
import struct

import numpy as np
import torch

_pack = struct.Struct("<4Q").pack


class Draw(enum.IntEnum):
    """What a seed is for. The numbers are hashed: changing one changes every result."""

    DATA = 0
    MODEL = 1
    ORDER = 2
    TRAIN_SAMPLE = 3
    EVAL_SAMPLE = 4
    TRAIN_FORWARD = 5
    EVAL_FORWARD = 6
    STREAM_SAMPLE = 7
    PARTS = 8


def derive_seed(seed: int, draw: Draw, major: int = 0, minor: int = 0) -> int:
    return int.from_bytes(hashlib.blake2b(_pack(seed, draw, major, minor), digest_size=8).digest(), "little")


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed `random`, NumPy and torch, and the generator of `device`."""
    random.seed(seed)
    # NumPy and torch share an algorithm: the same 32 bits would give them the same stream.
    np.random.seed(seed >> 32)
    seed_torch(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, a hundred times as slowly


@functools.lru_cache(maxsize=1)
def _first_draws(seed: int) -> tuple[float, float]:
    return random.Random(seed).random(), np.random.RandomState(seed >> 32).random()


def drew_since(seed: int) -> bool:
    """Whether `random` or NumPy has been used since `seed_globals(seed)`. Asking uses them."""
    return (random.random(), np.random.random()) != _first_draws(seed)
