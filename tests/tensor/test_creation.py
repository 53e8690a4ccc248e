import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import fastgrad as fg
from tests.support import assert_equal, put


def test_tensor_copies_and_asarray_shares():
    array = put([1.0, 2.0])
    copied, shared = fg.tensor(array), fg.asarray(array)
    array[0] = 9
    assert_equal(copied, [1, 2])
    assert_equal(shared, [9, 2])
    assert fg.asarray(shared) is shared
    assert (shared.base, shared.layout, shared.requires_grad) == (None, "strided", False)


def test_tensor_of_a_tracked_tensor_is_a_new_leaf():
    x = fg.ones(2, requires_grad=True)
    assert not fg.tensor(x * 2).requires_grad
    assert fg.tensor(fg.array([x, x]), np.float32, requires_grad=True).is_leaf


def test_dlpack_objects_such_as_torchs_are_taken():
    import torch

    assert_equal(fg.asarray(torch.ones(2)), np.float32([1, 1]))
    with pytest.raises(TypeError, match="resolve_neg"):
        fg.tensor(torch.tensor([1 + 2j]).conj().imag)


def test_a_read_only_or_self_overlapping_array_gives_a_read_only_tensor():
    with pytest.raises(ValueError, match="read-only"):
        fg.asarray(np.broadcast_to(put(1.0), 3))[0] = 2


def test_byte_swapped_and_unaligned_arrays_are_taken():
    unaligned = np.frombuffer(b"\0" + np.arange(3.0).tobytes(), offset=1)
    for array in (np.arange(3, dtype=">f8"), unaligned):
        assert fg.asarray(array).dtype == np.float64
        assert_equal(fg.asarray(array) + array, [0, 2, 4])


@pytest.mark.parametrize("data", [[1j], ["1"], [None], np.zeros(1, "M8[s]"), np.longdouble([1])])
def test_other_dtypes_are_refused(data):
    for convert in (fg.tensor, lambda data: fg.tensor(data, float), lambda data: fg.ones(1) + data):
        with pytest.raises(TypeError, match="has no dtype"):
            convert(data)


def test_pandas_missing_values_become_nan():
    table = pd.DataFrame(
        {"a": pd.array([1, None], "Int64"), "b": pd.array([None, True], "boolean")}
    )
    assert_equal(fg.tensor(table), [[1, np.nan], [np.nan, 1]])
    assert fg.tensor(pd.Series([1, 2], dtype="Int32")).dtype == np.int32
    assert fg.tensor(pd.Series([1, None], dtype="Float32")).dtype == np.float32
    with pytest.raises(TypeError, match=r"'c'.*select_dtypes"):
        fg.tensor(table.assign(c=["x", "y"]))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("zeros", ((2, 3),)),
        ("ones", (2, np.float32)),
        ("full", (2, 1.5)),
        ("arange", (1.0, 2, 0.25)),
        ("linspace", (0, 1, 3)),
        ("eye", (2, 3, 1)),
        ("zeros_like", (np.ones(2, np.float16),)),
        ("ones_like", ([[1.0]],)),
        ("full_like", (np.arange(2), 7, float)),
    ],
)
def test_constructors_follow_numpy(name, args):
    made, expected = getattr(fg, name)(*args, requires_grad=True), getattr(np, name)(*args)
    assert_equal(made, expected)
    assert (made.dtype, made.is_leaf, made.inplace_version) == (expected.dtype, True, 0)
    assert made.requires_grad


def test_ranges_take_untracked_tensors_as_bounds():
    assert_equal(np.linspace(0, fg.tensor(2.0), 3) + fg.arange(fg.tensor(3)), [0, 2, 4])
    with pytest.raises(TypeError, match="gradient"):
        fg.arange(0, fg.ones((), requires_grad=True))


def test_a_tracked_fill_value_gets_its_gradient():
    value = fg.tensor(2.0, requires_grad=True)
    (fg.full(3, value) + np.full_like(fg.empty(3), value)).backward()
    assert_equal(value.grad, 6)


def test_names_are_given_or_unique():
    assert fg.tensor(1, name="w").name == "w"
    assert fg.tensor(1).name != fg.tensor(1).name


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_leaves_pickle_and_deep_copy(duplicate):
    w = fg.nn.Parameter([1.0, 2.0])
    twin = duplicate(w)
    assert (type(twin), twin.requires_grad, np.shares_memory(twin, w)) == (type(w), True, False)
    assert_equal(twin, w)
    assert str(duplicate(fg.masked_nan([1, np.nan]))) == "[1. --]"
    with pytest.raises(RuntimeError, match="history"):
        duplicate(w * 2)


def test_a_list_may_hold_the_backends_own_arrays():
    assert_equal(fg.tensor([[put([1.0, 2.0]), [3, 4]]]), [[[1, 2], [3, 4]]])


def test_a_tensor_like_a_tracked_one_takes_another_shape():
    x = fg.ones(2, np.float32, requires_grad=True)
    for made, value in (np.zeros_like(x, shape=(3, 1)), 0), (np.ones_like(x, shape=(3, 1)), 1):
        assert (made.dtype, made.tolist()) == (np.float32, [[value]] * 3)
    np.full_like(x, x[0], shape=5).backward()
    assert x.grad.tolist() == [5, 0]
