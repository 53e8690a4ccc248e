"""Programs of native calls, against the same calls made from Python."""

import threading
import weakref

import numpy as np
import pytest

from fastgrad.kernels import cpu
from fastgrad.kernels.cpu.program import CAPTURABLE, Program
from fastgrad.kernels.expression import Function, as_expr, fence, trace, variable
from fastgrad.kernels.interface import Hidden, Norm, Patches, Slices
from tests.support import assert_equal, run_python

from . import operations

pytestmark = pytest.mark.own_process

MULTIPLY_ADD = trace(lambda a, b, c: fence(a * b) + c, "f8", "f8", "f8")
DOUBLE = trace(lambda x: x + x, "f8")
TABLE = np.array([[0, 1], [2, -1], [3, 4]], np.int32)
PATCHES = np.arange(0, 40, 2), np.arange(3), False, (1, 1)


def all_of(x):
    return Slices(x, Hidden.NOTHING, 1)


# A kernel's name, the shapes of float64 arrays of which the last is written, and its arguments.
CALLS = [
    ("fused_loop", [(99, 900), 900], lambda x, y: (DOUBLE, [x], [np.broadcast_to(y, x.shape)])),
    ("fused_loop", [(9, 9), (9, 9)], lambda x, y: (DOUBLE, [x[:0:-1, 2:]], [y[1:, 1:-1]])),
    ("matmul", [(1, 90, 70), (1, 70, 80), (1, 90, 80)], lambda a, b, c: (a, b, None, c)),
    ("matvec", [(9, 700), 700, 9], lambda *arrays: arrays),
    ("matvec", [(700, 19), 700, 19], lambda a, v, out: (a.T, v, out)),
    ("outer", [(3, 4), (3, 5), (3, 4, 5)], lambda *arrays: arrays),
    ("convolve", [45, (3, 5), (1, 20, 5)], lambda x, w, y: (Patches(x, *PATCHES), w, None, 3, y)),
    ("window_sum", [(2, 5, 3), (2, 3, 3)], lambda x, y: (x, TABLE, None, y)),
    ("window_max", [(2, 5, 3), (2, 3, 3)], lambda x, y: (x, TABLE, np.empty(y.shape, "i4"), y)),
    ("reduce", [(3, 50), 3], lambda x, y: ("sum", all_of(x), y, None, np.float64(0), 0)),
    ("reduce", [(2, 99_000), 2], lambda x, y: ("sum", all_of(x), y, None, np.float64(0), 0)),
    ("reduce_gradient", [(3, 50), 3, (3, 50)], lambda x, g, y: ("max", all_of(x), g, y, 0)),
    ("softmax", [(2, 99_000)] * 2, lambda x, y: (all_of(x), y, False, 0)),
    ("softmax_gradient", [(3, 50)] * 3, lambda x, g, y: (all_of(x), g, y, False)),
    (
        "select",
        [(3, 50)] * 2,
        lambda x, y: (Slices(x.view("u8"), np.eye(3, 50) > 0, 1), y.view("u8"), np.uint64(2**63)),
    ),
    ("standardize", [(3, 1, 8), 8, 8, (3, 1, 8)], lambda *x: (Norm(1, 1e-5, True), *x)),
    (
        "standardize_gradient",
        [(3, 1, 8), 8, (3, 1, 8), (2, 1, 8), (3, 1, 8)],
        lambda *x: (Norm(1, 1e-5, True), *x[:3], 3, *x[3:]),
    ),
    ("cumsum", [(2, 9000, 1)] * 2, lambda x, y: (x, True, y)),
    ("take", [(4, 21), (3, 21)], lambda x, y: (x.view("u8"), np.array([3, 0, 3]), y.view("u8"))),
    ("dropout", [99, 99], lambda x, y: (x, 2**63 + 5, 2**62, 1.5, y)),
]


def new_program(registers=8):
    return Program(np.zeros(registers, np.int64))


def test_each_capturable_kernel_has_a_call_here():
    assert {name for name, *_ in CALLS} == CAPTURABLE


@pytest.mark.parametrize(("name", "shapes", "arguments"), CALLS, ids=[row[0] for row in CALLS])
def test_a_captured_kernel_runs_on_other_arrays_again_and_again(rng, name, shapes, arguments):
    def call(arrays):
        getattr(cpu, name)(*arguments(*arrays))

    program, standins = new_program(), [np.full(shape, 5.0) for shape in shapes]
    program.launch(lambda: call(standins), dict(enumerate(standins, 1)))  # noqa: F821
    assert all((x == 5).all() for x in standins)
    alive = list(map(weakref.ref, standins))
    del standins
    assert not any(x() is not None for x in alive)
    for shift in range(3):  # Each is aligned in another way.
        arrays = [
            rng.normal(size=np.prod(shape) + shift)[shift:].reshape(shape) for shape in shapes
        ]
        call(wanted := [x.copy() for x in arrays])
        assert program.run([None, *arrays]) == -1
        for array, expected in zip(arrays, wanted, strict=True):
            assert_equal(array, expected)


def test_only_this_threads_launches_are_captured_and_a_failure_ends_that():
    x, y, z = np.ones(5), np.zeros(5), np.zeros(5)

    def call():
        other = threading.Thread(target=cpu.fused_loop, args=(DOUBLE, [x], [y]))
        other.start()
        other.join()
        raise KeyError

    with pytest.raises(KeyError):
        new_program().launch(call, {})
    cpu.fused_loop(DOUBLE, [y], [z])
    assert_equal(z, np.full(5, 4))


def test_an_argument_across_the_end_of_a_standin_is_refused():
    x = np.ones(8)
    with pytest.raises(ValueError, match="within one stand-in"):
        new_program().launch(lambda: cpu.fused_loop(DOUBLE, [x], [x]), {0: x[:4]})


def test_steps_run_in_order_between_loads_and_stores(rng):
    registers, x, out = np.zeros(8, np.uint64), rng.normal(size=3), np.zeros(2)
    first, second = Program(registers), Program(registers)
    first.loads("f8", [0, 2, 0, 1, 2, 8, 2, 2, 16])
    first.steps(MULTIPLY_ADD, np.array([[3, 0, 1, 2], [3, 3, 3, 0]], np.int32))
    first.steps(Function((), (as_expr(0.25, "f8"),)), [4])
    second.steps(MULTIPLY_ADD, [5, 3, 4, 1])
    assert first.run([None, None, x]) == second.run([]) == -1
    second.stores("f8", np.array([[3, 0, 0], [5, 0, -8]]))
    assert second.run([out[1:]]) == -1
    third = (x[0] * x[1] + x[2]) ** 2 + x[0]
    assert_equal(out, [third * 0.25 + x[1], third])


@pytest.mark.parametrize("dtype", operations.DTYPES)
@pytest.mark.thorough
def test_what_can_be_rendered_has_numpys_values_as_steps(dtype):
    function, inputs = operations.everything(dtype), operations.edges(dtype)
    # Compiling is quicker for all at once, so one more input chooses among those of a dtype.
    count, results = len(inputs[0]), [np.zeros(len(inputs[0]), x.dtype) for x in function.outputs]
    program, choice = new_program(), variable("i8")
    for kind in {node.dtype for node in function.outputs}:
        numbers = [k for k, node in enumerate(function.outputs) if node.dtype == kind]
        chosen = function.outputs[numbers[0]]
        for k in numbers[1:]:
            chosen = np.where(choice == k, function.outputs[k], chosen)
        step = Function((*function.inputs, choice), (chosen,))
        for k, i in np.ndindex(len(numbers), count):
            program.loads(dtype, [0, 0, i * inputs[0].itemsize, 1, 1, i * inputs[0].itemsize])
            program.loads("i8", [2, 2, 8 * numbers[k]])
            program.steps(step, [3, 0, 1, 2])
            program.stores(kind, [3, 3 + numbers[k], i * kind.itemsize])
    assert program.run([*inputs, np.arange(len(results)), *results]) == -1
    operations.assert_numpys(function, inputs, results, as_scalars=True)


def test_the_first_check_that_fails_stops_the_program():
    program, out = new_program(), np.zeros(1, bool)
    program.loads(bool, [0, 0, 0, 1, 0, 1])
    program.checks([0, 10, 1, 0])
    program.same(1, 4, np.array([1.5, np.nan], "f4"), 12)
    program.stores(bool, [0, 2, 0])
    right, wrong = np.array([[9, 1.5, np.nan], [9, 1.5, 0]], "f4")
    for flags, values, number in [([0, 0], right, 10), ([1, 0], right, 0), ([1, 1], wrong, 12)]:
        assert program.run([np.array(flags, bool), values, out]) == number
        assert not out[0]
    assert program.run([np.array([2, 128], "u1").view(bool), right, out]) == -1
    assert out.view("u1")[0] == 1


@pytest.mark.parametrize(
    "memory", [[None], [None, None], [None, np.float64(1)], (None, np.ones(1))]
)
def test_a_slot_without_an_array_is_refused(memory):
    program = new_program()
    program.loads("f8", [0, 1, 0])
    with pytest.raises(TypeError, match="program"):
        program.run(memory)


def test_threads_follow_the_limit_of_the_moment_and_start_again_after_a_fork():
    code = """
        import os, threading, numpy as np, fastgrad as fg
        from tests.kernels.test_program import DOUBLE, cpu, new_program

        def threads_after_a_run():
            before = x[-1]
            assert program.run([x]) == -1 and (x == 2 * before).all()
            return threading.active_count()

        fg.set_num_threads(1)
        program, x = new_program(), np.ones(1 << 20)
        program.launch(lambda: cpu.fused_loop(DOUBLE, [x], [x]), {0: x})
        counts = [threads_after_a_run()]
        fg.set_num_threads(3)
        counts.append(threads_after_a_run())
        if not os.fork():
            os._exit(threads_after_a_run())
        print(*counts, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code, FASTGRAD_NUM_THREADS=4) == "1 3 3"


def test_bounds_are_checked_where_the_arrays_now_are():
    code = """
        import numpy as np, pytest
        from tests.kernels import test_loop
        from tests.kernels.test_program import cpu, new_program

        rng = np.random.default_rng(0)
        test_loop.test_totals_and_sums_of_rows_and_columns(rng, (70, 2100), "f4")
        test_loop.test_any_strides_and_nothing_written_between_the_entries(rng, (3, 2, 9, 300))
        program, x, rows = new_program(), np.zeros((5, 1)), np.zeros(1, int)
        program.launch(lambda: cpu.take(x, rows, np.zeros((1, 1))), {0: x, 1: rows})
        assert program.run([x.copy(), rows + 4]) == -1
        with pytest.raises(IndexError, match="out of bounds"):
            program.run([x.copy(), rows + 5])
        print("checked")
    """
    assert run_python(code, NUMBA_BOUNDSCHECK=1) == "checked"
