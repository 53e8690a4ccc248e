"""Version counters, which catch in-place writes to the values that backward has saved."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from fastgrad.backend import Array
from fastgrad.backend.launch.checksum import checksum
from fastgrad.backend.layout.memory import compact_copy

_tick = itertools.count().__next__


class Storage:
    """The version counter and the saved values of one piece of memory, shared by its tensors."""

    __slots__ = ("__dict__", "__weakref__", "saved", "version")

    # The bases on this memory, by id, once there are several.
    bases: weakref.WeakValueDictionary[int, Any] | None = None
    # The rest is for memory that bare arrays can reach too; see `sharing.py`.
    memory: Array | None = None  # Held, so that its addresses are not used again.
    joined: Sequence["Storage"] = ()  # Overlapping storages, this one too; a write counts in all.
    handles: weakref.WeakSet[Any] | None = None  # Users' arrays, which can write unseen.

    def __init__(self) -> None:
        self.version = 0
        self.saved: set[weakref.ref[Saved]] = set()  # Those made since the last write.

    def watch(self, saved: "Saved") -> None:
        """Stamp `saved` with the current version and track it, unless another thread just did."""
        reference = weakref.ref(saved, self.saved.discard)
        if saved.owner is not None:
            saved.owner, saved.storage, saved.version = None, self, self.version
            saved.time = _tick()
            self.saved.add(reference)
            if self.handles or self.joined:
                _protect([saved])

    def _saved_values(self) -> list["Saved"]:
        references = [each for storage in self.joined or (self,) for each in tuple(storage.saved)]
        values = [saved for reference in references if (saved := reference()) is not None]
        return sorted(values, key=lambda saved: saved.time)  # The same in every run.

    def protect(self) -> None:
        """Guard the saved values against writes that are not counted. They stay watched."""
        if self.saved or self.joined:
            _protect(self._saved_values())

    def preserve(self) -> None:
        """Copy the saved values ahead of a recorded write, so that backward can still use them."""
        _copy(values := self._saved_values())
        for saved in values:
            saved.storage = None

    def count_write(self) -> None:
        """Note a write. Saved values that were not preserved are now stale."""
        for storage in self.joined or (self,):
            storage.version += 1
            storage.saved.clear()


class Saved:
    """A value kept for backward. If it can be overwritten, `storage` holds its version counter."""

    __slots__ = ("__weakref__", "array", "is_copy", "owner", "seal", "storage", "time", "version")

    version: int
    time: int

    def __init__(self, array: Any, owner: weakref.ref[Any] | None = None) -> None:
        self.array, self.owner = array, owner  # Its tensor, until a storage watches it.
        self.storage: Storage | None = None
        self.is_copy = False
        self.seal: bytes | None = None  # Its checksum, if it is too large to copy.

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
                f"{self.version}. It was written through detach() or data, under no_grad or by an "
                "optimizer. Write after backward, or to a copy()."
            )
        if self.seal is not None and checksum(self.array) != self.seal:
            raise RuntimeError(
                f"A tensor that the gradient of {operation} needs has been overwritten, through an "
                "array or a file that shares its memory. Write after backward, or give the tensor "
                "memory of its own with fg.tensor."
            )
        return self.array


def _protect(values: Sequence[Saved]) -> None:
    """Give each value a checksum if it is large, and else a copy."""
    seals: dict[int, bytes | None] = {}
    for saved in values:
        if not saved.is_copy and saved.seal is None:
            if id(saved.array) not in seals:
                seals[id(saved.array)] = checksum(saved.array)
            saved.seal = seals[id(saved.array)]
    _copy([saved for saved in values if saved.seal is None])


def _copy(values: Sequence[Saved]) -> None:
    """Give the values their own copies. A seal stays, as the original may have changed already."""
    copies: dict[int, tuple[Array, Array]] = {}
    for saved in values:
        if not saved.is_copy:
            array = saved.array
            if id(array) not in copies:  # Holding the original keeps its id unique.
                copies[id(array)] = array, compact_copy(array)
            saved.array, saved.is_copy = copies[id(array)][1], True


def unpack(saved: Sequence[Saved], operation: str) -> list[Array]:
    """Return all of the saved values."""
    if len(saved) == 1:
        return [saved[0].get(operation)]
    return [value.get(operation) for value in saved]
