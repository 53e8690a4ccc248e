"""Version counters, which catch in-place writes to the values that backward has saved."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from fastgrad.backend import Array, lock
from fastgrad.backend.layout.memory import compact_copy

_tick = itertools.count().__next__


class Lock:
    """Keeps a user's arrays read-only for as long as it lives. Bases come before their views."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = [array for array in arrays if array.flags.writeable]
        for array in self.arrays:
            array.flags.writeable = False

    def __del__(self) -> None:
        for array in self.arrays:
            array.flags.writeable = True


class Storage:
    """The version counter and the saved values of one piece of memory, shared by its tensors."""

    __slots__ = ("__dict__", "__weakref__", "saved", "version")

    # The bases on this memory, by id, once there are several.
    bases: weakref.WeakValueDictionary[int, Any] | None = None
    # The rest is for memory that bare arrays can reach too; see `sharing.py`.
    memory: Array | None = None  # Held, so that its addresses are not used again.
    joined: Sequence["Storage"] = ()  # Overlapping storages, this one too; a write counts in all.
    handles: weakref.WeakSet[Any] | None = None  # Users' arrays, which can write unseen.
    lockable: Sequence[Array] = ()  # A user's arrays that are locked, being too large to copy.
    lock: weakref.ref[Lock] | None = None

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
                saved.array, saved.is_copy = compact_copy(saved.array), True
            elif self.lockable:
                with lock:
                    saved.lock = self.locked() or Lock(self.lockable)
                    self.lock = weakref.ref(saved.lock)

    def locked(self) -> Lock | None:
        """Return the lock on the user's arrays, if a saved value holds one."""
        return None if self.lock is None else self.lock()

    def copy_saved(self) -> list["Saved"]:
        """Give the saved values their own copies, and return them. They stay watched."""
        copies: dict[int, tuple[Array, Array]] = {}
        references = [each for storage in self.joined or (self,) for each in tuple(storage.saved)]
        values = [saved for reference in references if (saved := reference()) is not None]
        for saved in sorted(values, key=lambda saved: saved.time):  # The same in every run.
            if not saved.is_copy:
                array = saved.array
                if id(array) not in copies:  # Holding the original keeps its id unique.
                    copies[id(array)] = array, compact_copy(array)
                saved.array, saved.is_copy, saved.lock = copies[id(array)][1], True, None
        return values

    def preserve(self) -> None:
        """Copy the saved values ahead of a recorded write, so that backward can still use them."""
        for saved in self.copy_saved():
            saved.storage = None

    def count_write(self) -> None:
        """Note a write. Saved values that were not preserved are now stale."""
        for storage in self.joined or (self,):
            storage.version += 1
            if storage.lockable:
                for saved in filter(None, [reference() for reference in tuple(storage.saved)]):
                    saved.lock = None
            storage.saved.clear()


class Saved:
    """A value kept for backward. If it can be overwritten, `storage` holds its version counter."""

    __slots__ = ("__weakref__", "array", "is_copy", "lock", "owner", "storage", "time", "version")

    version: int
    time: int
    lock: Lock | None

    def __init__(self, array: Any, owner: weakref.ref[Any] | None = None) -> None:
        self.array, self.owner = array, owner  # Its tensor, until a storage watches it.
        self.storage: Storage | None = None
        self.is_copy = False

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
        return self.array


def unpack(saved: Sequence[Saved], operation: str) -> list[Array]:
    """Return all of the saved values."""
    if len(saved) == 1:
        return [saved[0].get(operation)]
    return [value.get(operation) for value in saved]
