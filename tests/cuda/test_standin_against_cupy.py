"""Holds the stand-in to the real package, as far as that runs with no device."""

import inspect
import operator
import weakref

import numpy as np
import pytest

from tests.edges import assert_agree, edge_operands

from . import real
from .standin import Hazard, allowed, cupy, device_answers, ufuncs
from .standin.modules import MODULES

DTYPES = [np.dtype(letter) for letter in "?bBhilLefd"]
# CuPy declares no signature for ndarray, so the view tests call it on both sides instead.
CONSTRUCTORS = ("cupy.RawKernel", "cupy.RawModule", "cupy.cuda.Device", "cupy.cuda.Event")


def public(namespace) -> list[str]:
    return [name for name in vars(namespace) if not name.startswith("_")]


def offered() -> dict[str, object]:
    """Every public name of the stand-in's modules and of their classes, by its path."""
    found = {
        f"{path}.{name}": getattr(module, name)
        for path, module in MODULES.items()
        for name in public(module)
        if name not in allowed.SHARED_WITH_NUMPY
    }
    classes = {path: value for path, value in found.items() if inspect.isclass(value)}
    classes["cupy.cuda.Stream"] = type(cupy.cuda.get_current_stream())
    classes["cupy.ufunc"] = type(cupy.add)
    for path, cls in classes.items():
        found |= {f"{path}.{name}": getattr(cls, name) for name in public(cls)}
    return found


def test_every_name_exists_in_cupy():
    assert [path for path in offered() if real.find(path) is None] == []
    assert all(real.find(f"cupy.{n}") is getattr(cupy, n) for n in allowed.SHARED_WITH_NUMPY)


def test_arrays_have_no_special_method_that_cupys_lack():
    assert set(dir(cupy.ndarray)) - set(dir(real.find("cupy.ndarray"))) == {"_host", "__weakref__"}
    assert cupy.ndarray.__array_priority__ == real.find("cupy.ndarray.__array_priority__")


def test_every_signature_fits_cupys():
    """A function from the table checks each call as it comes; the others are compared here."""
    misfits = []
    for path, value in offered().items():
        if not inspect.isfunction(value) and path not in CONSTRUCTORS:
            continue
        ours, theirs = inspect.signature(value).parameters, real.signature(path).parameters
        if list(ours) == ["args", "kwargs"]:
            continue
        positional = [name for name in ours if ours[name].kind != inspect.Parameter.KEYWORD_ONLY]
        if positional != list(theirs)[: len(positional)] or not set(ours) <= set(theirs):
            misfits.append(path)
    assert misfits == []


@pytest.mark.parametrize("name", sorted(set(allowed.UFUNCS) - {"matmul"}))
def test_ufuncs_give_the_dtypes_of_cupys_loops(name):
    ufunc = getattr(cupy, name)
    for dtype in DTYPES:
        try:
            result = ufunc(*[cupy.ones(1, dtype)] * ufunc.nin)
        except TypeError:
            continue  # to refuse more than CuPy does is safe
        first = result[0] if isinstance(result, tuple) else result
        assert first.dtype == ufuncs.loop_dtype(f"cupy.{name}", (dtype,) * ufunc.nin), dtype


def unbacked(real_cupy):
    """A real array over an address that is never read."""
    memory = real_cupy.cuda.UnownedMemory(1 << 20, 24 * 8, None, device_id=0)
    return real_cupy.ndarray((2, 3, 4), np.float64, real_cupy.cuda.MemoryPointer(memory, 0))


def on_both(code: str, describe, **names) -> tuple:
    """What `describe` says of the code's result, or its error, on the stand-in and on CuPy."""

    def outcome(xp, a):
        try:
            result = eval(code, {"np": np, "xp": xp, "a": a, **names})
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            return type(error)
        return describe(result, a)

    with real.active() as real_cupy:
        theirs = outcome(real_cupy, unbacked(real_cupy))
    return outcome(cupy, cupy.zeros((2, 3, 4))), theirs


def layout(view, a) -> dict:
    # The two libraries differ on strides and offsets that never lead to another element.
    strides = [step for step, length in zip(view.strides, view.shape, strict=True) if length > 1]
    return {
        "shape": view.shape,
        "dtype": view.dtype,
        "place": (strides, view.data.ptr - a.data.ptr) if view.size else None,
        "contiguous": (view.flags.c_contiguous, view.flags.f_contiguous),
        "identity": (view is a, view.base is a, view.base is None, weakref.ref(view)() is view),
    }


@pytest.mark.parametrize(
    "code",
    [
        *("a[1]", "a[1, 2, 3]", "a[...]", "a[()]", "a[None, :, None]", "a[::-1, ::2, 3:0:-2]"),
        *("a[:, 1:1]", "a[:, 5:]", "a[np.int64(1)][1:][..., -1]", "list(a)[1]", "a.T", "a.mT"),
        *("a.transpose(1, 0, 2)", "np.transpose(a, (2, 0, 1))", "np.swapaxes(a, 0, 0)"),
        *("np.moveaxis(a, 0, 2)", "np.flip(a, 1)", "np.flip(a)", "np.flip(a[0, 0, 0])"),
        *(
            "a.reshape(2, 3, 4)",
            "np.reshape(a, shape=(4, -1))",
            "a.T.reshape(2, 2, 3, 2)",
            "a.ravel()",
        ),
        *("a[0, 0, ::2].reshape(-1)", "a.T.ravel('F')", "a.squeeze()", "np.squeeze(a[:1], 0)"),
        *("np.expand_dims(a, (0, 2))", "a.diagonal(1, 1, 2)", "np.diagonal(a, -1, 0, 1)"),
        *("np.broadcast_to(a[:, :1], (5, 2, 3, 4))", "np.broadcast_to(a, a.shape)", "a.conj()"),
        *("a.view()", "a.view(np.int32)", "a.astype(float, copy=False)", "np.split(a, 2, 2)[1]"),
        *("xp.ascontiguousarray(a)", "xp.ascontiguousarray(a[0, 0, 0])"),
        "xp.lib.stride_tricks.as_strided(a[1], (3, 2), (8, 8))",
        "xp.ndarray((3, 5), a.dtype, a.data + 64, (-16, 0))",
        "xp.ndarray(shape=(4, 6), dtype='f8', memptr=a.data, order='F')[1]",
    ],
)
def test_views_match(code):
    ours, theirs = on_both(code, layout)
    assert isinstance(theirs, dict)
    assert ours == theirs


@pytest.mark.parametrize(
    "code",
    [
        *("a[2]", "a[0, 0, 0, 0]", "a.reshape(5)", "a.squeeze(0)", "len(a[0, 0, 0])", "hash(a)"),
        *("np.asarray(a)", "[1, 2][a[0, 0, 0]]", "np.add(a, a, where=True)", "np.insert(a, 0, 1)"),
        *("np.add(a, a, order='C')", "np.maximum.reduce(a)"),
        *("np.clip(a, min=0)", "a.astype('f4', casting='unsafe')", "a.fill(a)"),
        "a.set(np.ones((2, 3, 4), 'f4'))",
        "xp.ndarray((3,), strides=(-8,))",
    ],
)
def test_errors_match(code):
    ours, theirs = on_both(code, lambda result, a: None)
    assert theirs is not None
    assert ours is theirs


class HasPriority:
    __array_priority__ = 200

    def __radd__(self, other):
        return "reflected"

    __gt__ = __rmatmul__ = __radd__


class DeclinesUfuncs(HasPriority):
    __array_priority__ = 0
    __array_ufunc__ = None


class Overrides(HasPriority):
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return ufunc, method

    def __array_function__(self, function, types, args, kwargs):
        return function


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        *[
            (code, kind)
            for code in ("a + other", "a < other", "a @ other")
            for kind in (HasPriority, DeclinesUfuncs, Overrides)
        ],
        ("np.add(a, other)", Overrides),
        ("np.exp(a, out=(other,))", Overrides),
        ("np.where(a, a, other)", Overrides),
    ],
)
def test_other_array_types_get_their_turn_alike(code, kind):
    ours, theirs = on_both(code, lambda result, a: result, other=kind())
    assert ours == theirs


def test_an_in_place_operator_gives_no_turn():
    with pytest.raises(TypeError, match="Unsupported type"):
        operator.iadd(cupy.zeros(1), Overrides())


class OffersArray(Overrides):
    def __cupy_get_ndarray__(self):
        raise IndexError  # which `on_both` reports, before CuPy goes on to need a device


class OverridesKernels(Overrides):
    def __cupy_override_elementwise_kernel__(self, kernel, *args, **kwargs):
        return len(args), kwargs


@pytest.mark.parametrize(
    ("code", "kind", "outcome"),
    [
        ("xp.asarray(other)", OffersArray, IndexError),
        ("a[other]", OffersArray, IndexError),
        ("operator.setitem(a, 0, other)", OffersArray, IndexError),
        ("a @ other", OffersArray, TypeError),
        ("operator.isub(a, other)", OverridesKernels, (3, {})),
        ("xp.exp(other)", OverridesKernels, (1, {})),
        ("xp.matmul(a, other)", OverridesKernels, TypeError),
        ("a + other", OverridesKernels, (np.add, "__call__")),
        ("a @ other", OverridesKernels, (np.matmul, "__call__")),
    ],
)
def test_cupys_own_protocols_apply_alike(code, kind, outcome):
    assert (
        on_both(code, lambda result, a: result, other=kind(), operator=operator) == (outcome,) * 2
    )


def test_ufuncs_take_an_offered_array_and_give_its_owner_no_turn():
    other, a = OffersArray(), cupy.ones(2)
    other.__cupy_get_ndarray__ = lambda: cupy.full(2, 3.0)
    a -= other
    assert (a + other).tolist() == np.add(a, other).tolist() == [1, 1]
    # Without a device, real CuPy gets as far as asking for one.
    with real.active() as real_cupy, pytest.raises((IndexError, RuntimeError)):
        unbacked(real_cupy) + OffersArray()


def test_device_answers_agrees_with_cupy():
    with real.active() as real_cupy:
        try:
            count = real_cupy.cuda.runtime.getDeviceCount()
        except real_cupy.cuda.runtime.CUDARuntimeError:
            count = 0
    assert device_answers() == (count > 0)


@pytest.mark.skipif(not device_answers(), reason="CuPy computes only on a device")
@pytest.mark.parametrize("dtype", ["i8", "f4", "f8"])
@pytest.mark.parametrize("name", sorted(set(allowed.UFUNCS) - {"matmul", "frexp", "ldexp", "modf"}))
def test_ufuncs_give_cupys_values(name, dtype):
    ours = getattr(cupy, name)
    operands = [x[abs(x) < 64] if dtype == "i8" else x for x in edge_operands(dtype)]
    operands = [x.ravel() for x in np.meshgrid(*operands * ours.nin)]
    if dtype == "i8" and name in ("power", "reciprocal", "left_shift", "right_shift"):
        operands = [x[operands[-1] > 0] for x in operands]
    try:
        expected = ours(*map(cupy.array, operands)).get()
    except (TypeError, Hazard):
        return  # To refuse more than CuPy does is safe.
    with real.active() as real_cupy:
        found = getattr(real_cupy, name)(*map(real_cupy.asarray, operands)).get()
    assert_agree(found, expected)
