"""The backward pass, and the life of `.grad`."""

import gc
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.autograd.node import Node
from tests.support import assert_close, assert_equal

NOT_A_LEAF = (
    "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed. Its .grad"
)


def leaf(values=(1.0, 2.0, 3.0)):
    return fg.tensor(values, float, requires_grad=True)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_an_untracked_tensor_has_no_backward():
    with pytest.raises(RuntimeError, match="element 0 of tensors does not require grad and does"):
        fg.ones(2).backward()


def test_the_seed_is_checked_and_never_aliased():
    x, seed = leaf(), fg.ones(3)
    with pytest.raises(ValueError, match="shape"):
        x.backward([1, 2])
    x.backward(seed)
    x.backward(seed)
    assert_equal(seed, [1, 1, 1])
    assert_equal(x.grad, [2, 2, 2])


@pytest.mark.parametrize("form", [lambda x: x + x, lambda x: +x, lambda x: x[::-1], fg.nn.ReLU()])
def test_a_result_that_nobody_holds_leaves_the_seed_alone(form):
    x, seed = leaf(), fg.tensor([1.0, 2.0, 3.0], float)
    form(x).backward(seed)
    x.grad *= 0
    assert_equal(seed, [1, 2, 3])


def test_only_a_result_that_is_held_gets_a_copy_of_the_seed(monkeypatch):
    copies, buffer = [], Node.buffer

    def counted(node, array, owned):
        result = buffer(node, array, owned)
        copies.append(result is not array)
        return result

    monkeypatch.setattr(Node, "buffer", counted)
    x, seed = leaf(), fg.tensor([1.0, 2.0, 3.0], float)
    (x * 2).backward(seed)
    assert not any(copies)
    y = x * 2
    y.backward(seed)
    seed[...] = 0
    assert sum(copies) == 1
    assert_equal(y.grad, [1, 2, 3])


def test_the_seed_may_be_a_gradient_that_the_pass_adds_to():
    x, table = leaf([[1.0], [2.0]]), leaf([[3.0], [4.0]])
    x.grad = [[1.0], [2.0]]
    (x + fg.nn.functional.embedding([1, 0], table, sparse=True)).backward(x.grad)
    assert_equal(x.grad, [[2], [4]])
    assert_equal(table.grad.to_dense(), [[2], [1]])


@pytest.mark.parametrize("key", [np.s_[:, :, 1], np.s_[::-1, ::-1, 0], np.s_[:, :1, 2]])
def test_a_leaf_with_even_gaps_gets_a_gradient_without_them(key):
    x = fg.ones((4, 2, 50), float)[key].requires_grad_()
    expected, view = np.full(x.shape, 2.0), x[1::2, 0]
    expected[1::2, 0] += [3, 4]
    expected[2, 0] += 5
    loss = (x * x).sum() + (view * np.array([3, 4])).sum() + 5 * x[2, 0]
    loss.backward(retain_graph=True)
    held = x.grad
    loss.backward()
    assert_equal(held, 2 * expected)
    assert_equal(view.grad, 2 * expected[1::2, 0])
    assert max(map(abs, held.data.strides)) <= 2 * x.itemsize
    view.grad = [7.0, 8.0]
    assert_equal(held[1::2, 0], [7, 8])


def test_gradients_do_not_share_memory():
    a, b = leaf(), leaf()
    total = a + b
    total.backward()
    a.grad *= 5
    assert_equal(b.grad, [1, 1, 1])
    assert_equal(total.grad, [1, 1, 1])


def test_a_second_pass_needs_retain_graph():
    x = leaf()
    loss = (x + x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
    assert_equal(x.grad, [4, 4, 4])
    assert_equal(loss.grad, 1)


def test_a_kept_view_serves_step_after_step():
    w = leaf([[1, 2], [3, 4]])
    transposed = w.T
    for _ in range(2):
        (transposed * [1, 10]).sum().backward()
    assert_equal(w.grad, [[2, 2], [20, 20]])
    assert_equal(transposed.grad, [[2, 20], [2, 20]])
    assert transposed.grad.base is w.grad


def test_a_pass_that_raises_changes_no_gradient():
    h = +leaf()
    early = h * h
    late = leaf()
    loss = (early + late).sum()
    h.detach()[0] = 0
    with pytest.raises(RuntimeError, match="tensor_version"):
        loss.backward()
    assert late.grad is None
    assert loss.gradient() is None


def test_other_gradients_are_none_with_a_warning():
    h = leaf() * 2
    h.sum().backward()
    assert h.gradient() is None
    with pytest.warns(UserWarning, match=NOT_A_LEAF):
        assert h.grad is None


def test_retained_gradients_accumulate_and_never_expire():
    h = leaf() * 2
    h[1:].retain_grads()
    for _ in range(2):
        (h * 3).sum().backward(retain_graph=True)
    assert_equal(h.grad, [6, 6, 6])


def test_a_gradient_refers_to_the_newest_values():
    h = +leaf()
    h.retain_grads()
    before = h * 100
    h *= 2
    (before + h * 3).sum().backward()
    assert_equal(h.grad, [3, 3, 3])


def test_gradients_kept_by_a_pass_expire_on_reuse():
    x = leaf()
    h = x * 2
    other = h * 3
    other.sum().backward(retain_grads=True)
    with fg.no_grad():
        _ = h + 1
    _ = h > 0
    assert_equal(h.grad, [3, 3, 3])
    _ = h[:1] + x[:1]
    assert h.gradient() is None
    assert_equal(other.grad, [1, 1, 1])
    assert_equal(x.grad, [6, 6, 6])


def test_grad_can_be_assigned_and_cleared():
    x, given = leaf(), np.array([1, 1, 1])
    x.grad = given
    x.sum().backward()
    x[1:].grad = [7, 8]
    assert_equal(x.grad, [2, 7, 8])
    assert (x.grad.dtype, x.grad.requires_grad, given.tolist()) == (x.dtype, False, [1, 1, 1])
    with pytest.raises(ValueError, match="shape"):
        x.grad = [1]
    x.grad = None
    assert x[1:].grad is None
    x[::2].grad = [4, 5]
    assert_equal(x.grad, [4, 0, 5])


def test_tracking_can_be_set_and_cleared():
    base = fg.ones(4)
    part = base[1:].requires_grad_()
    assert (part.is_leaf, part.base, base.requires_grad) == (True, None, False)
    h = part * 2
    h.stop_gradient = True
    assert (h.is_leaf, h.requires_grad, (h * 2).requires_grad) == (True, False, False)
    with pytest.raises(RuntimeError, match="Only Tensors of floating point and complex dtype can"):
        fg.arange(3).requires_grad_()
    with pytest.raises(RuntimeError, match="share memory"):
        fg.broadcast_to(base, (2, 4)).requires_grad_()


def test_pausing_tracking_keeps_a_leaf_and_drops_a_kept_gradient():
    x = leaf()
    h = x * x
    x.requires_grad_(False).requires_grad_(True)
    h.backward()
    assert_equal(x.grad, [2, 4, 6])
    (h.requires_grad_(False).requires_grad_(True) * 3).backward()
    assert_equal(h.grad, [3, 3, 3])


def test_a_gradient_stays_untracked():
    x = leaf()
    x.sum().backward()
    x.grad += x
    assert not x.grad.requires_grad
    assert_equal(x.grad, [2, 3, 4])


def test_no_grad_decorates_nests_and_is_local_to_its_thread():
    x, seen = leaf(), []

    @fg.no_autodiff()
    def untracked():
        with fg.no_grad():
            pass
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        return x * 2

    assert (untracked().requires_grad, seen, (x * 2).requires_grad) == (False, [True], True)
    with pytest.raises(TypeError, match="generator"):
        fg.no_grad()(lambda: (yield))


@pytest.mark.parametrize("walked", [True, False])
def test_a_long_chain_is_walked_and_freed_without_recursion(no_collector, walked):
    x = leaf([1.0])
    start = +x
    saved = weakref.ref(start._array)
    y = start * start
    del start
    for _ in range(200_000):
        y = -y
    assert saved() is not None
    if walked:
        y.backward()
        assert_equal(x.grad, [2])
    else:
        del y
    assert saved() is None


def test_a_training_loop_has_flat_memory_with_no_collector(no_collector, rng):
    model = fg.nn.Sequential(fg.nn.Linear(8, 8), fg.nn.ReLU(), fg.nn.Linear(8, 3))
    optimizer = fg.optim.WNGrad(model.parameters())
    x, y = fg.tensor(rng.normal(size=(8, 8)), np.float32), rng.integers(3, size=8)

    def train(steps):
        for _ in range(steps):
            logits = model(x)
            logits[:, 0] *= 2
            fg.nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            optimizer.zero_grad()

    def memory_after(steps):
        train(steps)
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        size = sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces
        )
        return len(gc.get_objects()), size

    train(1)  # Compiling is slow while memory is traced.
    tracemalloc.start()
    (objects, size), (later_objects, later_size) = memory_after(10), memory_after(100)
    tracemalloc.stop()
    assert later_objects - objects < 50
    assert later_size == size


def test_filling_and_reading_rows_never_forms_a_whole_gradient_for_each(monkeypatch):
    buffers, zeros = [], Node.zeros

    def counted(node, dtype=None):
        buffers.append((node.shape, dtype == np.dtype(bool)))
        return zeros(node, dtype)

    monkeypatch.setattr(Node, "zeros", counted)
    x, out = fg.ones((50, 4), requires_grad=True), fg.zeros((50, 4))
    for i in range(50):
        out[i] = np.sin(x.T.T[i]) * out[i - 1] + x[[i]]
        out[[i]] *= 0.5
    out.sum().backward()
    assert buffers.count(((50, 4), False)) == 2
    assert buffers.count(((50, 4), True)) == 1  # The mask of the entries that were kept.


def test_threads_differentiate_separate_graphs_that_share_a_leaf():
    shared = leaf()

    def work(scale):
        own = leaf()
        for _ in range(100):
            h = own * shared * scale
            h += 1
            h.sum().backward()
        return own.gradient()

    with ThreadPoolExecutor(4) as pool:
        for scale, gradient in enumerate(pool.map(work, range(4))):
            assert_close(gradient, np.array([100, 200, 300]) * scale)
    assert_close(shared.grad, [600, 1200, 1800])


@pytest.mark.parametrize("shape", [(260, 270), (3, 22_000), (20, 70, 50)])
def test_a_large_gradient_in_another_memory_order_arrives_whole(rng, shape):
    seed = rng.normal(size=shape)
    x, y = (fg.tensor(np.ones(shape, order=order), requires_grad=True) for order in "FC")
    x.backward(seed)
    (y.T * np.ascontiguousarray(seed.T)).sum().backward()
    assert_equal(x.grad, seed)
    assert_equal(y.grad, seed)


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_gradients_through_views_of_a_whole_tensor(rng, order):
    weights = rng.integers(9, size=(2, 8, 130, 130)).astype(float)
    x = fg.tensor(np.zeros((130, 8, 130), order=order), requires_grad=True)
    y = +x
    ((y.swapaxes(0, 1) * weights[0]).sum() + (y[::-1].swapaxes(0, 1) * weights[1]).sum()).backward()
    assert_equal(x.grad, weights[0].swapaxes(0, 1) + weights[1].swapaxes(0, 1)[::-1])
