"""Python's state that a jitted function reaches is read afresh, guarded or refused."""

import copy
import functools
import os
import types
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import fastgrad as fg
from tests.jit.support import assert_alike, assert_replayed, recorded
from tests.support import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


SCALE = 1.0


def test_what_is_reached_is_read_afresh_or_guarded(monkeypatch):
    table, weights, config = np.ones(2), fg.ones(2), types.SimpleNamespace(power=1)

    def f(x):
        return x * SCALE * (table + 1).sum() * weights**config.power

    jitted, x = fg.jit(f), fg.ones(2)
    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: table.fill(5),
        lambda: weights.fill(2),
        lambda: setattr(config, "power", 2),
    ]
    for change in [lambda: None, *changes]:
        change()
        assert_alike(jitted(x), f(x))
    weights = fg.zeros(2)
    assert_equal(jitted(x), np.zeros(2))


def _counter():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * count

    return f, "changes `count`", lambda: count == 0


def _log():
    log = []
    return (lambda x: log.append(x)), "changes `log`", lambda: not log


def _draws():
    rng = np.random.default_rng(0)
    fresh = copy.deepcopy(rng)
    return (
        (lambda x: x + rng.normal()),
        "draws from .*`rng`",
        lambda: rng.random() == fresh.random(),
    )


def _global_draws():
    return (lambda x: x + np.random.normal()), "draws from .*random", lambda: True  # noqa: NPY002


def _scipys_draws():
    coin = scipy.stats.bernoulli
    return (lambda x: x * coin.rvs(0.99)), "draws from .*random", lambda: True


@recorded
@pytest.mark.parametrize("make", [_counter, _log, _draws, _global_draws, _scipys_draws])
def test_a_function_that_changes_state_or_draws_is_refused_and_leaves_no_mark(make):
    f, cause, is_unchanged = make()
    jitted, x = fg.jit(lambda x: (x.fill(5), f(x))), np.zeros(2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=cause):
            jitted(x)
    assert is_unchanged()
    assert not x.any()


@recorded
def test_changing_an_argument_that_is_a_list_is_refused():
    with pytest.raises(RuntimeError, match="changes a list or a dict"):
        fg.jit(lambda items: items.append(1))([np.ones(1)])


def test_what_cannot_be_watched_runs_as_it_is():
    total = np.zeros(1)

    def f(x):
        total[...] += x
        return x + len(os.urandom(1))

    for jitted in fg.jit(f), fg.jit(lambda x: np.add(total, x, out=total) * 0 + 2):
        total[...] = 0
        assert [float(jitted(np.ones(1))[0]) for _ in range(3)] == [2, 2, 2]
        assert total == 3
        assert "runs as it is, because" in jitted.explain(np.ones(1))


def test_a_custom_operation_sees_its_closure_as_it_was():
    def scaled(x):
        for k in 2.0, 3.0:
            x = fg.custom_vjp(lambda x: x * k, lambda g, out, x: g)(x)  # noqa: B023
        return x

    def counted(x):
        seen = {}
        y = fg.custom_vjp(lambda x: seen.update(n=int((x > 0).sum())) or x, lambda g, out, x: g)(x)
        return y.sum() / seen["n"]

    for f in scaled, counted:
        jitted = fg.jit(f)
        for x in fg.tensor([1.0, 1]), fg.tensor([3.0, -1]):
            assert_alike(jitted(x), f(x))


def test_caches_are_filled_with_real_values():
    @functools.lru_cache
    def table(n):
        return fg.arange(n) * 2.0

    class Model:
        @functools.cached_property
        def mask(self):
            return fg.tril(fg.ones((3, 3)))

    model = Model()

    def f(x):
        return model.mask @ (x * table(3))

    jitted = fg.jit(f)
    for each in jitted, f, jitted, jitted:
        assert_equal(each(fg.ones(3)), [0.0, 2.0, 6.0])
    assert_replayed(jitted, fg.ones(3))


def test_a_write_shows_in_a_plain_array_on_the_same_memory():
    reached = np.ones(3)

    @fg.jit
    def f(x):
        x += 1
        return x - reached

    assert (f(np.ones(3))[0], f(reached)[0]) == (1, 0)


def test_an_array_that_is_made_like_an_argument_takes_writes():
    @fg.jit
    def f(x):
        out = np.empty((2, 2), like=x)
        out[0], out[1] = x, np.full(2, x[0], like=x)
        return out

    for x in np.eye(2):
        assert_equal(f(x), [x, [x[0]] * 2])
    assert_replayed(f, x)


def test_a_warning_that_the_function_catches_is_a_branch_too():
    def f(x):
        with warnings.catch_warnings(), np.errstate(all="warn"):
            warnings.simplefilter("error")
            try:
                return np.log(x)
            except RuntimeWarning:
                return x

    jitted = fg.jit(f)
    assert [jitted(np.array(x)) for x in (1.0, 0.0)] == [0, 0]
