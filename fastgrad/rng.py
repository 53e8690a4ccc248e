"""The random stream behind initialisation and dropout. It is the same on every backend."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastgrad.backend import lock
from fastgrad.backend.device.tracing import recording

__all__ = ["get_rng_state", "manual_seed", "set_rng_state"]


@functools.cache
def _generator() -> "np.random.Generator":
    return np.random.default_rng()


@contextlib.contextmanager
def drawing() -> Iterator["np.random.Generator"]:
    """Yield the global generator under a lock. The OS seeds it, until `manual_seed` is called."""
    if tape := recording():
        tape.give_up("it seeds fastgrad's random stream, or makes a layer")
    with lock:  # A fork must not find the generator's own lock held.
        yield _generator()


def next_key() -> int:
    """Return a 64-bit key, from which a kernel derives an array of draws on its own device."""
    if tape := recording():
        return tape.next_key()
    with drawing() as generator:
        return int(generator.integers(1 << 64, dtype=np.uint64))


def manual_seed(seed: int) -> None:
    """Make initialisation and dropout repeatable from here on."""
    set_rng_state(dict(np.random.default_rng(seed).bit_generator.state))


def get_rng_state() -> dict[str, Any]:
    """Return a copy of the stream's state, for `set_rng_state`."""
    with drawing() as generator:
        return dict(generator.bit_generator.state)


def set_rng_state(state: dict[str, Any]) -> None:
    """Return the stream to a state from `get_rng_state`."""
    try:
        with drawing() as generator:
            generator.bit_generator.state = state
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("state must be what get_rng_state() returned.") from error
