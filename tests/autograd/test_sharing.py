"""Memory that bare arrays can reach too."""

import ctypes
import gc

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.autograd import sharing
from fastgrad.backend.device.choice import library
from tests.support import assert_equal, put

LARGE = 1 << 17  # So many float64 are too many to copy.
sizes = pytest.mark.parametrize("n", [2, 2000, LARGE])


def graph_on(array):
    w = fg.ones(array.shape, requires_grad=True)
    return w, (w * fg.asarray(array)).sum()


@sizes
def test_subtracting_from_data_is_a_write(n):
    w = fg.full(n, 2.0, requires_grad=True)
    loss = (w * w).sum()
    w.data -= 1
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


@pytest.mark.parametrize("taken", ["before", "after"])
def test_a_write_through_data_changes_no_gradient(taken):
    w = fg.tensor([1.0, 2.0], requires_grad=True)
    raw = w.data[::-1] if taken == "before" else None
    loss = (w * w).sum()
    (w.data if raw is None else raw)[...] = 0
    loss.backward()
    assert_equal(w.grad, [2, 4])


def assert_right_or_raises(loss, w, expected, *, has_checksum):
    if has_checksum and library() is np:
        with pytest.raises(RuntimeError, match="overwritten, through an array"):
            loss.backward()
    else:
        loss.backward()
        assert_equal(w.grad, expected)


@sizes
@pytest.mark.parametrize("wrapped", [np.s_[...], np.s_[1:], np.s_[::-1]], ids=str)
@pytest.mark.parametrize("wrap", [fg.asarray, fg.masked_nan])
def test_a_write_through_any_view_of_a_wrapped_array_gives_no_wrong_gradient(n, wrapped, wrap):
    b, w = put(np.full(n + 1, 3.0)), fg.ones((), requires_grad=True)
    older, part = b[:], b[wrapped]
    loss = (w * wrap(part)).sum()
    older[1] = 0
    is_dense = wrapped != np.s_[::-1]
    assert_right_or_raises(loss, w, 3 * len(part), has_checksum=n == LARGE and is_dense)


@sizes
@pytest.mark.parametrize("taken", ["before", "after"])
def test_a_write_that_ignores_the_read_only_flag_gives_no_wrong_gradient(n, taken):
    w = fg.ones(n, requires_grad=True)
    raw = w.numpy() if taken == "before" else None
    loss = (w * w).sum()
    raw = w.numpy() if raw is None else raw
    ctypes.memset(raw.ctypes.data, 0, 8)
    assert_right_or_raises(loss, w, np.full(n, 2.0), has_checksum=n == LARGE)


def test_a_recorded_write_does_not_hide_an_earlier_one():
    b, w = put(np.ones(LARGE)), fg.ones((), requires_grad=True)
    x = fg.asarray(b)
    loss = (w * x).sum()
    b[0] = 0
    x[1] = w
    assert_right_or_raises(loss, w, LARGE, has_checksum=True)


@pytest.mark.parametrize("view", [lambda x: x, np.transpose, lambda x: x[:, None]])
def test_a_large_array_is_not_copied_until_a_recorded_write(view):
    b, w = put(np.ones((2, LARGE // 2))), fg.ones((), requires_grad=True)
    x = fg.asarray(b)
    y = w * view(x)
    ((_, _, (saved,)),) = y._node.edges
    assert saved.is_copy == (library() is not np)
    x[0] = w * 5
    y.sum().backward()
    assert w.grad.item() == LARGE


WRITES = {
    "a second wrapper": lambda b: fg.asarray(b).fill(0),
    "a bare step": lambda b: fg.optim.wngrad(b, put([1.0]), np.ones_like(b), 1.0),
    "a class's step": lambda b: fg.optim.SGD([b], lr=1.0).step([np.ones_like(b)]),
}


@sizes
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_our_own_writes_count_however_the_memory_was_wrapped(n, write):
    b = put(np.full(n, 3.0))
    first, (_, loss) = fg.asarray(b), graph_on(b)
    write(b)
    assert first.inplace_version == fg.asarray(b[::-1]).inplace_version == 1
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


def test_parts_count_apart_until_something_spans_them():
    b = put(np.zeros(4))
    left, right = fg.asarray(b[:2]), fg.asarray(b[2:])
    left += 1
    assert (left.inplace_version, right.inplace_version) == (1, 0)
    fg.asarray(b).fill(5)
    assert (left.inplace_version, right.inplace_version) == (2, 1)


def test_a_tensors_own_memory_is_known_when_it_comes_back():
    w = fg.zeros(2)
    fg.asarray(w.data).fill(1)
    fg.optim.SGD([w.data], lr=1.0).step([np.ones(2)])
    assert w.inplace_version == 2


def test_wrappers_that_have_gone_are_forgotten():
    rows = put(np.zeros((1000, 2)))
    gc.collect()
    before = len(sharing._listed)
    for row in rows:
        fg.asarray(row).fill(1)
    assert len(sharing._listed) == before
    assert len(sharing._spans) <= 2 * before + 66


def test_a_plain_tensor_cannot_replace_what_a_module_saves():
    layer = fg.nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
    for name in ("weight", "running_var"):
        with pytest.raises(TypeError, match=f"{name} is a .*state_dict"):
            setattr(layer, name, getattr(layer, name) * 0.5)
    with fg.no_grad():
        layer.weight *= 0.5
    layer.weight, layer.bias = fg.nn.Parameter(layer.weight * 0.5), None
    assert_equal(layer.state_dict()["weight"], [0.25, 0.25])


def test_a_part_that_is_wrapped_while_backward_needs_the_whole_can_be_written():
    b = put(np.ones(LARGE))
    _, loss = graph_on(b)
    part = fg.asarray(b[1:3])
    loss.backward()
    part += 1
    assert_equal(b[:4], [1, 2, 2, 1])
