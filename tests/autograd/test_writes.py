"""In-place writes, detach and version counters."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.autograd.storage import Storage
from tests.support import assert_close, assert_equal

STALE = "received tensor_version:{} != wrapper_version_snapshot:{}"


def leaf(values=(1.0, 2.0, 3.0)):
    return fg.tensor(values, float, requires_grad=True)


def test_an_overlapping_source_is_read_first():
    a = fg.tensor([[1.0, 2], [3, 4]])
    a += a.T
    assert_equal(a, [[2, 5], [5, 8]])
    a[::-1] = a
    assert_equal(a, [[5, 8], [2, 5]])


def test_a_write_through_a_slice_is_differentiated():
    x = leaf()
    y = +x
    y[1:] *= 3
    loss = (y**2).sum()
    loss.backward()
    assert loss.item() == 118
    assert_equal(x.grad, [2, 36, 54])
    assert y.inplace_version == 2


def test_a_recorded_write_preserves_what_backward_needs():
    x = leaf()
    y = np.exp(x)
    y += 1
    y.sum().backward()
    assert_close(x.grad, np.exp([1, 2, 3]))


def test_a_write_through_detach_is_caught():
    b = leaf() ** 2
    c = b**2
    b.detach()[1:2] = 3.3
    with pytest.raises(RuntimeError, match=f"square.*{STALE.format(1, 0)}"):
        c.backward()


def test_a_later_recorded_write_does_not_hide_an_unrecorded_one():
    h = +leaf()
    loss = (h * h).sum()
    h.detach()[:] = 0
    h += 1
    with pytest.raises(RuntimeError, match=STALE.format(2, 0)):
        loss.backward()


def test_backward_holds_only_what_it_needs():
    x = leaf()
    h = +x
    loss = (h * 2 + h - h.sum()).sum()
    h.detach()[:] = 0
    loss.backward()
    assert_equal(x.grad, [0, 0, 0])


@pytest.mark.parametrize("convert", [np.array, list])
def test_bare_operands_are_copied(convert):
    w, b, condition = leaf([1, 1]), convert([2.0, 3.0]), convert([True, False])
    loss = w @ b + np.where(condition, w, 0).sum() + (w * fg.reshape(b, 2)).sum()
    b[:], condition[:] = [0, 0], [False, True]
    loss.backward()
    assert_equal(w.grad, [5, 6])


def test_a_recorded_write_through_detach_raises():
    h = +leaf()
    detached = h.detach()
    with pytest.raises(RuntimeError, match="another tensor on that memory is tracked"):
        detached *= leaf()
    assert_equal(h, [1, 2, 3])


def test_a_recorded_write_through_a_no_grad_view_raises():
    h = +leaf()
    with fg.no_grad():
        view = h[1:]
    assert view.base is h
    assert not view[:1].requires_grad
    with pytest.raises(RuntimeError, match="another tensor on that memory is tracked"):
        view[:1] = leaf([5])


def test_a_no_grad_view_of_untracked_memory_takes_no_recorded_write():
    with fg.no_grad():
        view = fg.zeros(3)[:]
    with pytest.raises(RuntimeError, match="stays untracked"):
        view += leaf()


def test_a_recorded_write_under_a_detached_leaf_raises():
    h = +leaf()
    other = h.detach().requires_grad_()
    with pytest.raises(RuntimeError, match="another tensor on that memory is tracked"):
        h += 1
    assert_equal(other, [1, 2, 3])


def test_detach_of_untracked_memory_takes_a_recorded_write():
    w, detached = leaf(), fg.ones(3).detach()
    detached *= w
    detached.backward()
    assert_equal(w.grad, [1, 1, 1])


@pytest.mark.parametrize("take", [lambda x: x, lambda x: x[::-1]])
def test_a_leaf_is_written_only_under_no_grad(take):
    x = leaf()
    with pytest.raises(RuntimeError, match="no_grad"):
        take(x)[0] = 9
    with fg.no_grad():
        take(x)[...] *= 2
    assert_equal(x, [2, 4, 6])
    assert x.is_leaf


@pytest.mark.parametrize(
    "take",
    [
        lambda x: np.broadcast_to(x, (3, 2, 2)),
        lambda x: np.broadcast_to(x, (3, 2, 2))[0],
        lambda x: np.broadcast_to(x, (2, 2)).detach(),
        np.diagonal,
    ],
)
def test_read_only_views_refuse_writes(take):
    base = fg.ones((2, 2))
    view = take(base)
    with pytest.raises(ValueError, match="read-only"):
        view *= 3
    assert_equal(base, np.ones((2, 2)))
    assert base.inplace_version == 0


def test_detach_shares_memory_name_and_counter():
    x = fg.tensor([1.0, 2], requires_grad=True, name="x")
    detached = x.detach()
    detached[0] = 5
    assert (detached.name, detached.base, detached.requires_grad) == ("x", None, False)
    assert (x[0].item(), x.inplace_version, x[:1].inplace_version) == (5, 1, 1)


def test_a_second_head_on_detach_adds_nothing():
    h = fg.nn.Linear(4, 10)(np.ones((2, 4), np.float32))
    h.retain_grads()
    head, second = fg.nn.Linear(10, 1), fg.nn.Linear(10, 1)
    head.weight.data = np.full((1, 10), 7)
    (head(h) + second(h.detach())).sum().backward()
    assert_equal(h.gradient(), np.full((2, 10), 7))


def test_a_write_makes_the_whole_family_tracked():
    x, buffer = leaf(), fg.zeros((2, 3))
    column = buffer[:, 1]
    buffer[1] = x * x
    assert buffer.requires_grad
    column.backward()
    assert_equal(x.grad, [0, 4, 0])


def test_a_scalar_index_gives_a_copy_as_in_numpy():
    x = fg.tensor([1.0, 2.0])
    x[0], x[1] = x[1], x[0]
    assert_equal(x, [2, 1])


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x: x.__iadd__(0.5), TypeError),
        (lambda x: x.__iadd__(np.ones((2, 3), int)), ValueError),
        (lambda x: x.__setitem__(..., [1, 2]), ValueError),
        (lambda x: x.__setitem__([0, 1], [1, 2, 3]), ValueError),
        (lambda x: x.__setitem__(..., [1, 2, 1000]), OverflowError),
        (lambda x: x.__setitem__(..., leaf()), RuntimeError),
        (lambda x: x.__setitem__(..., np.ma.array([1, 2, 3], mask=[0, 1, 0])), ValueError),
        (lambda x: np.sum(fg.ones(3, np.int8), out=x), ValueError),
        (lambda x: np.maximum.at(x, [0], 1), TypeError),
        (lambda x: np.copyto(x, 1), TypeError),
        (lambda x: x.__setitem__(0, np.float64("nan")), ValueError),
    ],
)
def test_a_refused_write_changes_nothing(write, error):
    x = fg.zeros(3, np.int8)
    with pytest.raises(error):
        write(x)
    assert_equal(x, [0, 0, 0])
    assert x.inplace_version == 0


def test_in_place_arithmetic_rounds_as_numpy_does(rng):
    twin, wide = rng.normal(size=50).astype(np.float32), rng.normal(size=50)
    x = +fg.tensor(twin, requires_grad=True)
    for target in (x, twin):
        target /= wide
        target **= 2
        target -= 0.1
    assert x.dtype == np.float32
    assert_equal(x, twin)


def test_assigning_to_data_counts():
    w = leaf()
    (w * w).sum().backward()
    w.data -= 0.5 * w.grad
    assert_equal(w, [0, 0, 0])
    assert w.inplace_version == 1
    w.data = [4, 5, 6]
    assert_equal(w, [4, 5, 6])
    assert w.inplace_version == 2
    with pytest.raises(ValueError, match="shape"):
        w.data = [1]


@pytest.mark.parametrize("recorded", [False, True])
def test_a_gradients_own_graph_sees_later_writes_to_what_it_saved(recorded):
    x, data = leaf(), fg.tensor([[1.0, 2, 3], [4, 5, 6]])
    slope = fg.grad(lambda x: ((data @ x) ** 2).sum())(x)
    if recorded:
        data[0] = x * 0
        slope.sum().backward()
        assert_equal(x.grad, [132, 174, 216])
    else:
        data[0] = 0
        with pytest.raises(RuntimeError, match=STALE.format(1, 0)):
            slope.sum().backward()


def test_a_write_is_seen_while_another_thread_takes_the_first_view(monkeypatch):
    x, watch = fg.tensor([2.0]), Storage.watch
    y = x * fg.ones(1, requires_grad=True)

    def interrupted(storage, saved):
        monkeypatch.undo()
        x.fill(5)
        watch(storage, saved)

    monkeypatch.setattr(Storage, "watch", interrupted)
    x.detach()
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()
