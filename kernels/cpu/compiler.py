"""How traced code reaches `numba.njit`. This is the only file that uses Numba's private parts.

To trace a Python function is to run it once, on `Value` and `Pointer` objects whose operators emit
LLVM instructions. Those become one Numba intrinsic, which a two-line `njit` function calls. Masked
kernels have hundreds of variants, and compile several times faster this way than as ordinary jitted
functions.
"""

import contextlib
import hashlib
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from .. import locks
from . import cache
from .values import WORD, Value, current

_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX"


def evaluated(name: str, key: object, body: Callable[[], Value]) -> int:
    """Compile and run `body`, which gives an integer. The repr of `key` must identify it."""
    traced = _intrinsic(body)

    def entry() -> int:
        return traced(())

    return _compiled(entry, name, key, ())()


def python_function(body: Callable[[Value, Value, Value], Value]) -> Callable[..., int]:
    """Return `body` compiled. It holds the GIL, and is given the addresses of three objects."""
    traced = _intrinsic(body)

    def entry(first: object, second: object, third: object) -> int:
        return traced((first, second, third))

    return _compiled(entry, body.__name__, body.__module__, (_OBJECT,) * 3)


def pass_on_error() -> None:
    """Emit a return from a `python_function` that has set Python's error indicator."""
    current.context.call_conv.return_exc(current.builder)


def raise_error(kind: type[Exception], message: str) -> None:
    """Emit a raise from a `python_function`."""
    current.context.call_conv.return_user_exc(current.builder, kind, (message,))


def _intrinsic(body: Callable[..., Value]) -> Any:
    @intrinsic  # type: ignore[untyped-decorator]
    def traced(_: Any, objects: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            # Skip the per-function passes, a quarter of the time: the module's passes repeat them.
            _replace(context.active_code_library, _optimize_functions=lambda module: None)
            triple, _, features = context.codegen().magic_tuple()
            current.context, current.builder, current.out_of_bounds = context, builder, None
            current.has_avx2, current.has_avx512 = "+avx2" in features, "+avx512f" in features
            current.has_float16 = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
            addresses = (builder.extract_value(values[0], i) for i in range(len(objects)))
            return body(*(Value(address, np.int64) for address in addresses)).llvm

        return types.int64(objects), lower

    return traced


def _compiled(entry: Any, name: str, key: object, signature: tuple[Any, ...]) -> Callable[..., int]:
    # The name is all that tells this closure from its siblings, on disk and in the linker.
    entry.__qualname__ = f"{name}_{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    # Traced code allocates nothing, so it needs no reference counts.
    dispatcher = numba.njit(_nrt=False, no_cfunc_wrapper=True)(entry)
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it can write to.
        _replace(dispatcher, _cache=_cache_for(entry))
    # Calling what `compile` returns skips Numba's dispatch on the types of the arguments.
    with locks.lock:  # A fork must not find Numba's own lock held.
        return dispatcher.compile(signature)


def _replace(target: Any, **parts: Any) -> None:
    for name, part in parts.items():
        if not hasattr(target, name):
            raise ImportError(
                f"fastgrad cannot use Numba {numba.__version__}, whose {type(target).__name__} has "
                f"no {name}. Reinstall fastgrad with pip, to get a version that it supports."
            )
        setattr(target, name, part)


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


class _Object(types.Type):  # type: ignore[misc]
    """Any Python object, as its address."""


_OBJECT = _Object("address")
register_model(_Object)(lambda manager, kind: models.PrimitiveModel(manager, kind, WORD))
unbox(_Object)(lambda _, value, boxer: NativeValue(boxer.builder.ptrtoint(value, WORD)))
