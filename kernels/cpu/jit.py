"""How kernels are compiled, and cached on disk."""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, cast

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache

from ..drafts import drafted

P = ParamSpec("P")

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "ENABLE_AVX"
_DIGEST_BYTES = 32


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
        tools = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        build = _source_digest(), tools, [getattr(numba.config, name) for name in _SETTINGS]
        digest = hashlib.sha256(repr((self._name, key, build)).encode())
        return self._folder / f"{digest.hexdigest()[:32]}.nbc"

    def load(self, key: object) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return pickle.loads(code) if digest == self._digest(key, code) else None

    def save(self, key: object, code: object) -> None:
        with contextlib.suppress(OSError), drafted(self._path(key)) as file:
            stored = serialize.dumps(code)
            file.write(self._digest(key, stored) + stored)

    def _digest(self, key: object, code: bytes) -> bytes:
        """Damaged machine code would run, and give wrong sums."""
        return hashlib.sha256(self._path(key).name.encode() + code).digest()


@functools.cache
def _source_digest() -> str:
    """Cover this backend, and all that it shares with the others."""
    here = Path(__file__).parent
    folders = here, here.parent, here.parent / "interface"
    sources = [source for folder in folders for source in sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
