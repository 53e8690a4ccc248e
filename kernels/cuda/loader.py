"""Compiles one instantiation of a kernel template at a time, and launches it."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import cupy

from .grids import BLOCK, flat_blocks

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
_structs: dict[str, str] = {}


def c_type(array: Any) -> str:
    return C_TYPES[array.dtype.str[1:]]


def define(stem: str, *members: str) -> str:
    """Return the name of a struct with these members, which any kernel's name may then mention."""
    body = "".join(f"\n    {member}" for member in members)
    name = f"{stem}_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    _structs[name] = f"\nstruct {name} {{\n    using Self = {name};{body}\n}};\n"
    return name


def source(file: str, *names: str) -> str:
    """Return a file's text, followed by the structs that these kernels of it mention."""
    words = sorted(set(re.findall(r"\w+", " ".join(names))))
    return (FOLDER / file).read_text("utf-8") + "".join(_structs.get(word, "") for word in words)


def options(folder: Path = FOLDER) -> tuple[str, ...]:
    # CuPy's disk cache is keyed by the source and the options, and does not read headers.
    headers = b"".join(path.read_bytes() for path in sorted(folder.glob("*.cuh")))
    digest = hashlib.sha256(headers).hexdigest()
    return "--std=c++17", f"-I{folder}", f"-DBLOCK={BLOCK}", f"-DHEADERS_{digest}"


def launch(file: str, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
    """Queue a kernel on the current device's current stream. Scalars must have its exact types."""
    _kernel(file, name, cupy.cuda.Device().id)(grid, (BLOCK,), arguments)


def launch_flat(file: str, name: str, packs: int, *arguments: Any) -> None:
    """Queue a kernel whose grid strides over this many packs."""
    launch(file, name, (flat_blocks(packs, multiprocessors()),), *arguments)


@functools.cache
def _kernel(file: str, name: str, device: int) -> Any:
    module = cupy.RawModule(code=source(file, name), options=options(), name_expressions=[name])
    return module.get_function(name)


def multiprocessors() -> int:
    """Return how many the current device has."""
    return _multiprocessors(cupy.cuda.Device().id)


@functools.cache
def _multiprocessors(device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])
