"""Turns the calls that have such a form into loops, and leaves the others as they were."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device.choice import get_backend, reference_kernels
from fastgrad.backend.launch import products
from fastgrad.backend.layout.memory import dense_strides
from fastgrad.jit.passes.factorizations import MOST, factorization
from fastgrad.jit.passes.loops import FEW, FEW_TERMS, Loops, Unsupported, same
from fastgrad.jit.steps import CHECKS, Buffers, Call, Check, Kernel, Loop, Ref, Step
from fastgrad.jit.templates import leaves, mapped, refs_in
from fastgrad.kernels.interface import Slices
from fastgrad.ops.indexing import Selection

Rule = Callable[..., Any]

_BOOL, _INT, _WIDE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
_RULES: dict[str, Rule] = {}
_LAPACK = {"cholesky", "cond", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq"}
_LAPACK |= {"matrix_rank", "pinv", "qr", "slogdet", "solve", "svd", "svdvals"}
_THREADED = 100  # The order from which OpenBLAS shares a factorisation among its threads.


def lower(calls: Sequence[Call], buffers: Buffers) -> list[Step]:
    """Return steps that do what `calls` do."""
    loops, wants_device = Loops(buffers), get_backend() == "cuda"
    for call in calls:
        start = len(loops.steps)
        is_ufunc = type(call.function) is np.ufunc and call.name == call.function.__name__
        rule = _RULES.get(call.name, _ufunc if is_ufunc else None)
        on_device = any(buffer >= 0 and buffers[buffer].on_device for buffer in call.writes)
        try:
            if rule is None or not call.args or on_device != wants_device:
                raise Unsupported
            rule(loops, call, *call.args, **call.kwargs)
        except Unsupported as reason:
            loops.steps[start:] = [call._replace(reason=str(reason))]
        if _wakes_blas(call) or not loops.from_lapack.isdisjoint(call.reads):
            loops.from_lapack.update(buffer for buffer in call.writes if buffer >= 0)
    return loops.steps


def _wakes_blas(call: Call) -> bool:
    if (call.name or getattr(call.function, "__name__", "")) not in _LAPACK:
        return False
    arrays = refs_in((call.args, call.kwargs))
    return any(len(a.shape) > 1 and min(a.shape[-2:]) >= _THREADED for a in arrays)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Register how calls are lowered. A rule's last parameters catch what it does not support."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise Unsupported


def _kind_of(operand: Any) -> Any:
    """Return a dtype, or the type of a Python number, as `resolve_dtypes` takes them."""
    if type(operand) is Ref and operand.kind == "number":
        return float if operand.dtype.kind == "f" else int
    if type(operand) in (int, float):
        return type(operand)
    _require(type(operand) in (Ref, bool) or isinstance(operand, np.generic))
    return _BOOL if type(operand) is bool else operand.dtype


# Elementwise calls.


@functools.cache
def _dtypes(ufunc: np.ufunc, *kinds: Any) -> Any:
    return ufunc.resolve_dtypes((*kinds, None))[:-1]


def _ufunc(loops: Loops, call: Call, *operands: Any, out: Any = None, **others: Any) -> None:
    ufunc: Any = call.function
    dtype = others.pop("dtype", None)
    _require(ufunc.nout == 1 and not ufunc.signature and not others)
    dtypes = _dtypes(ufunc, *map(_kind_of, operands))
    if dtype is not None:
        _require(np.dtype(dtype).kind == dtypes[0].kind == "f")
        dtypes = [np.dtype(dtype)] * len(dtypes)
    _require(len(set(dtypes)) == 1)
    loops.map(ufunc, out[0] if out else call.result, *operands, dtypes=dtypes)


@_rule("assign")
def _assign(loops: Loops, call: Call, target: Ref, _: Any, source: Any) -> None:
    loops.map(same, target, source, dtypes=[target.dtype])


@_rule("where")
def _where(loops: Loops, call: Call, *operands: Any) -> None:
    _require(len(operands) == 3)
    loops.map(np.where, call.result, *operands, dtypes=[_BOOL, *[call.result.dtype] * 2])


def _clipped(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


@_rule("clip")
def _clip(loops: Loops, call: Call, *operands: Any, **others: Any) -> None:
    _require(len(operands) == 3 and not others)
    loops.map(_clipped, call.result, *operands, dtypes=[call.result.dtype] * 3)


@_rule("expect")
def _expect(loops: Loops, call: Call, values: Ref, expected: Ref, cause: str) -> None:
    _require(values.size == 1 and values.dtype.kind in "biu")
    ok = loops.map(np.equal, loops.temporary(values, _BOOL), values, expected)
    loops.steps.append(Check(ok.laid_out((), ()), cause))


# Sums.


def _aligned(result: Ref, shape: Sequence[int], axes: Sequence[int]) -> Ref:
    """Return the result of a reduction with its reduced axes kept."""
    own = iter([s for n, s in zip(result.shape, result.strides, strict=True) if n > 1])
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    return result.laid_out(kept, tuple(next(own) if n > 1 else 0 for n in kept))


@_rule("sum", "mean", "any", "all", "count_nonzero", "max", "min")
def _reduction(
    loops: Loops, call: Call, x: Any, axis: Any = None, dtype: Any = None, *more: Any, **others: Any
) -> None:
    name = call.name
    _require(type(x) is Ref and x.size and not more and others.keys() <= {"keepdims"})
    _require(type(call.result) is Ref and not refs_in(axis))
    axes = normalize_axis_tuple(range(len(x.shape)) if axis is None else axis, len(x.shape))
    out = _aligned(call.result, x.shape, axes)
    if name in ("max", "min"):
        _require(x.size <= FEW and out.size == 1 and not loops.buffers[x.buffer].on_device)
        first, *rest = x.entries()
        loops.map(same, out, first)
        for entry in rest:
            loops.map(np.maximum if name == "max" else np.minimum, out, out, entry)
    elif name in ("any", "all"):
        formula, test = (same, np.not_equal) if name == "any" else (np.invert, np.equal)
        count = loops.sum(formula, loops.temporary(out, _INT), x, dtypes=[_BOOL])
        loops.map(test, out, count, 0, dtypes=[_INT] * 2)
    else:
        _require(out.dtype.kind == "f" or (out.dtype == _INT and name != "mean"))
        taken = _BOOL if name == "count_nonzero" else out.dtype
        total = loops.temporary(out, _WIDE if out.dtype.kind == "f" else _INT)
        loops.sum(same, total, x, dtypes=[taken])
        if name == "mean":
            loops.map(np.divide, out, total, x.size // out.size, dtypes=[_WIDE] * 2)
        else:
            loops.map(same, out, total)


def _is_number(x: Any) -> Any:
    return x == x


def _unless_empty(count: Any, value: Any, fill: Any) -> Any:
    return np.where(count > 0, value, fill)


@_rule("kernel reduce")
def _masked_sum(loops: Loops, call: Call, statistic: str, source: Any, *rest: Any) -> None:
    _require(statistic in ("sum", "mean", "sum_squares") and type(source) is Slices)
    (values, mask, kept), (flat, counts, fill, ddof) = source, rest
    _require(not ddof and (flat.dtype.kind == "f" or values.dtype.kind != "u"))
    shape = values.shape[:kept] + (1,) * (len(values.shape) - kept)
    out = flat.laid_out(shape, dense_strides(shape, flat.dtype.itemsize))
    total = loops.temporary(out, wide := _WIDE if out.dtype.kind == "f" else _INT)
    count = loops.temporary(out, _INT)
    if mask is Hidden.NAN:
        mask = loops.map(_is_number, _like(loops, values, _BOOL), values)
    if statistic == "sum_squares":
        values = loops.map(np.square, _like(loops, values, wide), values, dtypes=[wide])
    if mask is Hidden.NOTHING:
        loops.sum(same, total, values)
        loops.map(same, count, values.size // out.size, dtypes=[_INT])
    else:
        loops.sum(np.where, total, mask, values, 0, dtypes=[_BOOL, values.dtype, values.dtype])
        loops.sum(same, count, mask.broadcast(values.shape))
    if statistic == "mean":
        loops.map(np.divide, total, total, count, dtypes=[_WIDE] * 2)
    if statistic != "mean" and fill == 0:
        loops.map(same, out, total)
    else:
        loops.map(_unless_empty, out, count, total, fill, dtypes=[_INT, wide, wide])
    if counts is not None:
        loops.map(same, counts.laid_out(shape, count.strides), count)


def _like(loops: Loops, model: Ref, dtype: np.dtype[Any]) -> Ref:
    """Return a temporary in the memory order of `model`."""
    order = sorted(range(len(model.shape)), key=lambda axis: -abs(model.strides[axis]))
    stored = loops.temporary(model, dtype, model.transposed(order).shape)
    return stored.transposed(sorted(range(len(order)), key=order.__getitem__))


# Products.


def _with_axis(ref: Ref, axis: int) -> Ref:
    at = len(ref.shape) + 1 + axis
    shape, strides = ref.shape, ref.strides
    return ref.laid_out((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))


@_rule("matmul", "dot")
def _matmul(loops: Loops, call: Call, a: Any, b: Any, *more: Any, **others: Any) -> None:
    out = call.result
    _require(type(a) is type(b) is Ref and not (more or others) and out.dtype.char in "fd")
    _require(a.shape and b.shape and (call.name == "matmul" or len(b.shape) < 3))
    if len(b.shape) == 1:
        b, out = _with_axis(b, -1), _with_axis(out, -1)
    if len(a.shape) == 1:
        a, out = _with_axis(a, -2), _with_axis(out, -2)
    lengths, dtype = (*a.shape[-2:], b.shape[-1]), out.dtype
    is_few = out.size * lengths[1] <= FEW_TERMS and max(a.size, b.size, out.size) <= FEW
    if 1 in lengths or is_few:
        factors = _with_axis(a, -1), _with_axis(b, -3)
        loops.sum(np.multiply, _with_axis(out, -2), *factors, dtypes=[dtype] * 2)
        return
    _require(math.inf > products.LARGE and out.size and lengths[1] and len(out.shape) < 4)
    _require(not loops.buffers[out.buffer].on_device)
    # BLAS's threads spin long after a factorisation, and would take half of the cores from ours.
    # Other products stay ours, so that their bits do not come to depend on BLAS's threads.
    if math.prod(lengths) >= products.LARGE and not loops.from_lapack.isdisjoint(call.reads):
        raise Unsupported("it follows from a large factorisation, so BLAS's threads are awake")
    _require(out.strides == dense_strides(out.shape, dtype.itemsize))
    a, b = (x if x.dtype == dtype else loops.map(same, _like(loops, x, dtype), x) for x in (a, b))
    a, b, out = (x.broadcast((math.prod(out.shape[:-2]), *x.shape[-2:])) for x in (a, b, out))
    out = out._replace(strides=dense_strides(out.shape, dtype.itemsize))
    kernel, reads = Kernel(reference_kernels(), "matmul"), (a.buffer, b.buffer)
    loops.steps.append(
        Call(kernel, (a, b, None, out), {}, None, reads, call.writes, "kernel matmul")
    )


def _product(*factors: Any) -> Any:
    return functools.reduce(operator.mul, factors)


@_rule("einsum")
def _einsum(loops: Loops, call: Call, text: Any, *operands: Any, **others: Any) -> None:
    _require(
        type(text) is str and "->" in text and "." not in text and others.keys() <= {"optimize"}
    )
    _require(all(type(x) is Ref for x in operands) and call.result.dtype.char in "fd")
    *terms, result = text.replace(" ", "").replace("->", ",").split(",")
    labels = list(dict.fromkeys("".join((result, *terms))))

    def aligned(ref: Ref, own: str) -> Ref:
        _require(len(set(own)) == len(own))
        axes = dict(zip(own, zip(ref.shape, ref.strides, strict=True), strict=True))
        shape, strides = zip(*(axes.get(label, (1, 0)) for label in labels), strict=True)
        return ref.laid_out(shape, strides)

    _require(labels)
    out, factors = aligned(call.result, result), list(map(aligned, operands, terms))
    work = math.prod(np.broadcast_shapes(*(x.shape for x in factors)))
    _require(work <= max(FEW_TERMS, *(x.size for x in (out, *factors))))  # Else BLAS is quicker.
    loops.sum(_product, out, *factors, dtypes=[out.dtype] * len(factors))


# Small matrices.


@_rule("inv", "solve", "det", "slogdet", "cholesky")
def _factorize(loops: Loops, call: Call, *matrices: Any, **others: Any) -> None:
    _require(not others and all(type(x) is Ref and x.size for x in matrices))
    a, outs = matrices[0], refs_in(call.result)
    _require(
        len(a.shape) == 2 and a.shape[0] <= MOST and not loops.buffers[outs[0].buffer].on_device
    )
    _require(all(x.dtype == a.dtype and x.size <= MOST**2 and len(x.shape) < 3 for x in matrices))
    _require(a.dtype.char in "fd" and a.dtype.isnative)
    columns = sum(b.size for b in matrices[1:]) // a.shape[0]
    ok = loops.temporary(outs[0], _BOOL, ())
    inputs, outs = ([entry for x in refs for entry in x.entries()] for refs in (matrices, outs))
    function = factorization(call.name, a.shape[0], columns, a.dtype)
    loops.steps += Loop(function, inputs, [*outs, ok], ()), Check(ok, "a matrix is nearly singular")


# Calls that only move entries.


@_rule("concatenate", "stack")
def _join(loops: Loops, call: Call, parts: Any, axis: Any = 0, *more: Any, **others: Any) -> None:
    _require(type(parts) in (list, tuple) and type(axis) is int and not (more or others))
    _require(all(type(part) is Ref for part in parts))
    out, start = call.result, 0
    axis = normalize_axis_index(axis, len(out.shape))
    for part in parts:
        part = part if call.name == "concatenate" else _with_axis(part, axis - len(out.shape))
        if part.size:
            place = out.laid_out(part.shape, out.strides, start * out.strides[axis])
            loops.map(same, place, part, dtypes=[out.dtype])
        start += part.shape[axis]


def _numbered(sources: list[Any], leaf: Any) -> Any:
    """Return an array of the places in `sources` to which a leaf's entries are added."""
    _require(type(leaf) is not Ref or leaf.size <= FEW_TERMS)
    entries = leaf.entries() if type(leaf) is Ref else [leaf]
    sources += entries
    return np.arange(len(sources) - len(entries), len(sources)).reshape(getattr(leaf, "shape", ()))


@_rule("array", "column_stack", "diag", "hstack", "repeat", "roll", "take", "tile")
@_rule("tril", "triu", "vstack")
def _move(loops: Loops, call: Call, data: Any, *args: Any, **options: Any) -> None:
    """Find where each of a few entries comes from, by making the call on their numbers."""
    out, sources = call.result, [0]
    _require(type(out) is Ref and 0 < out.size <= FEW and not loops.buffers[out.buffer].on_device)
    args, options = mapped(loops.value_of, (args, options))
    numbers = mapped(functools.partial(_numbered, sources), data)
    moved = np.array(numbers) if call.name == "array" else call.function(numbers, *args, **options)
    _require("dtype" not in options)
    for place, number in zip(out.entries(), np.ravel(moved).tolist(), strict=True):
        loops.map(same, place, sources[number], dtypes=[out.dtype])


def _is_dense(ref: Ref) -> bool:
    return ref.strides == dense_strides(ref.shape, ref.dtype.itemsize)


def _picks_rows(table: Any, key: Any) -> bool:
    """Return whether a key is many integers, for the first axis of a host array."""
    if type(table) is not Ref or type(key) is not Ref or key.dtype.kind != "i":
        return False
    is_usual = table.dtype.char in "?bhilqBHILQefd" and table.dtype.isnative
    return is_usual and table.size > 0 and key.size > FEW and get_backend() == "cpu"


def _is_outside(index: Any, n: Any) -> Any:
    return (index < -n) | (index >= n)


def _wrapped(index: Any, n: Any) -> Any:
    return np.where(index < 0, index + n, index)


@_rule("getitem")
def _gather(loops: Loops, call: Call, table: Any, key: tuple[Any, ...]) -> None:
    if len(key) != 1 or not _picks_rows(table, index := key[0]):
        _move(loops, call, table, key)
        return
    _require(_is_dense(table) and _is_dense(out := call.result))
    n, both, itemsize = table.shape[0], [_INT] * 2, table.dtype.itemsize
    count = loops.temporary(out, _INT, (1,) * len(index.shape))
    loops.sum(_is_outside, count, index, n, dtypes=both)
    rows = loops.map(_wrapped, loops.temporary(index, _INT), index, n, dtypes=both)
    ok = loops.map(np.equal, loops.temporary(count, _BOOL), count, 0, dtypes=both)
    loops.steps.append(Check(ok.laid_out((), ()), "an index is out of range"))
    width, bits = table.size // n, np.dtype(f"u{itemsize}")
    source, target = (
        x.laid_out((x.size // width, width), (width * itemsize, itemsize))._replace(dtype=bits)
        for x in (table, out)
    )
    args = source, rows.laid_out((rows.size,), (_INT.itemsize,)), target
    kernel, reads = Kernel(reference_kernels(), "take"), (CHECKS, table.buffer, rows.buffer)
    loops.steps.append(Call(kernel, args, {}, None, reads, call.writes, "kernel take"))


def _add_rows(table: Array, index: Array, rows: Array) -> None:
    places = Selection((index,), table.shape)
    places.add(table, np.broadcast_to(rows, places.result_shape(table)))


@_rule("add.at")
def _add_at(loops: Loops, call: Call, table: Ref, key: Any, values: Any) -> None:
    """NumPy adds rows one entry at a time."""
    if not _picks_rows(table, key) or len(table.shape) < 2 or type(values) is not Ref:
        _scatter(loops, call, table, key, values)
        return
    _require(values.dtype == table.dtype and table.dtype.char in "fd")
    _require(table.buffer not in (key.buffer, values.buffer))
    _require(len(values.shape) < len(key.shape) + len(table.shape))
    loops.steps.append(call._replace(function=_add_rows))


@_rule("setitem")
def _scatter(loops: Loops, call: Call, target: Ref, key: Any, values: Any) -> None:
    places: list[Any] = []
    sources: list[Any] = []
    _require(len(leaves(values)) == 1 and not loops.buffers[target.buffer].on_device)
    _require(
        type(values) is not Ref or (values.buffer != target.buffer and values.dtype == target.dtype)
    )
    picked = _numbered(places, target)[mapped(loops.value_of, key)]
    _require(picked.size <= FEW and np.ndim(numbers := _numbered(sources, values)) <= picked.ndim)
    for place, source in np.broadcast(picked, numbers):
        operands = places[place], sources[source]
        if call.name == "setitem":
            loops.map(same, *operands, dtypes=[target.dtype])
        else:
            loops.map(np.add, places[place], *operands, dtypes=[target.dtype] * 2)
