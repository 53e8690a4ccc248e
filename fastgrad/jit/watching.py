"""Lets a recording use the tensors that a function reaches, and change none of them.

For that time each gets a subclass. In the recording thread its attributes lead to a *shadow*, which
notes what was read, to be guarded, and keeps what was written. Other threads notice nothing.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastgrad.backend import lock
from fastgrad.backend.device.tracing import recording
from fastgrad.tensor.core import Tensor

_STATE = """
    _accumulates _array _base _covers _frozen _grad _leaf _node _own_grad _pattern _read_only
    _source _storage _through _unwatched _valid
"""
STATE = frozenset(_STATE.split())

_watchers: collections.Counter[int] = collections.Counter()


class Shadow:
    """A tensor's state during a recording. `first(name, value)` stands in for what is read."""

    def __init__(self, tensor: Tensor, first: Callable[[str, Any], Any]) -> None:
        self.tensor, self._first = tensor, first
        self.before: dict[str, Any] = {}  # What stood in for each attribute that was read.
        self.now: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name not in self.now:
            real = object.__getattribute__(self.tensor, name)
            self.now[name] = self.before[name] = self._first(name, real)
        return self.now[name]

    def changes(self) -> dict[str, Any]:
        """Return the attributes that were written."""
        return {name: x for name, x in self.now.items() if self.before.get(name, self) is not x}


@functools.cache
def _watched(kind: type) -> type:
    def get(self: Tensor, name: str) -> Any:
        if (tape := recording()) and (shadow := tape.shadows.get(id(self))):
            if name in STATE or name in shadow.now:
                return shadow.get(name)
        return kind if name == "__class__" else kind.__getattribute__(self, name)

    def put(self: Tensor, name: str, value: Any) -> None:
        shadow = (tape := recording()) and tape.shadows.get(id(self))
        if shadow and name != "_name" and not isinstance(getattr(kind, name, None), property):
            shadow.now[name] = value
        else:
            kind.__setattr__(self, name, value)

    members = {"__slots__": (), "__getattribute__": get, "__setattr__": put}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


@contextlib.contextmanager
def watched(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Give these tensors their subclass for a while."""
    with lock:
        for tensor in tensors:
            _watchers[id(tensor)] += 1
            object.__setattr__(tensor, "__class__", _watched(tensor.__class__))
    try:
        yield
    finally:
        with lock:
            for tensor in tensors:
                _watchers[id(tensor)] -= 1
                if not _watchers[id(tensor)]:
                    del _watchers[id(tensor)]
                    object.__setattr__(tensor, "__class__", tensor.__class__)


def with_families(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the distinct tensors, and those that they are views of, each with a storage."""
    found: dict[int, Tensor] = {}
    for tensor in tensors:
        while found.setdefault(id(tensor), tensor)._base is not None:
            tensor = tensor._source
    for tensor in found.values():
        tensor._shared_storage()
    return list(found.values())
