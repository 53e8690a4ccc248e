"""How a kernel reaches `numba.njit`. This is the only file that uses Numba's private parts.

A kernel is a Python function that is traced: it runs once, on `Value` and `Pointer` objects whose
operators emit LLVM instructions. Those become one Numba intrinsic, which a two-line `njit` function
calls. Masked kernels have hundreds of variants, and compile several times faster this way than as
ordinary jitted functions.
"""

import contextlib
import functools
import hashlib
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import cgutils, serialize
from numba.core.caching import FunctionCache
from numba.extending import NativeValue, intrinsic, models, register_model, unbox
from numpy.lib.array_utils import byte_bounds

from .. import locks, threads
from ..interface import Array
from ..interface import address as address_of
from . import cache, team
from .chunks import SHARE_WORDS, SHARES
from .control import Local, either, function_of_words, span, when
from .memory import Pointer, words_at
from .values import WORD, Value, current, larger, smaller, where

_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX"
_ARGS, _SHARES, _STRAYED = range(3)  # The first words of a job's frame. Its counters follow.
_ASK = -1
OUT_OF_BOUNDS = "A kernel went out of bounds."


def launch(body: Callable[..., None], form: tuple[Hashable, ...], workers: int, *args: Any) -> None:
    """Run `body(*form, ticket, *args)` on up to `workers` threads.

    `form` holds compile-time constants, and its repr must identify them. `body` is compiled for
    each `form` and each set of types in `args`. It sees an array of any strides as a `Pointer`, a
    number as a `Value`, and None as None. `ticket` is what threads claim chunks with.
    """
    run(compiled(body, form, args), workers, args)


def compiled(body: Callable[..., None], form: tuple[Hashable, ...], args: tuple[Any, ...]) -> Any:
    """Return the kernel for arguments of these types, to `run` as often as wanted."""
    kinds: list[Any] = [arg.dtype if isinstance(arg, np.ndarray) else type(arg) for arg in args]
    return _compiled(body, form, *kinds)


def run(kernel: Any, workers: int, args: tuple[Any, ...]) -> None:
    """Run a `compiled` kernel on up to `workers` threads, this one included."""
    if _caller.launches is not None:
        _caller.launches.append(_described(kernel, min(workers, team.MOST), args))
        return
    if workers > 1 and (workers := min(workers, team.MOST)) > team.size:
        start_team(workers)
    kernel(team.ADDRESS, workers, args)


def scratch(nbytes: int) -> Array:
    """Return at least this much memory, which is the caller's own until it asks again."""
    if len(_caller.room) < nbytes:
        _caller.room = np.empty(nbytes, np.uint8)
    return _caller.room


class Launch(NamedTuple):
    """A launch that has not run, as `run_job` takes it."""

    job: int
    workers: int
    words: list[int]
    arrays: dict[int, Array]  # By the first of their words, which are addresses.


class _Caller(threading.local):
    launches: list[Launch] | None = None
    room: Array = np.empty(0, np.uint8)


_caller = _Caller()


class Capture:
    """Takes down launches to run later. They share scratch memory, but not with any thread."""

    _room = _Caller.room

    def launches_of(self, call: Callable[[], object]) -> list[Launch]:
        """Return what `call()` launches from this thread, planned for the most threads."""
        before, launches = (_caller.launches, _caller.room), list[Launch]()
        try:
            _caller.launches, _caller.room = launches, self._room
            with threads.planning_ahead():
                call()
        finally:
            self._room, (_caller.launches, _caller.room) = _caller.room, before
        return launches


def _described(kernel: Any, workers: int, args: tuple[Any, ...]) -> Launch:
    job, words, arrays = np.zeros(1, np.int64), list[int](), {}
    kernel(address_of(job), _ASK, args)
    for arg in args:
        if isinstance(arg, np.ndarray):
            arrays[len(words)], first = arg, address_of(arg)
            words += first, *(byte_bounds(arg) if arg.size else (first, first))
        else:
            raw = np.array(0 if arg is None else arg, int if arg is None else type(arg)).tobytes()
            words.append(int.from_bytes(raw.ljust(8, b"\0"), sys.byteorder, signed=True))
    return Launch(int(job[0]), workers, words, arrays)


def start_team(workers: int) -> None:
    """Start threads until there are `workers`, this one included."""
    team.grow(workers, _serve)


def _serve() -> Callable[..., None]:
    return functools.partial(_compiled(team.serve, (), np.dtype(np.int64), int), 0, 1)


@functools.cache
def _compiled(body: Callable[..., None], form: tuple[Hashable, ...], *kinds: Any) -> Any:
    @intrinsic  # type: ignore[untyped-decorator]
    def traced(_: Any, address: Any, workers: Any, args: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
            # Skip the per-function passes, a quarter of the time: the module's passes repeat them.
            _replace(context.active_code_library, _optimize_functions=lambda module: None)
            _start_tracing(context, builder)
            _share(context, functools.partial(body, *form), kinds, *values)

        return types.void(address, workers, args), lower

    def entry(address: int, workers: int, args: Any) -> None:
        traced(address, workers, args)

    # The name is all that tells this closure from its siblings, on disk and in the linker.
    variant = hashlib.sha256(repr((body.__module__, form, kinds)).encode()).hexdigest()[:32]
    entry.__qualname__ = f"{body.__name__}_{variant}"
    # Kernels allocate nothing, so they need no reference counts.
    dispatcher = numba.njit(nogil=True, _nrt=False, no_cfunc_wrapper=True)(entry)
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it can write to.
        _replace(dispatcher, _cache=_cache_for(entry))
    # Calling what `compile` returns skips Numba's dispatch on the types of the arguments.
    with locks.lock:  # A fork must not find Numba's own lock held.
        return dispatcher.compile((types.intp, types.intp, types.Tuple([*map(_numba_type, kinds)])))


def _share(
    context: Any, body: Callable[..., None], kinds: Any, address: Any, workers: Any, args: Any
) -> None:
    """Emit `body` as a job, and have the team run it. For `_ASK` workers, only say where it is."""
    *places, size = _places(kinds)

    def job(start: Value, member: Value) -> None:
        shared, ticket = words_at(start), Pointer.on_stack(np.int64, 3)

        def out_of_bounds() -> None:
            shared[_STRAYED] = 1
            current.builder.ret_void()

        ticket[0], ticket[1], ticket[2] = member, shared[_SHARES], (shared + SHARE_WORDS).address
        arguments = [*map(_traced_argument, kinds, (words_at(shared[_ARGS]) + i for i in places))]
        current.out_of_bounds = out_of_bounds if context.enable_boundscheck else None
        body(ticket, *arguments)
        current.out_of_bounds = None

    words, entry = Pointer.on_stack(np.int64, size), function_of_words("job", 2, job)
    for kind, i, llvm in zip(
        kinds, places, cgutils.unpack_tuple(current.builder, args), strict=True
    ):
        if isinstance(kind, np.dtype):
            for k, word in enumerate(cgutils.unpack_tuple(current.builder, llvm)):
                words[i + k] = Value(word, np.int64)
        elif kind is not type(None):
            (words + i).view(kind)[0] = Value(llvm, kind)
    address, workers = Value(address, np.int64), Value(workers, np.int64)
    with either(workers == _ASK, likely=False) as (asked, launched):
        with asked:
            words_at(address)[0] = entry
        with launched, when(run_job(address, workers, entry, words.address)):
            context.call_conv.return_user_exc(current.builder, IndexError, (OUT_OF_BOUNDS,))


def run_job(members: Value, workers: Value, job: Value, words: Value) -> Value:
    """Have a team run a job on its arguments' words. Return whether it went out of bounds."""
    frame = Pointer.on_stack(np.int64, (1 + SHARES) * SHARE_WORDS)
    frame[_ARGS], frame[_SHARES], frame[_STRAYED] = words, larger(smaller(workers, SHARES), 1), 0
    for share in range(SHARES):
        frame[(1 + share) * SHARE_WORDS] = 0
    team.run(members, workers, job, frame.address)
    return frame[_STRAYED] != 0


def _places(kinds: Iterable[Any]) -> list[int]:
    """Return each argument's first word, and then their end. An array has an `_Extent`'s three."""
    return [0, *itertools.accumulate(3 if isinstance(kind, np.dtype) else 1 for kind in kinds)]


def _replace(target: Any, **parts: Any) -> None:
    for name, part in parts.items():
        if not hasattr(target, name):
            raise ImportError(
                f"fastgrad cannot use Numba {numba.__version__}, whose {type(target).__name__} has "
                f"no {name}. Reinstall fastgrad with pip, to get a version that it supports."
            )
        setattr(target, name, part)


def _start_tracing(context: Any, builder: Any) -> None:
    triple, _, features = context.codegen().magic_tuple()
    current.builder, current.has_avx512 = builder, "+avx512f" in features
    current.has_float16 = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
    current.out_of_bounds = None


def _cache_for(entry: Callable[..., None]) -> Any:
    tools = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    build = entry.__qualname__, tools, [getattr(numba.config, name) for name in _SETTINGS]
    disk_cache = FunctionCache(entry)
    _replace(
        disk_cache,
        _cache_file=_Files(disk_cache.cache_path),
        _index_key=lambda signature, codegen: (build, signature, codegen.magic_tuple()),
        # Numba would first import all that it can compile, which finished code does not need.
        load_overload=disk_cache._load_overload,
    )
    return disk_cache


class _Files(NamedTuple):
    folder: str

    def load(self, key: object) -> Any:
        code = cache.load(self.folder, key)
        return code and pickle.loads(code)

    def save(self, key: object, code: object) -> None:
        cache.save(self.folder, key, serialize.dumps(code))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return _EXTENT
    return types.none if kind is type(None) else numba.from_dtype(np.dtype(kind))


def _traced_argument(kind: Any, words: Pointer) -> Pointer | Value | None:
    if isinstance(kind, np.dtype):
        return Pointer(words[0], kind, (words[1], words[2]))
    return None if kind is type(None) else words.view(kind)[0].to(kind)


class _Extent(types.Type):  # type: ignore[misc]
    """Any array, as three addresses: of its first element, and of the ends of its memory."""


class _ExtentModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Extent) -> None:
        triple = manager.lookup(types.UniTuple(types.intp, 3))
        super().__init__(manager, kind, triple.get_value_type())


def _unbox_extent(_: _Extent, array: Any, boxer: Any) -> Any:
    _start_tracing(boxer.context, boxer.builder)
    address = Value(boxer.builder.ptrtoint(array, WORD), np.int64)
    # `interface/arrays.py` names these fields of NumPy's ABI, and checks them.
    fields = words_at(address + object.__basicsize__)
    first, shape, strides = fields[0], words_at(fields[2]), words_at(fields[3])
    low, high = Local(first), Local(first + words_at(fields[5] + object.__basicsize__)[3])
    for axis in span(0, (fields + 1).view(np.int32)[0]):
        reach = (shape[axis] - 1) * strides[axis]
        low.set(low.get() + smaller(reach, 0))
        high.set(where(shape[axis] == 0, first, high.get() + larger(reach, 0)))
    addresses = [first.llvm, low.get().llvm, high.get().llvm]
    return NativeValue(cgutils.pack_array(boxer.builder, addresses))


_EXTENT = _Extent("extent")
register_model(_Extent)(_ExtentModel)
unbox(_Extent)(_unbox_extent)
