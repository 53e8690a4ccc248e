"""Checksums of memory."""

import numpy as np

from .. import threads
from ..interface import Array
from ..interface.checksum import CHECKSUM_LANES, absorbed
from .chunks import claims
from .control import Local, span
from .jit import launch
from .memory import Pointer
from .values import WIDTH, Value, splat


def checksum(words: Array, out: Array) -> None:
    launch(_checksum, (), threads.threads_for(words.nbytes), words, out, *words.shape[:2])


def _checksum(ticket: Pointer, words: Pointer, out: Pointer, blocks: Value, steps: Value) -> None:
    for block in claims(ticket, blocks):
        states = {lane: Local(splat(np.uint32(0))) for lane in range(0, CHECKSUM_LANES, WIDTH)}
        for step in span(block * steps, (block + 1) * steps):
            for lane, state in states.items():
                state.set(absorbed(state.get(), (words + step * CHECKSUM_LANES + lane).load()))
        for lane, state in states.items():
            (out + block * CHECKSUM_LANES + lane).store(state.get())
