"""Compiled kernels on disk: one file for each, named after all that it depends on.

Numba's own cache will not do: it notices edits only in the jitted function's source file, and two
processes that start together can end up with each other's code.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

from ..drafts import drafted

_DIGEST_BYTES = 32


def load(folder: str, key: object) -> bytes | None:
    """Return the code that was saved under a key with this repr, if it is whole."""
    path = _path(folder, key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(path, code := stored[_DIGEST_BYTES:]):
            return code
    return None


def save(folder: str, key: object, code: bytes) -> None:
    """Keep the code for other processes, if the folder can be written to."""
    with contextlib.suppress(OSError), drafted(path := _path(folder, key)) as file:
        file.write(_digest(path, code) + code)


def _path(folder: str, key: object) -> Path:
    digest = hashlib.sha256(repr((key, _source_digest())).encode())
    return Path(folder, f"{digest.hexdigest()[:32]}.nbc")


def _digest(path: Path, code: bytes) -> bytes:
    """Return a checksum, since damaged machine code might run and give wrong results."""
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache
def _source_digest() -> str:
    """Return a hash of this backend's source, and of all that it shares with the others."""
    here = Path(__file__).parent
    folders = here, here.parent, here.parent / "interface", here.parent / "formulas"
    sources = [source for folder in folders for source in sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
