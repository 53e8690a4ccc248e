"""How kernels are compiled, and cached on disk."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache

P = ParamSpec("P")
R = TypeVar("R")

# Kernels allocate nothing, so they need no reference counts. NumPy's error model drops the check
# for division by zero, which would stop loops from vectorising.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INLINE = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}


def inline(function: Callable[P, R], variant: str = "") -> Callable[P, R]:
    """Compile a piece of a kernel, with its arithmetic exactly as written. See `kernel`."""
    function.__qualname__ += variant
    return cast(Callable[P, R], numba.njit(fastmath=False, **_INLINE)(function))


def inline_sum(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a piece whose sums may be regrouped into vector lanes. NaN keeps its meaning."""
    return cast(Callable[P, R], numba.njit(fastmath={"reassoc", "nsz"}, **_INLINE)(function))


def kernel(function: Callable[P, None], variant: str = "") -> Callable[P, None]:
    """Compile an entry point, lazily for each signature.

    A closure must spell out what it captured in `variant`: the name is all that tells it from its
    siblings, both on disk and in the linker.
    """
    function.__qualname__ += variant
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it can write to.
        dispatcher._cache = cache = FunctionCache(function)
        cache._cache_file = _Entries(Path(cache.cache_path), function.__qualname__)
        cache._index_key = lambda signature, codegen: (signature, codegen.magic_tuple())
    return cast(Callable[P, None], dispatcher)


class _Entries:
    """Compiled code on disk: one file for each signature, named after all that it depends on.

    This replaces Numba's numbered files and index, which notice edits only in the kernel's own
    source file, and in which two processes that start together can swap each other's code.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name

    def _path(self, key: object) -> Path:
        build = (_source_digest(), sys.version, numba.__version__, numba.config.BOUNDSCHECK)
        digest = hashlib.sha256(repr((self._name, key, build)).encode())
        return self._folder / f"{digest.hexdigest()[:32]}.nbc"

    def load(self, key: object) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: object, code: object) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(serialize.dumps(code))
                os.replace(draft, self._path(key))
            finally:
                draft.unlink(missing_ok=True)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
