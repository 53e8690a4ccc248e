"""Saving and loading: the version, the checksum, and the atomic write."""

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastgrad.backend import drafted
from fastgrad.backend.device.arrays import to_backend
from fastgrad.checkpoint import container, tree
from fastgrad.checkpoint.container import Arrays, Unreadable
from fastgrad.tensor.core import wrap

FORMAT_VERSION = 1

_VERSION, _CONTENTS, _CHECKSUM = _KEYS = "fastgrad.version", "fastgrad.contents", "fastgrad.crc32"


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Write `state` to one safetensors file. If this fails or is killed, the old file stays whole.

    `state` is any nesting of dicts, lists and tuples that holds tensors, arrays, numbers, strings
    and None. Hidden values are not written.
    """
    target = os.path.realpath(_checked_path(path))
    arrays: Arrays = {}
    contents = json.dumps(tree.encode(state, arrays), separators=(",", ":"))
    values = str(FORMAT_VERSION), contents, _checksum(contents, arrays)
    _replace(target, container.pieces(arrays, dict(zip(_KEYS, values, strict=True))))


def load(path: str | os.PathLike[str]) -> Any:
    """Return what `save` wrote, or another library's safetensors file as a dict of tensors.

    Tensors come back on the current backend, and arrays as NumPy's. Nothing in the file is
    executed. A damaged or foreign file, or one in a newer format, raises ValueError.
    """
    path = _checked_path(path)
    try:
        with open(path, "rb") as file:
            metadata, header = container.read_header(file)
            is_ours = any(key in metadata for key in _KEYS)
            if is_ours:
                _check_metadata(metadata)
            arrays = container.read_arrays(file, header)
        if not is_ours:
            return {name: wrap(to_backend(array)) for name, array in arrays.items()}
        if _checksum(metadata[_CONTENTS], arrays) != metadata[_CHECKSUM]:
            raise Unreadable("it is damaged: its checksum does not match. Use an earlier copy")
        state = tree.decode(container.parse(metadata[_CONTENTS], "its table of contents"), arrays)
        if arrays:
            raise Unreadable(f"its contents leave out the array {next(iter(arrays))!r}")
    except Unreadable as cause:
        raise ValueError(f"Cannot load {path}: {cause}.") from None
    return state


def _checked_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"The first argument must be the file's path, not a {type(path).__name__}.")
    return os.fsdecode(path)


def _check_metadata(metadata: dict[str, str]) -> None:
    version = metadata.get(_VERSION, "")
    if version.isdecimal() and len(version) < 10 and int(version) > FORMAT_VERSION:
        raise Unreadable(
            f"it has format version {version}, which is newer than the version {FORMAT_VERSION} "
            "that this fastgrad reads. Upgrade fastgrad"
        )
    if version != str(FORMAT_VERSION) or not all(key in metadata for key in _KEYS):
        raise Unreadable("its header is damaged: it lacks a format version, contents or a checksum")


def _checksum(contents: str, arrays: Arrays) -> str:
    total = zlib.crc32(contents.encode(errors="surrogatepass"))
    for name, array in sorted(arrays.items()):
        entry = json.dumps([name, *container.describe(array).values()], separators=(",", ":"))
        total = zlib.crc32(container.raw(array), zlib.crc32(entry.encode(), total))
    return f"{total:08x}"


def _replace(path: str, pieces: Iterable[Any]) -> None:
    """Write beside `path`, and rename over it only once all is on the disk."""
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if mode is not None and not stat.S_ISREG(mode):
        raise ValueError(f"{path} is not a regular file, so a checkpoint cannot take its place.")
    if mode is not None and not mode & stat.S_IWUSR:  # A rename would not ask.
        raise PermissionError(f"{path} is read-only; save under another name, or make it writable.")
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"The folder {folder} does not exist; create it first.")
    with drafted(Path(path)) as file:
        if mode is not None:
            os.chmod(file.name, stat.S_IMODE(mode))
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
