"""A value that Python sees during a recording is guarded, and never frozen."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import fastgrad as fg
from tests.jit.support import assert_alike, recorded, runs_of
from tests.support import assert_equal, raises_by_next_download

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


READERS = {
    "if": lambda x: x * 2 if x.sum() > 0 else x * 3,
    "while": lambda x: next(y for k in range(99) if abs(y := x / 2**k).max() < 0.1),
    "int": lambda x: x[: int(x[0] > 0) + 1],
    "index": lambda x: x[x.argmax()],
    "float": lambda x: x * float(x[0]),
    "asarray": lambda x: np.asarray(x) * 2,
    "array": lambda x: np.array([x[0], x[1]]),
    "boolean index": lambda x: x[x > 0],
    "allclose": lambda x: np.allclose(x[0], abs(x[0])),
    "text": lambda x: x * len(f"{x[0]:.0f}"),
    "returned text": lambda x: (print(end=""), str(x))[1],
    "tolist": lambda x: max(x.tolist()),
    "a key": lambda x: {True: x, False: -x}[x[0] > 0],
    "a plain target": lambda x: (out := np.zeros(3), np.add(x, 1, out))[0],
    "a plain entry": lambda x: (out := np.zeros(3), out.__setitem__(0, x[1]))[0],
    "a positional out": lambda x: (y := x.copy(), y.cumsum(0, None, y))[0],
    "trim_zeros": lambda x: np.trim_zeros(np.maximum(x, 0)),
    "a tensor's bool": lambda x: x if fg.asarray(x)[0] > 0 else -x,
    "type": lambda x: x * (type(x) is np.ndarray),
    "isinstance": lambda x: x * isinstance(x, np.ndarray) * isinstance(x[0].item(), float),
    "a key beside print": lambda x: print() if x is None else {f"{x[0]}": 0} == {"1.0": 0},
    "a callback's closure": lambda x: [np.apply_along_axis(lambda v: v**k, 0, x) for k in (1, 2)],  # noqa: B023
    "BLAS in place": lambda x: (y := x + 1, scipy.linalg.blas.daxpy(x, y))[0],
    "keywords": lambda x: np.sum(a=x) + np.stack(arrays=[x, x]) + np.tile(A=x, reps=1),
    "a squared boolean": lambda x: (x > 0) ** 2,
    "numpy.ma": lambda x: np.ma.masked_less(x, 0).filled(9),
}


@pytest.mark.parametrize("name", READERS)
def test_a_value_that_python_sees_is_never_frozen(name):
    f, inputs = READERS[name], [[1.0, 2, 3], [-4.0, 2, 1], [1.0, 2, 3], [7.0, -9, -5], [-1.0, 0, 8]]
    jitted = fg.jit(f)
    for x in map(np.array, inputs):
        assert_alike(jitted(x), f(x))


@recorded
def test_both_sides_of_a_branch_are_kept_and_a_failed_guard_undoes_writes(capsys):
    @fg.jit
    def f(x):
        print("ran")
        x -= 1
        return x * 2 if x[0] > 0 else x * 3

    f(np.array([5.0])), f(np.array([-5.0])), runs_of(capsys)
    for start, factor in (3, 2), (-3, 3), (4, 2):
        x = np.array([float(start)])
        assert (f(x), x) == ((start - 1) * factor, start - 1)
    assert not runs_of(capsys)
    assert "a value that Python reads (line" in f.explain(x)


def test_an_error_that_the_function_catches_is_a_branch_too():
    def f(a):
        try:
            return np.linalg.inv(a)
        except np.linalg.LinAlgError:
            return -a

    for order in [np.eye(2), np.ones((2, 2))], [np.ones((2, 2)), np.eye(2)]:
        jitted = fg.jit(f)
        for a in order * 2:
            assert_equal(jitted(a), f(a))


def test_whether_masks_intersect_picks_the_recording():
    a, b = (fg.masked_tensor(np.ones(2), np.array(mask)) for mask in ([True, False], [True, True]))
    jitted = fg.jit(lambda a, b: (a + b).sum())
    with fg.intersecting_masks():
        assert jitted(a, b).item() == 2
    with raises_by_next_download(ValueError, "masks must match"):
        jitted(a, b)


def test_numpys_settings_to_raise_are_followed():
    def careful(x):
        with np.errstate(divide="raise"):
            return np.log(x)

    for jitted, outside in (fg.jit(careful), "ignore"), (fg.jit(np.log), "raise"):
        jitted(np.ones(1))
        with np.errstate(divide=outside):
            jitted(np.ones(1))
            with pytest.raises(FloatingPointError):
                jitted(np.zeros(1))
