import numpy as np
import pytest

import fastgrad as fg
from fastgrad.nn.functional import scaled_dot_product_attention as attend
from tests.nn.twins import assert_function_agrees
from tests.support import assert_close, assert_equal, get

ALLOWED = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]], bool)
ADDED = np.where(ALLOWED, np.arange(5.0), -np.inf)


def operands(rng, lead=(2, 4), others=(2, 4)):
    return [rng.normal(size=shape) for shape in [(*lead, 3, 6), (*others, 5, 6), (*others, 5, 2)]]


@pytest.mark.parametrize("lead", [(), (2, 4)], ids=str)
@pytest.mark.parametrize(
    ("mask", "options"),
    [(None, {}), (None, {"is_causal": True}), (ALLOWED, {"scale": 0.7}), (ADDED, {})],
    ids=["plain", "causal", "boolean", "float"],
)
def test_attention_agrees_with_pytorch(rng, lead, mask, options):
    assert_function_agrees(attend.__name__, *operands(rng, lead, lead), mask, **options)


@pytest.mark.parametrize("heads", [1, 2, 4])
def test_grouped_queries_agree_with_pytorch(rng, heads):
    assert_function_agrees(attend.__name__, *operands(rng, others=(2, heads)), enable_gqa=True)


@pytest.mark.parametrize("mask", [ALLOWED, ADDED], ids=["boolean", "float"])
def test_a_fully_masked_row_gives_zero_and_a_masked_key_reaches_nothing(rng, mask):
    query, key, value = operands(rng, (), ())
    query[1] = key[4] = np.nan
    tensors = [fg.tensor(x, requires_grad=True) for x in (query, key, value)]
    result = attend(*tensors, mask)
    result.backward()
    assert_equal(result[1], [0, 0])
    assert all(np.isfinite(x).all() for x in (get(result), *(t.gradient() for t in tensors)))


def test_dropout_acts_on_the_weights(rng):
    query, key, _ = operands(rng)
    weights, dropped = (get(attend(query, key, np.eye(5), dropout_p=p)) for p in (0, 0.5))
    assert 0.3 < (dropped == 0).mean() < 0.7
    assert_close(dropped, np.where(dropped == 0, 0, 2 * weights))


def test_bad_input(rng):
    query, key, value = operands(rng)
    for arguments, options, error, phrase in [
        ((query, value, key), {}, ValueError, "needs shapes"),
        ((query, key, value, ALLOWED.T), {}, ValueError, "broadcast"),
        ((query, key, value, ALLOWED * 1), {}, TypeError, "boolean or float"),
        ((query, key, value, ALLOWED), {"is_causal": True}, ValueError, "not both"),
        ((query, key[:, :3], value[:, :3]), {"enable_gqa": True}, ValueError, "multiple"),
    ]:
        with pytest.raises(error, match=phrase):
            attend(*arguments, **options)
