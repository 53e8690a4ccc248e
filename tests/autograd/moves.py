"""Random views and writes, as functions that do the same to a tensor and to a NumPy array."""

import string

import numpy as np
from hypothesis import strategies as st


def _reshapes(shape):
    size = int(np.prod(shape))
    return [(size,), (1, size), *((n, size // n) for n in (2, 3) if size % n == 0)]


@st.composite
def whole_views(draw, shape):
    """A function that keeps every entry once. Some reshapes copy."""
    ndim = len(shape)
    order = draw(st.permutations(range(ndim)))
    letters = string.ascii_lowercase[:ndim]
    axis, gap = draw(st.integers(0, ndim - 1)), draw(st.integers(0, ndim))
    new_shape = draw(st.sampled_from(_reshapes(shape)))
    choices = [
        lambda x: x[...],
        lambda x: x[::-1],
        lambda x: np.flip(x, axis),
        lambda x: x.T,
        lambda x: np.transpose(x, order),
        lambda x: np.moveaxis(x, axis, 0),
        lambda x: x.reshape(new_shape),
        lambda x: np.einsum(f"{letters}->{''.join(letters[i] for i in order)}", x),
    ]
    if ndim < 4:
        choices += [lambda x: np.expand_dims(x, gap), lambda x: x[..., None]]
    if 1 in shape and ndim > 1:
        choices.append(lambda x: np.squeeze(x, shape.index(1)))
    return draw(st.sampled_from(choices))


@st.composite
def partial_views(draw, shape):
    """A function that may leave entries out, and leaves at least one entry and one axis."""
    start = draw(st.integers(0, shape[-1] - 1))
    step, row = draw(st.sampled_from([1, 2, -1, -2])), draw(st.integers(0, shape[0] - 1))
    choices = [lambda x: x[..., start::step]]
    if len(shape) > 1:
        choices += [lambda x: x[row], diagonal]
    return draw(st.sampled_from(choices))


def diagonal(x):
    """The writable diagonal of the first two axes."""
    n = min(x.shape[:2])
    return np.einsum("ii...->i...", x[:n, :n])


@st.composite
def layouts(draw, ndim):
    """A function that gives a view in some memory order, maybe backwards and with gaps."""
    order = draw(st.permutations(range(ndim)))
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in range(ndim)]

    def laid_out(make, shape):
        whole = make([abs(steps[axis]) * shape[axis] for axis in order])
        return whole.transpose(np.argsort(order).tolist())[tuple(np.s_[::step] for step in steps)]

    return laid_out
