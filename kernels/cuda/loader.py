"""Compiles one instantiation of a kernel template at a time, and launches it."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import cupy

from .grids import BLOCK

FOLDER = Path(__file__).parent

C_TYPES = {
    "b1": "unsigned char",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned",
    "u8": "unsigned long long",
    "f2": "__half",
    "f4": "float",
    "f8": "double",
}


def c_type(array: Any) -> str:
    return C_TYPES[array.dtype.str[1:]]


def specialised(template: str, array: Any) -> str:
    """Fill in `{entry}`, the array's type; `{real}`, the float in which to work on it; and
    `{wide}`, whether its squares may leave the range of a double.
    """
    entry = c_type(array)
    real = "float" if entry in ("__half", "float") else "double"
    return template.format(entry=entry, real=real, wide=str(entry == "double").lower())


def options(folder: Path = FOLDER) -> tuple[str, ...]:
    # CuPy's disk cache is keyed by the source and the options, and does not read headers.
    headers = b"".join(path.read_bytes() for path in sorted(folder.glob("*.cuh")))
    digest = hashlib.sha256(headers).hexdigest()
    return "--std=c++17", f"-I{folder}", f"-DBLOCK={BLOCK}", f"-DHEADERS_{digest}"


def launch(file: str, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
    """Queue a kernel on the current device's current stream. Scalars must have its exact types."""
    _kernel(file, name, cupy.cuda.Device().id)(grid, (BLOCK,), arguments)


@functools.cache
def _kernel(file: str, name: str, device: int) -> Any:
    source = (FOLDER / file).read_text(encoding="utf-8")
    module = cupy.RawModule(code=source, options=options(), name_expressions=[name])
    return module.get_function(name)


def multiprocessors() -> int:
    """Return how many the current device has."""
    return _multiprocessors(cupy.cuda.Device().id)


@functools.cache
def _multiprocessors(device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])
