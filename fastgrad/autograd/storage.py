"""One storage, one version counter; and the values that backward will need from it."""

import weakref
from collections.abc import Sequence
from typing import Any

from fastgrad.backend import Array
from fastgrad.backend.memory import compact_copy


class Storage:
    """What all the tensors on one piece of memory share."""

    __slots__ = ("bases", "saved", "version")

    def __init__(self) -> None:
        self.version = 0
        self.saved: set[weakref.ref[Saved]] = set()  # Those made since the last write.
        # The bases on this memory, by id, once there are several.
        self.bases: weakref.WeakValueDictionary[int, Any] | None = None

    def watch(self, saved: "Saved") -> None:
        """Take note of a value that was saved since the last write, unless a thread just did."""
        reference = weakref.ref(saved, self.saved.discard)
        if saved.owner is not None:
            saved.owner, saved.storage, saved.version = None, self, self.version
            self.saved.add(reference)

    def preserve(self) -> None:
        """Give the saved values their own copies, ahead of a recorded write."""
        copies: dict[int, tuple[Array, Array]] = {}
        for reference in tuple(self.saved):
            if (saved := reference()) is not None:
                array = saved.array
                if id(array) not in copies:  # Holding the original keeps its id unique.
                    copies[id(array)] = array, compact_copy(array)
                saved.array, saved.storage = copies[id(array)][1], None

    def count_write(self) -> None:
        """Note a write. Saved values that were not preserved are now stale."""
        self.version += 1
        self.saved.clear()


class Saved:
    """A value kept for backward. Nobody can write to it unless a storage watches it."""

    __slots__ = ("__weakref__", "array", "owner", "storage", "version")

    version: int

    def __init__(self, array: Array, owner: weakref.ref[Any] | None = None) -> None:
        self.array, self.owner = array, owner  # The owner is known until it is watched.
        self.storage: Storage | None = None

    def shared_storage(self) -> Storage | None:
        """Return the storage for another tensor on this value, if anyone can write to it."""
        if self.owner is not None and (owner := self.owner()) is not None:
            owner._shared_storage()
        return self.storage

    def get(self, operation: str) -> Array:
        """Return the value, unless it has been overwritten."""
        if self.storage is not None and self.storage.version != self.version:
            raise RuntimeError(
                f"A tensor that the gradient of {operation} needs has been overwritten: received "
                f"tensor_version:{self.storage.version} != wrapper_version_snapshot:"
                f"{self.version}. It was written through detach(), under no_grad or by an "
                "optimizer. Write after backward, or to a copy()."
            )
        return self.array


def unpack(saved: Sequence[Saved], operation: str) -> list[Array]:
    """Return all of the saved values."""
    return [value.get(operation) for value in saved]
