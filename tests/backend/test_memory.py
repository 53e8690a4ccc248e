import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastgrad.backend.layout.memory import overlaps_itself, window


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3))
def test_self_overlap_is_found_exactly(axes):
    shape, strides = tuple(n for n, _ in axes), tuple(8 * step for _, step in axes)
    view = window(np.arange(200), 800, shape, strides)
    assert overlaps_itself(view) == (len(np.unique(view)) < view.size)
