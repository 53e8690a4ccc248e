"""Gaussian noise from ChaCha20."""

import math

import numpy as np

from .. import threads
from ..formulas.elementary import polynomial
from ..interface import Array
from ..interface.noise import CHACHA_CONSTANTS, CHACHA_QUARTERS, CHACHA_ROTATIONS, Stream
from .chunks import flat_chunks
from .control import Local, span, when
from .jit import launch
from .memory import Pointer
from .values import WIDTH, Value, call, lane_numbers, multiply_add, shuffle, smaller, splat, where

_CHUNK = 1 << 14  # Entries in a chunk.
_PAIRS = 256  # Made at a time, which keeps them in the L1 cache.
_EFFORT = 4  # The time taken, as a multiple of the time to stream the same bytes.


def add_noise(values: Array, stream: Stream, deviation: float, scale: float) -> None:
    workers = threads.threads_for(_EFFORT * values.nbytes)
    cipher = np.array(stream.key, np.uint32), stream.double_rounds
    launch(_add_noise, (), workers, values, len(values), deviation, scale, *cipher)


def _add_noise(
    ticket: Pointer,
    values: Pointer,
    size: Value,
    deviation: Value,
    scale: Value,
    key: Pointer,
    double_rounds: Value,
) -> None:
    """Each stage has a short loop of its own, so that the CPU can overlap its iterations."""
    dtype = values.dtype
    words = [Pointer.on_stack(np.uint32, _PAIRS) for _ in range(4)]
    radii = Pointer.on_stack(dtype, _PAIRS)
    for _, first, end in flat_chunks(ticket, size, _CHUNK):
        for start in span(first, end, 2 * _PAIRS):
            count = smaller(size - start + 1 >> 1, _PAIRS)
            for i in span(0, count, 4 * WIDTH):
                first_block = (start >> 1) + i >> 2
                for n, word in enumerate(_chacha(key, first_block, double_rounds)):
                    words[n % 4][i + n // 4 * WIDTH] = word
            for i in span(0, count, WIDTH):
                u = _centred(words[0] + i, words[1] + i, dtype)
                radii[i] = deviation.to(dtype) * call("sqrt", -2 * _log(u))
            for i in span(0, count, WIDTH):
                turns = _centred(words[2] + i, words[3] + i, dtype)
                pairs = [(radii + i).load() * part for part in _on_circle(turns)]
                _add_pairs(values + start + 2 * i, size - start - 2 * i, scale.to(dtype), pairs)


def _add_pairs(values: Pointer, room: Value, scale: Value, pairs: list[Value]) -> None:
    for half in (0, WIDTH):
        noise = shuffle(pairs[0], pairs[1], [(half + i) // 2 + i % 2 * WIDTH for i in range(WIDTH)])
        place, count = values + half, smaller(room - half, WIDTH)
        with when(count > 0):
            place.store(multiply_add(scale, place.load(count=count), noise), count)


def _chacha(key: Pointer, first: Value, double_rounds: Value) -> list[Value]:
    """Return the words of as many blocks as there are lanes."""
    blocks, zero = first + lane_numbers().to(np.int64), np.uint32(0)
    constants = [splat(np.uint32(word)) for word in CHACHA_CONSTANTS]
    counter = blocks.to(np.uint32), (blocks >> 32).to(np.uint32)
    start = [*constants, *(splat(key[i]) for i in range(8)), *counter, splat(zero), splat(zero)]
    state = list(map(Local, start))
    for _ in span(0, double_rounds):
        for a, b, c, d in ([state[i] for i in places] for places in CHACHA_QUARTERS):
            for (x, y, z), bits in zip([(a, b, d), (c, d, b)] * 2, CHACHA_ROTATIONS, strict=True):
                x.set(x.get() + y.get())
                mixed = z.get() ^ x.get()
                z.set(mixed << bits | mixed >> 32 - bits)
    return [word.get() + first_word for word, first_word in zip(state, start, strict=True)]


def _centred(high: Pointer, low: Pointer, dtype: np.dtype[np.floating]) -> Value:
    """Return two words as a uniform u, or u - 1 if u > 0.5: floats are most precise near 0."""
    rest = multiply_add(low.load().to(dtype), 2.0**-64, 2.0**-65)
    return multiply_add(high.load().view(np.int32).to(dtype), 2.0**-32, rest)


def _log(centred: Value) -> Value:
    """Return log(u) from what `_centred` made of u. It is precise near both 0 and 1."""
    dtype = centred.dtype
    whole = where(centred > 0, dtype.type(0), dtype.type(1))
    fraction, places, integer = centred + whole, np.finfo(dtype).nmant, f"i{dtype.itemsize}"
    bits = fraction.view(integer)
    exponent = bits - dtype.type(math.sqrt(0.5)).view(integer) >> places
    near_one = (bits - (exponent << places)).view(dtype)
    ratio = (near_one - 1) / (near_one + 1)
    series = [2 / n for n in range(1, 11 if dtype.itemsize == 4 else 23, 2)]
    rounded_off = centred - (fraction - whole)
    rest = multiply_add(ratio, polynomial(ratio * ratio, series), rounded_off)
    return multiply_add(exponent.to(np.int32).to(dtype), math.log(2), rest)


def _on_circle(turns: Value) -> tuple[Value, Value]:
    """Return the cosine and the sine of up to half a turn either way."""
    is_left = abs(turns) > 0.25
    turns = where(is_left, call("copysign", 0.5, turns) - turns, turns)
    degrees = range(14 if turns.dtype.itemsize == 4 else 22)
    series = [(-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in degrees]
    cosine, sine = (polynomial(turns * turns, series[parity::2]) for parity in (0, 1))
    return where(is_left, 0 - cosine, cosine), turns * sine
