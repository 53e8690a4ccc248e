"""A record of some Python state, which tells quickly whether that state is still the same.

Nothing here calls a method of a watched object's own class, which could be the user's code.
"""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from operator import is_
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["python", "draw", "array", "cache", "foreign"]
MISSING: Any = object()
_END = (object(),)  # Follows each container's items, so that a change of length shows.
_UNSET = AttributeError, LookupError, TypeError, ValueError  # An empty slot or cell; a new class.


class Change(NamedTuple):
    """What changed: the user's state, a random generator, a bare array, or a cache.

    A "foreign" change is to the user's state too, but the function has no code to make it.
    """

    path: str
    kind: Kind


Changes = Iterator[tuple[Change, Callable[[], Any]]]  # Each with the call that undoes it.


class Watch:
    """Some state, which is unchanged while its entries, getters and views give the same objects."""

    entries: Sequence[tuple[dict[Any, Any], Any]] = ()  # Dicts and keys: the quickest to check.
    getters: Sequence[Callable[[], Any]] = ()
    views: Sequence[Iterable[Any]] = ()

    def changes(self) -> Changes:
        raise NotImplementedError


class Value(Watch):
    """One reference, such as a cell or a slot."""

    def __init__(self, change: Change, read: Any, write: Any = None, drop: Any = None) -> None:
        self.change, self.write, self.drop = change, write, drop
        self.read = partial(_or_missing, read)
        self.saved = self.read()
        self.getters = [self.read if self.saved is MISSING else read]

    def changes(self) -> Changes:
        if not _same(self.saved, self.read()):
            yield (
                self.change,
                self.drop if self.saved is MISSING else lambda: self.write(self.saved),
            )


class Namespace(Watch):
    """Some names in a dict of globals or attributes. If `closed`, no other name may appear."""

    def __init__(
        self, prefix: str, kind: Kind, space: Any, names: set[str], closed: bool, cls: Any = None
    ) -> None:
        self.prefix, self.kind, self.space, self.cls = prefix, kind, space, cls
        self.is_foreign: Callable[[str], bool] = lambda name: False
        self.lazy: set[str] = set()  # The names of cached properties.
        keys = dict.keys(space)
        self.saved = {name: value for name, value in items_of(space) if name in names}
        self.names, self.keys = names, list(keys) if closed else None
        self.getters = []
        if type(space) is dict:
            self.entries = [(space, name) for name in self.saved]
        else:
            self.getters += [partial(dict.get, space, name, MISSING) for name in self.saved]
        if closed:
            self.views = keys, _END
        elif absent := names - self.saved.keys():
            self.getters.append(partial(keys.isdisjoint, absent))

    def changes(self) -> Changes:
        keys = list(dict.keys(self.space))
        new = self.names.intersection(keys) if self.keys is None else set(keys) - set(self.keys)
        gone = set(self.keys or ()) - set(keys)
        for name in [*self.saved, *sorted((new | gone) - self.saved.keys(), key=str)]:
            old, now = self.saved.get(name, MISSING), dict.get(self.space, name, MISSING)
            if name in gone or not _same(old, now):
                lazy = name in self.lazy or name == "__slotnames__" or type(now) is ModuleType
                kind: Kind = "cache" if lazy and old is MISSING else self.kind
                kind = "foreign" if kind == "python" and self.is_foreign(name) else kind
                stays = kind == "foreign" or (kind == "cache" and type(now) is ModuleType)
                undo = (lambda: None) if stays else partial(self._put, name, old)
                yield Change(f"`{self.prefix}{name}`", kind), undo
        if self.keys is not None and not (new or gone) and keys != self.keys:
            yield Change(f"the order of `{self.prefix}__dict__`", self.kind), lambda: None

    def _put(self, name: str, value: Any) -> None:
        owner, put, drop = self.space, dict.__setitem__, dict.__delitem__
        if self.cls is not None:  # A class must hear of it, to clear its cache of methods.
            owner, put, drop = self.cls, type.__setattr__, type.__delattr__  # type: ignore[assignment]
        drop(owner, name) if value is MISSING else put(owner, name, value)


class Contents(Watch):
    """The items of a list, set, deque or dict, in order. `base` is its built-in class."""

    def __init__(self, path: str, kind: Kind, container: Any, base: Any) -> None:
        self.path, self.kind, self.container, self.base = path, kind, container, base
        if issubclass(base, dict):
            self.views = base.keys(container), base.values(container), _END
        else:
            self.views = container if type(container) is base else self, _END
        self.saved = self._read()

    def __iter__(self) -> Iterator[Any]:
        return self.base.__iter__(self.container)

    def _read(self) -> list[Any]:
        if issubclass(self.base, dict):
            return items_of(self.container, self.base)
        return list(enumerate(list(self)))

    def changes(self) -> Changes:
        for old, now in zip_longest(self.saved, self._read()):
            if not _same(old, now):
                in_place = old and now and _same(old[0], now[0]) and self.base is not set
                path = item_path(self.path, old[0]) if in_place else self.path
                yield Change(f"`{path}`", self.kind), self._undo
                return

    def _undo(self) -> None:
        self.base.clear(self.container)
        for key, value in self.saved:
            if issubclass(self.base, dict):
                self.base.__setitem__(self.container, key, value)
            else:
                (set.add if self.base is set else self.base.append)(self.container, value)


class Bytes(Watch):
    """The layout and contents of an array or a bytearray, compared with a private copy."""

    def __init__(self, path: str, array: Any) -> None:
        self.change, self.array, self.getters = Change(f"`{path}`", "array"), array, [self._holds]

    def copy(self) -> None:
        """Take the copy. It waits for the end of the walk, which may yet be abandoned."""
        array = np.asarray(self.array)
        self.layout = array.shape, array.strides, array.dtype, array.flags.writeable
        in_memory = np.argsort(np.abs(array.strides))[::-1]
        self.axes = None if array.flags.c_contiguous else in_memory.tolist()
        self.saved: Any = bytearray(array.nbytes)
        self._copy()[...] = array.transpose(self.axes) if self.axes else array

    def _copy(self) -> Any:
        shape, _, dtype, _ = self.layout
        return np.ndarray([shape[i] for i in self.axes] if self.axes else shape, dtype, self.saved)

    def _holds(self) -> bool:
        array = np.asarray(self.array)
        if (array.shape, array.strides, array.dtype, array.flags.writeable) != self.layout:
            return False
        if not self.axes or (array := array.transpose(self.axes)).flags.c_contiguous:
            return self.saved.startswith(array)  # A memcmp.
        start = 0
        contiguous: Any = [["readonly", "contig"]]
        chunks: Any = np.nditer(array, ["external_loop", "buffered"], contiguous, order="C")
        for chunk in chunks:
            if not self.saved.startswith(chunk, start):
                return False
            start += chunk.nbytes
        return True

    def changes(self) -> Changes:
        if not self._holds():
            yield self.change, self._undo

    def _undo(self) -> None:
        if type(self.array) is bytearray:
            self.array[:] = self.saved
        else:
            array = np.asarray(self.array)
            (array.transpose(self.axes) if self.axes else array)[...] = self._copy()


class Snapshot:
    """The state under `watches`, and under `effects`, which only the function must leave alone."""

    def __init__(self, watches: Sequence[Watch], effects: Sequence[Watch]) -> None:
        self._watches, self._effects = watches, effects
        for watch in watches:
            if isinstance(watch, Bytes):
                watch.copy()
        self._views = [view for watch in watches for view in watch.views]
        self._expected = self._read()

    def _read(self) -> tuple[list[Any], list[Any], list[Any]]:
        return (
            [(d, key, d.get(key, MISSING)) for watch in self._watches for d, key in watch.entries],
            [(get, _or_missing(get)) for watch in self._watches for get in watch.getters],
            list(chain(*self._views)),
        )

    def holds(self) -> bool:
        """Return whether everything is as it was, but for equal numbers, strings and tuples."""
        if self._matches(self._expected):
            return True
        now = self._read()
        if any(_changes(self._watches)):
            return False
        if self._matches(now):  # No other thread wrote in between.
            self._expected = now
        return True

    def _matches(self, expected: tuple[list[Any], list[Any], list[Any]]) -> bool:
        entries, getters, items = expected
        try:  # For a few values, these loops are quicker than `map`.
            for space, key, value in entries:
                if space[key] is not value:
                    return False
            for get, value in getters:
                if get() is not value:
                    return False
        except _UNSET:
            return False
        return not items or all(map(is_, chain(*self._views), items))

    def change(self) -> Change | None:
        """Return why `holds` is false, or None. A cache is blamed only if nothing else changed."""
        return _gravest(self._watches)

    def effect(self) -> Change | None:
        """Like `change`, but also notice random draws, and edits of an optimizer's options."""
        return _gravest([*self._watches, *self._effects])

    def restore(self) -> None:
        """Undo what the function has changed. A cache is emptied, since it may hold tracers."""
        for _, undo in list(_changes([*self._watches, *self._effects])):
            with contextlib.suppress(Exception):
                undo()


def items_of(mapping: Any, base: Any = dict) -> list[tuple[Any, Any]]:
    """Return a dict's items at one moment, though others may be changing it.

    Making the pairs can start the cycle collector, whose callbacks edit weak mappings and let
    other threads run. Listing keys, values or a set makes no objects, so it needs no such care.
    """
    while True:
        with contextlib.suppress(RuntimeError):
            return list(base.items(mapping))


def item_path(path: str, key: Any) -> str:
    """Return how to write an item of the container at `path`."""
    return f"{path}[{key!r}]" if type(key) is str or type(key) is int else f"{path}[...]"


def _changes(watches: Iterable[Watch]) -> Changes:
    return chain.from_iterable(watch.changes() for watch in watches)


def _gravest(watches: Iterable[Watch]) -> Change | None:
    changes = (change for change, _ in _changes(watches))
    return min(changes, key=lambda change: change.kind in ("cache", "foreign"), default=None)


def _or_missing(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except _UNSET:
        return MISSING


_NUMPY_SCALARS = {id(np.dtype(code).type) for code in np.typecodes["All"] if code not in "VO"}


def _same(old: Any, new: Any) -> bool:
    """Return whether the two are one object, or immutable values of one type and the same bits."""
    pairs = [(old, new)]
    for a, b in pairs:
        if a is b:
            continue
        if (cls := type(a)) is not type(b):
            return False
        if cls is tuple and len(a) == len(b):
            pairs += zip(a, b, strict=True)
        elif cls is float or cls is complex:
            if struct.pack("dd", a.real, a.imag) != struct.pack("dd", b.real, b.imag):
                return False
        elif id(cls) in _NUMPY_SCALARS:
            if (a.dtype, a.tobytes()) != (b.dtype, b.tobytes()):
                return False
        elif not (cls is int or cls is str or cls is bytes) or a != b:
            return False
    return True
