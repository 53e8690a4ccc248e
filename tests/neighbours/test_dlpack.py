"""DLPack exports a tensor's memory, and loses no gradient and no mask by it."""

import gc

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fastgrad as fg
from fastgrad.backend.device.choice import library
from tests.support import assert_equal

ON_HOST = fg.get_backend() != "cuda"
SHARING = [np.from_dlpack, torch.from_dlpack] if ON_HOST else [lambda x: library().from_dlpack(x)]
CONSUMERS = [*SHARING, jnp.from_dlpack, torch.as_tensor, torch.tensor] if ON_HOST else SHARING
host_only = pytest.mark.skipif(not ON_HOST, reason="The consumer takes only host memory.")


@pytest.mark.parametrize("consume", CONSUMERS)
@pytest.mark.parametrize("dtype", [bool, np.int32, np.float16, np.float32])
def test_an_untracked_tensor_of_any_strides(consume, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1], lambda x: x[1, 2], lambda x: x[:0]):
        assert consume(view(fg.tensor(values))).tolist() == view(values).tolist()


@pytest.mark.parametrize("consume", SHARING)
def test_memory_is_shared_but_a_write_changes_no_gradient(consume, copies):
    x, w = fg.ones(2 * copies), fg.ones(2 * copies, requires_grad=True)
    before = (w * x).sum()
    exported = consume(x)
    gc.collect()
    after = (w * x).sum()
    exported[...] = 7
    assert_equal(x, np.full(2 * copies, 7))
    (before + after).backward()
    assert_equal(w.grad, np.full(2 * copies, 2))


@pytest.mark.parametrize("consume", SHARING)
def test_what_comes_back_counts_its_writes_with_the_original(consume):
    x = fg.ones(2)
    fg.asarray(consume(x))[0] = 3
    assert (x.inplace_version, x.tolist()) == (1, [3, 1])


@pytest.mark.parametrize("consume", CONSUMERS)
def test_a_gradient_is_never_lost(consume):
    w = fg.tensor([1.0, 2], requires_grad=True)
    with pytest.raises(TypeError, match="would lose its gradient"):
        consume(squares := w * w)
    with fg.no_grad():
        assert consume(w).tolist() == consume(w.detach()).tolist() == [1, 2]
    squares.backward()
    assert consume(squares).tolist() == [1, 4]


@pytest.mark.parametrize("consume", CONSUMERS)
def test_nor_is_a_mask_or_a_layout(consume):
    with pytest.raises(TypeError, match=r"filled\(value\)"):
        consume(fg.masked_nan([1.0, np.nan]))
    with pytest.raises(TypeError, match=r"to_dense\(\)"):
        consume(fg.eye(2).to_sparse())


@host_only
def test_what_is_read_only_is_copied_unless_it_may_not_be():
    x = fg.ones(1)
    stretched = fg.broadcast_to(x, 3)
    torch.from_dlpack(stretched)[0] = 5
    assert_equal(x, [1])
    shared = np.from_dlpack(stretched, copy=False)
    assert (np.shares_memory(shared, x), shared.flags.writeable) == (True, False)
    assert not np.shares_memory(np.from_dlpack(x, copy=True), x)


@pytest.mark.parametrize("consume", SHARING)
def test_under_jit_what_is_exported_is_not_frozen(consume):
    jitted = fg.jit(lambda x: x * float(consume(x * 2).sum()))
    for value in (1.0, 2.0, 3.0, 4.0):
        assert_equal(jitted(fg.tensor([value])), [2 * value**2])
