"""Seeds as functions of a position in the run, so that no generator state is ever saved."""

import contextlib
import ctypes
import enum
import hashlib
import random
import struct
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

_POSITION = struct.Struct("<4Q")
_MT_BYTES = 625 * 4  # a Mersenne Twister's words and its place among them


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
    COMPONENTS = 8
    MANY_SAMPLES = 9


def derive_seed(seed: int, draw: Draw, major: int = 0, minor: int = 0) -> int:
    digest = hashlib.blake2b(_POSITION.pack(seed, draw, major, minor), digest_size=8).digest()
    return int.from_bytes(digest, "little")


# The global generators, and how each is seeded.
SEEDERS: dict[str, Callable[[int], object]] = {
    "random": random.seed,
    # NumPy and torch share an algorithm: the same 32 bits would give them the same stream.
    "numpy": lambda seed: np.random.seed(seed >> 32),
    # torch.manual_seed visits every backend, which is too slow to do for each sample.
    "torch": torch.default_generator.manual_seed,
}


def _numpys_state() -> object:
    """NumPy's `get_state` takes twenty times as long as a copy of the memory that its public interface points to."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return str(bits.state)
    return ctypes.string_at(bits.ctypes.state_address, _MT_BYTES)


_STATES: dict[str, Callable[[], object]] = {
    "random": random.getstate,
    "numpy": _numpys_state,
    "torch": lambda: torch.default_generator.get_state().numpy().tobytes(),
}


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed `random`, NumPy and torch, and the generator of `device`."""
    for seeder in SEEDERS.values():
        seeder(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def random_state(device: torch.device | None = None) -> Callable[[], None]:
    """A function that puts the global generators back to where they are now, that of `device` too."""
    python, numpy, of_cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    module = None if device is None or device.type == "cpu" else torch.get_device_module(device)
    of_device = module and module.get_rng_state(device)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(of_cpu)
        if module is not None:
            module.set_rng_state(of_device, device)

    return restore


@contextlib.contextmanager
def own_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Put the global generators back after the block, that of `device` too."""
    restore = random_state(device)
    try:
        yield
    finally:
        restore()


def watch_generators(names: Iterable[str] = SEEDERS) -> Callable[[], set[str]]:
    """A function that tells which of these global generators have been used from now on."""
    before = {name: _STATES[name]() for name in names}
    return lambda: {name for name, state in before.items() if _STATES[name]() != state}


def has_drawn_since(seed: int) -> bool:
    """Whether any of the global generators has been used since `seed_globals(seed)`."""
    differing = watch_generators()
    with own_random_state():
        seed_globals(seed)
        return bool(differing())


class one_thread:  # a class, as contextlib's generators cost too much to run for each batch
    """Gives torch one thread, as in a loader worker. Their number changes how its sums are rounded."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)

    def __exit__(self, *exception: object) -> None:
        torch.set_num_threads(self._threads)
