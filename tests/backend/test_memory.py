import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastgrad.backend.memory import apart_from, overlaps_itself, window


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3))
def test_self_overlap_is_found_exactly(axes):
    shape, strides = tuple(n for n, _ in axes), tuple(8 * step for _, step in axes)
    view = window(np.arange(200), 800, shape, strides)
    assert overlaps_itself(view) == (len(np.unique(view)) < view.size)


def test_only_arrays_that_meet_a_target_are_copied():
    whole = np.arange(12)
    arrays = [whole[:2], whole[3:5], whole[7:5:-1], whole[9:], np.ones(3)]
    results = apart_from(arrays, [whole[2:4], whole[8:9], whole[6:7]])
    assert [r is a for r, a in zip(results, arrays, strict=True)] == [
        True,
        False,
        False,
        True,
        True,
    ]
