"""What `fg.jit` promises of arguments, results and threads."""

import collections
import pickle
import threading

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import fastgrad as fg
from fastgrad.backend.launch import products
from fastgrad.jit.tape import Tape
from tests.jit.support import assert_alike, assert_replayed, recorded, runs_of
from tests.support import assert_close, assert_equal, get, raises_by_next_download, run_python

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_a_replay_does_not_run_the_function_so_print_runs_only_while_recording(capsys):
    @fg.jit
    def f(x):
        print("ran", x, fg.asarray(x), f"{x.sum():.1f}", x.sum().item())
        return x * 2

    f(np.ones(2))
    assert "ran [1. 1.] [1. 1.] 2.0 2.0" in capsys.readouterr().out
    assert_equal(f(np.arange(2.0)), [0.0, 2.0])
    assert runs_of(capsys) == (fg.get_backend() == "numpy")


Pair = collections.namedtuple("Pair", "first second")


def test_arguments_and_results_nest(rng):
    def f(pair, table, scale=1.0, *, shift):
        total = pair.first * scale + table["a"][0] * table["b"] + shift
        return {"total": total, "parts": [Pair(total.sum(), pair.second + 1), None, "text", 3]}

    def draw():
        pair = Pair(rng.normal(size=3), fg.tensor(rng.normal(size=2)))
        return pair, {"a": [rng.normal(size=3)], "b": float(rng.normal())}, np.float64(rng.normal())

    jitted = fg.jit(f)
    for shift in 0.5, 1.5:
        args = draw()
        assert_alike(jitted(*args, shift=shift), f(*args, shift=shift))
    assert_replayed(jitted, *args, shift=2.5)


def test_a_float_is_an_input_and_promotes_weakly():
    def f(x, rate):
        t = fg.tensor(x, requires_grad=True)
        (np.where(t > 0, t * rate, rate) / (1 - rate**2)).sum().backward()
        return x * (1 - rate), t.grad, np.select([t.detach() > 0], [t.detach()], rate), rate / 3

    x, jitted = np.float32([-1, 2]), fg.jit(f)
    for rate in 0.1, 0.2, 0.3:
        assert_alike(jitted(x, rate), f(x, rate))


def test_pythons_errors_on_floats_are_raised_on_replay():
    jitted = fg.jit(lambda rate: (1 / rate, rate**0.5))
    assert jitted(4.0) == (0.25, 2.0)
    with pytest.raises(ZeroDivisionError):
        jitted(0.0)
    assert jitted(-4.0) == (-0.25, (-4.0) ** 0.5)


def test_layouts_and_other_values_pick_the_recording(rng):
    def f(x, n, how):
        return (x.reshape(-1)[:n] * 2 if how == "flat" else x.T @ x) + n

    x, jitted = rng.normal(size=(4, 4)), fg.jit(f)
    arrays = x, x.T, x[::-1], x[:2], x.astype(np.float32), (9 * x).astype(int)
    for _ in range(2):
        for array in arrays[: 2 if fg.get_backend() == "cuda" else None]:
            for rest in (2, "flat"), (3, "flat"), (True, "flat"), (2, "product"):
                assert_alike(jitted(array, *rest), f(array, *rest))


@recorded
def test_a_bounded_number_of_recordings_are_kept_and_recording_backs_off(capsys):
    @fg.jit
    def f(x, n):
        print("ran")
        return x + n

    for n in range(300):
        assert f(np.zeros(1), n) == n
    assert len(f._recordings.entries) <= 32
    assert runs_of(capsys) < 300 + 30  # A recording runs it twice.
    assert "has had to record too often" in f.explain(np.zeros(1), 299)


@pytest.mark.parametrize("size", [4, 400])
def test_writes_to_arguments_and_their_overlap(size):
    def f(a, b):
        a += 1
        b[1:] *= a[:-1]
        return a.sum()

    def pairs():
        x, y = np.arange(2.0 * size) / size, np.ones(size)
        return [(x[:size], y), (y, y), (x[:size], x[1 : size + 1]), (x[:size], x[size:])]

    for first in range(4):
        jitted = fg.jit(f)
        for ours, theirs in list(zip(pairs() * 2, pairs() * 2, strict=True))[first:]:
            assert_alike((jitted(*ours), *ours), (f(*theirs), *theirs))


def test_an_argument_that_comes_twice_is_one_object():
    jitted = fg.jit(lambda a, b: a + (a is b))
    for a, b in (np.ones(1), np.ones(1)), (fg.ones(1), fg.ones(1)):
        assert [jitted(a, other).item() for other in (b, a, b, a)] == [1, 2, 1, 2]


def test_a_read_only_argument_is_not_written():
    @fg.jit
    def f(x):
        x += 1

    f(np.zeros(3))
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        f(frozen)
    assert not frozen.any()


def test_writes_count_as_they_do_eagerly():
    state = fg.zeros(3)

    @fg.jit
    def f(x):
        x *= 2
        x[0] = 1
        state[...] += x

    for calls in 1, 2:
        x, w = fg.ones(3), fg.ones(3, requires_grad=True)
        loss = (w * x).sum()
        f(x)
        assert (x.inplace_version, state.inplace_version) == (2, 2 * calls)
        with pytest.raises(RuntimeError, match="overwritten"):
            loss.backward()
    assert_equal(state, [2.0, 4.0, 4.0])
    assert_replayed(f, x)


@pytest.mark.parametrize("size", [3, 300, 300_000])
def test_results_belong_to_the_caller(size):
    constant = np.ones(size)
    jitted = fg.jit(lambda x: (x * 2, np.zeros(size), constant, fg.ones(size), x))
    x = np.ones(size)
    *first, same = jitted(x)
    assert same is x
    for result in first[:2] + first[3:]:
        result[...] = 7
    second = jitted(x + 1)
    assert [float(get(result)[0]) for result in second] == [4, 0, 1, 1, 2]
    assert float(first[0][0]) == 7


def test_results_that_share_memory_still_do():
    weights = fg.zeros(4)

    @fg.jit
    def f(x):
        y = x * 2
        return y, y[1:], x[:2], weights.detach()

    for _ in range(2):
        x = fg.ones(3)
        y, tail, head, alias = f(x)
        tail += 1
        head += 1
        alias += 1
        assert tail.base is y
        assert head.base is x
        assert_equal(y, [2.0, 3.0, 3.0])
        assert_equal(x, [2.0, 2.0, 1.0])
    assert (y.inplace_version, x.inplace_version, weights.inplace_version) == (1, 1, 2)
    assert_replayed(f, x)


def test_a_tracked_argument_or_result_stays_differentiable():
    w = fg.tensor([1.0, 2.0], requires_grad=True)
    jitted = fg.jit(lambda x: (x * x * w).sum())
    for _ in range(2):
        x, w.grad = fg.tensor([3.0, 4.0], requires_grad=True), None
        jitted(x).backward()
        jitted(x * 1).backward()
        assert_equal(x.grad, [12.0, 32.0])
        assert_equal(w.grad, [18.0, 32.0])
        assert_equal(fg.grad(jitted)(np.ones(2)), [2.0, 4.0])
    with fg.no_grad():
        assert not jitted(fg.ones(2)).requires_grad
        assert_replayed(jitted, fg.ones(2))


def test_gradients_add_up_across_calls():
    w = fg.tensor([1.0, 2.0], requires_grad=True)

    @fg.jit
    def f(x):
        loss = (w * x).sum()
        loss.backward()
        return loss

    f(np.ones(2))
    held = w.grad
    for _ in range(3):
        loss = f(np.arange(2.0))
    assert w.grad is held
    assert_equal(held, [1.0, 4.0])
    assert (held.inplace_version, float(loss), loss.requires_grad) == (3, 2, True)
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


def test_a_leaf_argument_gets_its_gradient_and_a_step_by_hand():
    def f(w, x, rate):
        w.grad = None
        ((w * x) ** 2).sum().backward()
        w.data -= rate * w.grad

    (ours, theirs), jitted = (
        (fg.tensor([1.0, 2.0], requires_grad=True) for _ in range(2)),
        fg.jit(f),
    )
    for rate in 0.1, 0.2, 0.05:
        jitted(ours, np.ones(2), rate)
        f(theirs, np.ones(2), rate)
    assert_alike((ours, ours.grad), (theirs, theirs.grad))
    assert_replayed(jitted, ours, np.ones(2), 0.1)


def test_an_untracked_argument_shows_the_gradient_that_it_was_given():
    x, jitted = fg.ones(2), fg.jit(lambda x: x * 1 if x.grad is None else x * x.grad)
    for x.grad in None, np.full(2, 3.0), np.full(2, 4.0):
        assert_equal(jitted(x), x if x.grad is None else x.grad)


def loss(x):
    return np.sum(np.sin(x) * x[::-1] ** 2)


@pytest.mark.parametrize(
    "f",
    [fg.grad(loss), fg.hessian(loss), fg.jacobian(np.cumsum), lambda x: fg.hvp(loss)(x, x)],
    ids=["grad", "hessian", "jacobian", "hvp"],
)
def test_grad_and_its_family(rng, f):
    jitted = fg.jit(f)
    for x in rng.normal(size=(2, 3)):
        assert_alike(jitted(x), f(x))
    assert_replayed(jitted, x)


def test_jitted_functions_nest_and_may_be_methods():
    class Model:
        scale = 2.0

        @fg.jit
        def inner(self, x):
            return x * self.scale

    model = Model()
    outer = fg.jit(lambda x: model.inner(x) + 1)
    assert (outer(np.ones(1)), model.inner(np.ones(1))) == (3, 2)
    assert_replayed(model.inner, np.ones(1))
    model.scale = 5.0
    assert (outer(np.ones(1)), model.inner(np.ones(1))) == (6, 5)


def test_custom_vjp_and_what_has_no_compiled_form_are_replayed_as_calls(rng):
    expm = fg.custom_vjp(
        scipy.linalg.expm, lambda g, out, a: scipy.linalg.expm_frechet(a.T, g, compute_expm=False)
    )

    def f(a):
        return fg.value_and_grad(lambda a: np.sort(expm(a)).sum(0)[0])(a), np.fft.rfft(a).real

    jitted = fg.jit(f)
    for a in rng.normal(size=(2, 3, 3)):
        assert_alike(jitted(a), f(a))
    assert_replayed(jitted, a)


@pytest.mark.own_process
@pytest.mark.parametrize("differentiated", [False, True])
def test_many_rows_are_picked_and_added_by_indices_that_change(rng, differentiated):
    def f(table, senders, receivers):
        total = np.zeros_like(table)
        np.add.at(total, receivers, table[senders] ** 2)
        return (total * table).sum()

    f = fg.value_and_grad(f) if differentiated else f
    jitted = fg.jit(f)
    for least in 0, -50, 10:
        args = rng.normal(size=(50, 3)), *rng.integers(least, 50, (2, 20, 30), np.int8)
        assert_alike(jitted(*args), f(*args))
    assert_replayed(jitted, *args)
    for index, bad in (args[1], 50), (args[1], -51), (args[2], 50):
        index[7, 7] = bad
        with raises_by_next_download(IndexError, "out of bounds"):
            jitted(*args)
        index[7, 7] = 0
    assert_alike(jitted(*args), f(*args))


def test_a_ufunc_is_not_taken_for_its_namesake():
    @numba.vectorize(["float64(float64)"])
    def square(x):
        return x + 1

    assert fg.jit(lambda x: square(x))(np.array([3.0])) == 4


# Threads and processes.


def robust(theta, table):
    return np.nansum(np.log1p((table - theta[:, None]) ** 2))


def test_results_have_the_same_bits_on_any_number_of_threads(rng):
    table = np.where(rng.random((300, 700)) < 0.3, np.nan, rng.normal(size=(300, 700)))
    theta, before, results = rng.normal(size=300), fg.get_num_threads(), []
    try:
        for count in 1, 2, 5:
            fg.set_num_threads(count)
            results.append(fg.jit(fg.value_and_grad(robust))(theta, table))
    finally:
        fg.set_num_threads(before)
    assert_alike(results[0], fg.value_and_grad(robust)(theta, table))
    for result in results[1:]:
        assert (result[0], result[1].tobytes()) == (results[0][0], results[0][1].tobytes())


@recorded
def test_what_another_thread_sets_during_a_recording_stays(monkeypatch):
    class Config:
        scale = 1.0

    def note(*args, original=Tape.note, **options):
        Config.scale = 5.0
        return original(*args, **options)

    monkeypatch.setattr(Tape, "note", note)
    assert (fg.jit(lambda x: x * Config.scale)(np.ones(1)), Config.scale) == (5, 5)


def test_calls_from_several_threads_are_safe():
    weights, failures = fg.tensor(np.arange(50.0)), []

    def f(x):
        return (weights * x).sum()

    shared = fg.jit(f)

    def work(number):
        try:
            for i in range(30):
                for function in f, shared, *[fg.jit(f)] * (i < 3):
                    assert_close(function(np.full(50, number + i * 1.0)), 1225.0 * (number + i))
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert not failures
    assert type(weights) is fg.Tensor


@fg.jit
def doubled(x):
    return x * 2


def test_it_pickles_and_keeps_its_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(fg.jit(loss)))(np.zeros(2)) == 0
    assert doubled.__name__ == "doubled"
    with pytest.raises(TypeError, match="takes a function"):
        fg.jit(3)


@recorded
def test_explain_lists_loops_and_calls_and_why_it_recorded_again():
    power = 2

    @fg.jit
    def f(x):
        return np.sort(np.exp(x) ** power)

    x = fg.ones(100)
    f(x)
    power = 3
    text = f.explain(x)
    assert "fused loops: 1\n  100: exp power; 1 stored" in text
    assert "sort: it has no compiled form" in text
    assert "recorded again because `power` has changed" in text


@pytest.mark.skipif(
    fg.get_backend() != "cpu" or np.isinf(products.LARGE), reason="Products have no kernel here."
)
@pytest.mark.parametrize("order", [90, 110])
def test_only_products_of_a_large_factorization_stay_with_blas(rng, order):
    def f(a, x, y):
        return np.cos(np.linalg.inv(a=a @ a.T + np.eye(order))) @ a, x @ y

    jitted = fg.jit(f)
    for _ in range(2):
        a, x, y = (rng.normal(size=shape) for shape in [(order, order), (301, 777), (777, 203)])
        dependent, unrelated = jitted(a, x, y)
        assert_close(dependent, f(a, x, y)[0], atol=1e-9)
        assert_equal(unrelated, fg.tensor(x) @ y)
    assert_replayed(jitted, a, x, y)
    text, by_blas = jitted.explain(a, x, y), order > 100
    assert f"matmul ({3 - by_blas} times)" in text
    assert ("matmul: it follows from a large factorisation" in text) == by_blas


@pytest.mark.own_process
def test_under_the_numpy_backend_the_function_simply_runs():
    code = """
        import fastgrad as fg
        calls = []
        f = fg.jit(calls.append)
        f(1), f(2)
        print(calls, f.explain(1))
    """
    assert run_python(code, FASTGRAD_BACKEND="numpy").startswith("[1, 2] append runs as it is")


def test_the_gradient_of_what_to_sparse_left_out_is_replayed():
    slopes = fg.jit(fg.grad(lambda x: (3 * x.to_sparse().to_dense()).sum()))
    for scale in (1.0, 2.0):
        assert_equal(slopes(x := scale * np.eye(2)), np.full((2, 2), 3.0))
    assert_replayed(slopes, x)
