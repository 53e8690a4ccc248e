"""What the tests of `fg.jit` share."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.transforms.trees import tree_leaves
from tests.support import EMULATED, assert_close, assert_equal, get, values_and_mask

RECORDS = fg.get_backend() != "numpy"
recorded = pytest.mark.skipif(not RECORDS, reason="On the reference, a function simply runs.")


def on_every_backend(rows):
    """The emulator takes a second to compile each loop, so it gets a sample of the rows."""
    return rows[::16] if EMULATED or not RECORDS else rows


def assert_alike(actual, expected, rtol=1e-9, atol=1e-11):
    """Check two nested results: their types, values, masks, layouts and versions."""
    assert type(actual) is type(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, fg.Tensor):
            for name in "dtype", "layout", "requires_grad", "inplace_version":
                assert getattr(ours, name) == getattr(theirs, name), name
            (ours, mask), (theirs, wanted) = map(values_and_mask, (ours, theirs))
            assert_equal(mask, wanted)
        if hasattr(theirs, "dtype") or type(theirs) is float:
            assert get(ours).dtype == (dtype := get(theirs).dtype)
            slack = 16 * np.finfo(dtype).eps if dtype.kind == "f" else 0
            assert_close(ours, theirs, max(rtol, slack), max(atol, slack))
        else:
            assert ours == theirs


def assert_replayed(jitted, *args, **kwargs):
    """Check that the calls so far, like this one, were all served by one recording."""
    text = jitted.explain(*args, **kwargs)
    assert not RECORDS or ("is replayed" in text and "as it is" not in text), text
    assert "recorded again" not in text, text


def runs_of(capsys):
    """Return how often "ran" has been printed since the last look."""
    return capsys.readouterr().out.count("ran")
