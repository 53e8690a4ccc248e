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
from typing import Any, ParamSpec, cast

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache

P = ParamSpec("P")

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[P, None], variant: str) -> Callable[P, None]:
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
        # Numba would first import all that it can compile, which finished code does not need.
        cache.load_overload = cache._load_overload
    return cast(Callable[P, None], dispatcher)


def optimize_once(context: Any) -> None:
    """Spare the kernel being written Numba's passes over each function by itself.

    Its passes over the whole module repeat them, and they take a quarter of the time to compile.
    """
    context.active_code_library._optimize_functions = lambda module: None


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
