"""Atomic file writes: a temporary file, the *draft*, is written and then renamed into place."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".fastgrad.tmp"


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file beside `path`, and rename it over that if the block succeeds.

    Any draft in that folder whose writer has died is removed first.
    """
    for other in path.parent.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as claim:
            found = other.stat()
            if found.st_size or time.time() - found.st_mtime > 60:  # Else perhaps not yet locked.
                _claim(other, claim)
                other.unlink()
    draft = path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}{_SUFFIX}")
    try:
        with contextlib.ExitStack() as claim:
            with open(draft, "xb") as file:
                with contextlib.suppress(OSError):  # Without locks, no draft is ever removed.
                    _claim(draft, claim)
                yield file
            os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _claim(draft: Path, claim: contextlib.ExitStack) -> None:
    """Lock a draft to show that its writer lives. Windows needs none: it removes no open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(claim.enter_context(draft.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
