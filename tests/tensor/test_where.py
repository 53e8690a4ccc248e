"""NumPy's `where=` in the reductions of tensors."""

import numpy as np
import pytest

import fastgrad as fg
from tests.support import (
    CONVERSIONS,
    assert_close,
    assert_equal,
    in_layout,
    put,
    raises_by_next_download,
    values_and_mask,
)

nan = np.nan
VALUES = np.array([[1.0, nan, 4, 2], [np.inf, 3, nan, 7], [5, 6, 7, 8]])
WHERE = np.array([[True, False, True, True], [False, True, False, True], [False] * 4])
NAMES = "sum mean prod var std max min all any norm logsumexp median count"


@pytest.mark.parametrize("name", NAMES.split())
def test_a_plain_tensor_gives_a_plain_result_and_drops_the_other_entries(name):
    x, twin = (fg.tensor(VALUES, requires_grad=True) for _ in range(2))
    where = put(WHERE)
    result = getattr(fg, name)(x * 1, 1, where=where)
    assert type(result) is fg.Tensor
    assert_close(result, getattr(fg.masked, name)(VALUES, 1, where=WHERE))
    if result.requires_grad:
        where[...] = True  # It was copied.
        result.backward()
        getattr(fg.as_masked_tensor(twin, WHERE), name)(1).backward()
        assert type(x.grad) is fg.Tensor
        assert_close(x.grad, twin.gradient())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.sum(x, 1, where=WHERE, keepdims=True),
        lambda x: np.sum(x[2], where=True),
        lambda x: np.sum(x[2], where=False),
        lambda x: np.sum(x, 1, int, where=WHERE),
        lambda x: np.add.reduce(x, 1, where=WHERE),
        lambda x: np.std(x, 1, ddof=1, where=[False, True, False, True])[1:],
        lambda x: np.nanmean(x, 1, where=[False, True, True, True]),
        lambda x: np.max(x, 1, where=WHERE, initial=5),
        lambda x: np.max(x[:0], 0, initial=-1),
        lambda x: np.nanmin(x, 1, where=WHERE, initial=np.inf),
        lambda x: np.min(x[2].astype(np.int8), where=False, initial=9),
    ],
)
@pytest.mark.parametrize("tracked", [False, True])
def test_numpys_own_calls(call, tracked):
    with np.errstate(invalid="ignore"):
        expected = call(VALUES)
    result = call(fg.tensor(VALUES, requires_grad=tracked))
    assert (type(result), result.dtype) == (fg.Tensor, expected.dtype)
    assert_close(result, expected)


@pytest.mark.parametrize("layout", CONVERSIONS)
def test_it_narrows_a_mask(layout):
    x = in_layout(layout, VALUES, VALUES != 4, requires_grad=True)
    result = x.mean(1, where=WHERE)
    assert result.to_numpy_ma().tolist() == [1.5, 5, None]
    assert_equal(values_and_mask(x.sum(1, np.float32, where=WHERE))[0], [3, 10, 0])
    assert x.max(1, where=WHERE, initial=5).to_numpy_ma().tolist() == [5, 7, None]
    result.sum().backward()
    assert_equal(x.gradient(), 0.5 * (WHERE & (VALUES != 4)))


def test_what_has_no_answer_is_refused():
    x = fg.ones((3, 4), int)
    for reduction in (x.max, x.argmin):
        with raises_by_next_download(ValueError, "where= leaves empty"):
            reduction(1, where=WHERE)
    for error, message, call in [
        (TypeError, "must be boolean", lambda: x.sum(where=x)),
        (ValueError, "does not fit", lambda: x[0].sum(where=WHERE)),
        (ValueError, "one number", lambda: x.max(0, initial=[1, 2, 3, 4])),
        (TypeError, "masked_tensor", lambda: x.to_sparse().sum(where=WHERE[0])),
        (TypeError, "no argument named where", lambda: x.cumsum(1, where=WHERE)),
    ]:
        with pytest.raises(error, match=message):
            call()
