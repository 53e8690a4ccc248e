"""The safetensors format: a length, a JSON header of that length, and the arrays' bytes.

It is read here, and not by the library, in order to say what is wrong with a bad file, to take
bfloat16, and to move each array between its memory and the file without a copy.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000  # The library's limit too.

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_READABLE = {**_DTYPES, "BF16": np.dtype("<u2")}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a .npy file",
    b"\x89HDF": "an HDF5 file",
    b"version ": "a Git LFS pointer",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}

Arrays = dict[str, NDArray[Any]]


class Unreadable(Exception):
    """The cause for which a file cannot be loaded, as the end of a sentence."""


class _Entry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: str
    shape: list[int]


def storable(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` with its bytes as they lie in a file: little-endian, in C order."""
    if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8) != 0  # NumPy takes any other byte for True; a file has 1.
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def raw(array: NDArray[Any]) -> Any:
    """Return the bytes of a storable array, without copying them."""
    return array.reshape(-1).view(np.uint8).data


def describe(array: NDArray[Any]) -> dict[str, Any]:
    return {"dtype": _NAMES[array.dtype], "shape": list(array.shape)}


def pieces(arrays: Arrays, metadata: Mapping[str, str]) -> list[Any]:
    """Return the buffers that make up the file with these storable arrays."""
    header: dict[str, Any] = {METADATA: metadata}
    names, end = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0  # All stay aligned.
    for name in names:
        start, end = end, end + arrays[name].nbytes
        header[name] = {**describe(arrays[name]), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"This state needs a header of {len(text):,} bytes, and the limit is "
            f"{MAX_HEADER_BYTES:,}. Keep long lists of numbers in arrays."
        )
    return [len(text).to_bytes(8, "little"), text, *(raw(arrays[name]) for name in names)]


def read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the metadata and the unchecked rest of the header, and stop where the data starts."""
    size, start = os.fstat(file.fileno()).st_size, file.read(9)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > MAX_HEADER_BYTES:
        for magic, kind in _FOREIGN.items():
            if start.startswith(magic) and (len(start) == 9 or len(magic) > 2):
                raise Unreadable(f"it is not a safetensors file, but looks like {kind}")
    if len(start) < 9:
        raise Unreadable(f"it is truncated, or no safetensors file: it has {len(start)} bytes")
    if start[8:] != b"{":
        raise Unreadable("it is not a safetensors file: no JSON header follows the first 8 bytes")
    if length > MAX_HEADER_BYTES:
        raise Unreadable(f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    if 8 + length > size:
        raise Unreadable(
            f"it is truncated: its header alone needs {8 + length:,} of {size:,} bytes"
        )
    file.seek(8)
    header = parse(file.read(length), "its header")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise Unreadable("its header is damaged: the metadata is not a table of strings")
    return metadata, header


def parse(text: bytes | str, what: str) -> Any:
    """Return the value of some JSON, in which no object may repeat a key."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return result

    try:
        return json.loads(text if isinstance(text, str) else text.decode(), object_pairs_hook=table)
    except RecursionError:
        raise Unreadable(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise Unreadable(f"{what} is damaged, and is not valid JSON ({error})") from None


def read_arrays(file: BinaryIO, header: Mapping[str, Any]) -> Arrays:
    """Read what `read_header` left. Nothing is allocated until all sizes agree with the file's."""
    entries, end = sorted(_entry(name, fields) for name, fields in header.items()), 0
    for entry in entries:
        if entry.start != end:
            raise Unreadable(f"its header is damaged: {entry.name!r} overlaps or leaves a gap")
        end = entry.end
    left = os.fstat(file.fileno()).st_size - file.tell()
    if end != left:
        cause = "it is truncated" if left < end else "it is damaged at its end"
        raise Unreadable(f"{cause}: its header lists {end:,} bytes of data, and it has {left:,}")
    arrays = {entry.name: _read(file, entry) for entry in entries}
    return {name: arrays[name] for name in header}


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            all(type(n) is int and n >= 0 for n in (*shape, start, end)) and len(shape) <= 64
        ):
            if dtype not in _READABLE:
                raise Unreadable(f"{name!r} has the dtype {dtype}, which fastgrad lacks")
            if end - start != math.prod(shape) * _READABLE[dtype].itemsize:
                raise Unreadable(f"its header is damaged: {name!r} does not fill its bytes")
            return _Entry(start, end, name, dtype, shape)
    raise Unreadable(f"its header is damaged: {name!r} has no proper dtype, shape and offsets")


def _read(file: Any, entry: _Entry) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.empty(entry.shape, _READABLE[entry.dtype])
    except ValueError:  # An empty array can claim other axes of any length.
        raise Unreadable(f"its header is damaged: {entry.name!r} has an impossible shape") from None
    if file.readinto(raw(array)) != array.nbytes:
        raise Unreadable("it was truncated while being read")
    if entry.dtype == "BOOL" and array.view(np.uint8).max(initial=0) > 1:
        raise Unreadable(f"it is damaged: {entry.name!r} has booleans other than 0 and 1")
    if entry.dtype == "BF16":  # The upper half of a float32.
        array = array.astype("<u4")
        array <<= 16
        return array.view("<f4")
    return array
