"""Builds the runtime and the kernels with g++, into a cache that processes can share."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from .. import real
from ..toolchain import installed_file

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "cuda-emulator"

_SUFFIXES = (".cu", ".cuh", ".h", ".hpp")  # of the files that a kernel may include
_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-pipe")
# A fortified longjmp refuses to leave a fiber's stack.
_RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fcf-protection=none")
_KERNEL_FLAGS = (
    *("-O1", "-g1", "-fno-plt", "-fno-exceptions", "-fstack-clash-protection"),
    *("-Werror=return-type", "-Werror=invalid-pch"),
    # As on a device.
    *("-fwrapv", "-fsigned-char", "-fno-strict-aliasing", "-fno-math-errno"),
    # These passes add accesses that the source does not make, which would look like races.
    *("-fno-tree-loop-im", "-fno-tree-cselim"),
    "-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
)


class CompileError(Exception):
    """g++ refused the source; the message is its output."""


@functools.cache
def runtime() -> ctypes.PyDLL:
    """The loaded runtime. Calls keep the GIL, so that only one thread is in it at a time."""
    library = ctypes.PyDLL(str(_runtime_library()))
    library.emu_register.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    library.emu_unregister.argtypes = [ctypes.c_size_t]
    return library


def load_kernel(source: str, name_expression: str, options: Sequence[str]) -> ctypes.PyDLL:
    """A library that exports one kernel of `source`, as `include/entry.h` describes."""
    runtime()  # kernels find it by name among the libraries already loaded
    header = _precompiled_header()
    flags = [option for option in options if option.startswith(("-D", "-U", "-I"))]
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    included = [path for top in folders for path in top.rglob("*") if path.suffix in _SUFFIXES]
    text = f"{source}\nEMU_EXPORT({name_expression})\n"
    key = _key(text, header.name, _runtime_library().name, *flags, files=included)
    unit, object_file, library = (CACHE / f"kernel-{key}.{end}" for end in ("cu", "o", "so"))

    def build(output: Path) -> None:
        unit.write_text(text)
        _gxx(*_kernel_flags(), *flags, "-include", header, "-xc++", "-c", unit, "-o", object_file)
        # Linked in a step of its own, or g++ would bring in the sanitizers' libraries.
        libraries = (_runtime_library(), "-lm", "-lc", "-lgcc")
        _gxx("-shared", "-nostdlib", "-Wl,-z,defs", object_file, *libraries, "-o", output)
        object_file.unlink()

    return ctypes.PyDLL(str(_cached(library, build)))


def source_lines(library: ctypes.PyDLL, offset: int) -> list[str]:
    """The lines of CUDA source that led to an instruction, innermost first."""
    command = ["addr2line", "--inlines", "-e", library._name, hex(offset)]
    lines = []
    for place in subprocess.check_output(command, text=True).splitlines():
        name, _, number = place.partition(" (")[0].rpartition(":")
        path = Path(name)
        if path.is_file() and number.isdigit() and not path.is_relative_to(HERE):
            text = path.read_text().splitlines()[int(number) - 1].strip()
            lines.append(f"{'line ' if path.parent == CACHE else f'{path.name}:'}{number}: {text}")
    return lines


@functools.cache
def _runtime_library() -> Path:
    flags = [*_COMMON_FLAGS, *_RUNTIME_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    files = [*HERE.glob("runtime/*"), HERE / "include" / "calls.h"]
    library = CACHE / f"runtime-{_key(*flags, files=files)}.so"
    flags += ["-shared", f"-Wl,-soname,{library.name}", *sorted(HERE.glob("runtime/*.cpp"))]
    return _cached(library, lambda output: _gxx(*flags, "-o", output))


@functools.cache
def _kernel_flags() -> tuple[str, ...]:
    nvidia = installed_file("nvidia-cuda-runtime", "include/cuda_fp16.h").parent
    libcudacxx = Path(real.find("cupy.__file__")).parent / "_core/include/cupy/_cccl/libcudacxx"
    return (*_COMMON_FLAGS, *_KERNEL_FLAGS, f"-isystem{nvidia}", f"-isystem{libcudacxx}")


@functools.cache
def _precompiled_header() -> Path:
    """The name to give to -include; g++ reads the file with .gch added to it."""
    versions = metadata.version("nvidia-cuda-runtime"), real.find("cupy.__version__")
    key = _key(*_kernel_flags(), *versions, files=HERE.glob("include/*"))
    arguments = (*_kernel_flags(), "-xc++-header", HERE / "include" / "device.h")
    compiled = _cached(CACHE / f"device-{key}.h.gch", lambda output: _gxx(*arguments, "-o", output))
    return compiled.with_suffix("")


def _key(*texts: str, files: Iterable[Path]) -> str:
    contents = [(path.name, path.read_bytes()) for path in sorted(files) if path.is_file()]
    return hashlib.sha256(repr((_toolchain(), texts, contents)).encode()).hexdigest()[:24]


@functools.cache
def _toolchain() -> tuple[str, ...]:
    return _gxx("--version"), _gxx("-dumpmachine"), Path(__file__).read_text()


def _cached(path: Path, build) -> Path:
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = Path(f"{path}.partial")
                build(partial)
                partial.rename(path)
    return path


def _gxx(*arguments: object) -> str:
    result = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout
