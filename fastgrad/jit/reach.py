"""Find the Python state that a function can reach, without running any of the user's code.

Code reaches the globals that it names and its closure, and on any object the attributes that any
reached code names. The globals of the code that `libraries.py` trusts are left alone.
"""

import contextvars
import functools
import gc
import importlib
import os
import pickle
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fastgrad.jit.bytecode import uses_of
from fastgrad.jit.introspection import (
    accessors,
    cell_value,
    cells_of,
    class_attribute,
    class_dict,
    class_name,
    dict_getter,
    is_native,
    mro,
)
from fastgrad.jit.libraries import (
    has_no_contents,
    is_compiled_function,
    is_impure,
    is_inert,
    is_library_class,
    is_published,
    is_pure,
    is_reflection,
    is_trusted,
    origin_of,
    reads_state,
)
from fastgrad.jit.snapshot import (
    MISSING,
    Bytes,
    Change,
    Contents,
    Kind,
    Namespace,
    Snapshot,
    Value,
    Watch,
    item_path,
    items_of,
)
from fastgrad.nn.module import Module
from fastgrad.optim.base import Optimizer
from fastgrad.tensor.core import Tensor

MAX_ITEMS = 20_000
MAX_BYTES = 256 << 20


_REFLECTIVE = {"__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
_UNWATCHABLE = {"inplace_version", "tofile", "__globals__", "__closure__", "f_globals", "f_locals"}
_UNWATCHABLE |= {"type()", "writeable"}  # A tracer would give its own, or the first call's.
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__", "__match_args__"}
_SPECIAL = {  # What Python, NumPy and enums look up on a class without the user's naming it.
    *(name for cls in (np.ndarray, float, int, dict, list) for name in dir(cls) if "__" in name),
    *(f"__{name}__" for name in ("call", "getattr", "enter", "exit", "next", "missing", "get")),
    *(f"__{name}__" for name in ("set", "delete", "instancecheck", "subclasscheck", "buffer")),
    *("keys", "_member_map_", "_missing_"),
} - {"__class__", "__doc__", "__init_subclass__", "__setstate__", *_CONSTRUCTORS}
_MEMBER_READERS = {"parameters", "named_parameters", "state_dict", "load_state_dict", "train"}
_MEMBER_READERS |= {"eval", "call_for_per_sample_grads"}
_MEMBER_LISTERS = _MEMBER_READERS | {"modules", "named_modules", "apply", "requires_grad_"}
_OPTIMIZER_STATE = {"state_dict", "load_state_dict", "add_param_group", "_states", "_readings"}
_OPTIMIZER_STATE |= {"grad_norm", "skipped_steps"}
# Watched by `_Walk.optimizer`, or read afresh by each step.
_STEP_STATE = {"param_groups", "_params", "_plan", "_last_settings", "_states", "_complete"}
_STEP_STATE |= {"_defaults", "_readings"}
_STREAM_READERS = {"seed", "spawn", "jumped", "bit_generator", "deepcopy"}
_STREAM_READERS |= {"getstate", "setstate", "get_state", "set_state"}
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class Reach(Snapshot):
    """What a function reaches. With an `obstacle`, the rest is incomplete and proves nothing."""

    def __init__(self, walk: "_Walk", obstacle: str | None) -> None:
        super().__init__(*(([], []) if obstacle else (walk.watches, walk.effects)))
        self.tensors, self.optimizers, self.obstacle = walk.tensors, walk.optimizers, obstacle
        watched = [watch.array for watch in walk.watches if isinstance(watch, Bytes)]
        self.arrays = [np.asarray(x) for x in watched if issubclass(type(x), np.ndarray)]
        self._reached = walk.seen  # So that what was reached weakly stays.


def reach(function: Any, arguments: Mapping[str, Any] | None = None) -> Reach:
    """Take a snapshot of all that `function` can reach, given these `arguments` by name."""
    names = {"_value_", "shape", "dtype"}  # Trusted code reads these.
    while True:  # Newly reached code may name more attributes of the objects passed already.
        walk, count = _Walk(names), len(names)
        try:
            walk.run([*(arguments or {}).items(), ("the function", function)])
        except _Obstacle as obstacle:
            return Reach(walk, str(obstacle))
        if len(names) == count:
            return Reach(walk, None)


class _Obstacle(Exception):
    pass


class _Walk:
    """One pass over all that is reached. It adds to `names`, where "__dict__" stands for all."""

    def __init__(self, names: set[str]) -> None:
        self.names, self.items, self.bytes, self.may_draw = names, 0, 0, False
        self.watches: list[Watch] = []
        self.effects: list[Watch] = []
        self.tensors: list[Tensor] = []
        self.optimizers: list[Optimizer] = []
        self.seen: dict[int, Any] = {}
        self.stored: set[str] = set()
        self.classes: set[tuple[int, bool]] = set()
        self.globals: dict[int, tuple[Any, Kind, set[str]]] = {}
        self.queue: deque[tuple[str, Any, str]] = deque()
        self.path = self.library = ""  # What is being visited, and the library object it is inside.

    @property
    def kind(self) -> Kind:
        return "cache" if self.library else "python"

    def run(self, roots: Iterable[tuple[str, Any]]) -> None:
        importlib.import_module("numpy.random")  # NumPy would load it only at the first draw.
        self.push_all(roots)
        while self.queue:
            self.path, value, self.library = self.queue.popleft()
            self.visit(value)
        if named := self.names & _UNWATCHABLE:
            raise _Obstacle(f"it uses `{min(named)}`")
        for space, kind, names in self.globals.values():
            self.watches.append(watch := Namespace("", kind, space, names, False))
            watch.is_foreign = self.is_never_stored
        if self.may_draw:  # Otherwise a draw there is another thread's.
            self.stream("the global generator of `numpy.random`", np.random.mtrand._rand)
            self.stream("the global generator of `random`", vars(random)["_inst"])

    def stop(self, what: str) -> None:
        whole = self.library and f"{self.library}, whose contents cannot be watched"
        raise _Obstacle(whole or f"`{self.path}` {what}")

    def push(self, path: str, value: Any) -> None:
        self.items += 1
        if self.items > MAX_ITEMS:
            self.stop(f"brings what must be watched to more than {MAX_ITEMS} items")
        if type(value) is str:
            self.text(value)
        if value is not MISSING and id(value) not in self.seen:
            self.seen[id(value)] = value
            self.queue.append((path if len(path) < 99 else f"...{path[-80:]}", value, self.library))

    def text(self, text: str) -> None:
        """Note the attributes that a string names, as a format or in a call of `getattr`."""
        if "{" in text:
            self.names.update(re.findall(r"\.(\w+)(?=[^{}]*})", text))
        elif text.isidentifier() and self.reflects:
            self.names.add(text)

    def push_all(self, pairs: Iterable[tuple[str, Any]]) -> None:
        for path, value in pairs:
            self.push(path, value)

    def value(self, path: str, *access: Any) -> None:
        self.watches.append(watch := Value(Change(f"`{path}`", self.kind), *access))
        self.push(path, watch.saved)

    def namespace(
        self, path: str, space: Any, names: set[str], closed: bool = False, cls: Any = None
    ) -> Namespace:
        self.watches.append(watch := Namespace(f"{path}.", self.kind, space, names, closed, cls))
        watch.is_foreign = self.is_never_stored
        self.push_all((f"{path}.{name}", value) for name, value in watch.saved.items())
        return watch

    def is_never_stored(self, name: str) -> bool:
        """Return whether no reached code can assign to a global or attribute of that name."""
        return not (self.reflects or name in self.stored or name == "training" or name[:1] == "_")

    def screen(self, name: str) -> None:
        """Stop at trusted code that depends on more than its arguments, and note reflection."""
        if is_impure(name) or (origin_of(name) == "standard" and not is_pure(name)):
            self.stop(f"uses {name.removesuffix('()')}, whose results or effects cannot be watched")
        self.may_draw |= name.startswith(("scipy", "numpy.random", "random", "statistics"))
        if is_reflection(name):
            self.names.add("__dict__")

    def visit(self, value: Any) -> None:
        cls = type(value)
        name, base = class_name(cls), next(filter(is_native, mro(cls)))
        self.may_draw |= name.startswith("scipy")
        if cls is types.FunctionType:
            self.function(value)
        elif issubclass(cls, type):
            if is_library_class(value):
                self.screen(f"{class_name(value)}()")
            self.enter(class_name(value), f"the class {class_name(value)}")
            self.visit_class(value, constructed=True)
            self.visit_class(cls)
        elif issubclass(cls, types.ModuleType):
            self.visit_class(cls)
            self.module(dict_getter(value)())
        elif issubclass(cls, getattr(sys.modules.get("cupy"), "ndarray", ())):
            self.stop("is a CuPy array; pass it as an argument, or wrap it in fg.asarray")
        elif value is os.environ:
            self.watches.append(Contents(self.path, self.kind, vars(value)["_data"], dict))
        elif cls is base and is_compiled_function(name):
            self.compiled_function(value)
        elif is_inert(name) or is_inert(class_name(base)):
            if name.startswith("pathlib"):  # Some of its methods reach the disk.
                self.visit_class(cls)
            elif name.endswith("GenericAlias"):  # Calling `A[int]` calls `A`.
                self.push(self.path, value.__origin__)
        elif class_attribute(cls, "is_jitted") is True:
            self.push(self.path, object.__getattribute__(value, "__wrapped__"))
        elif issubclass(cls, random.Random | np.random.Generator | np.random.RandomState):
            self.generator(value)
        elif value is not sys.stdout and value is not sys.stderr:
            if callable(value) and is_published(value, name.rpartition(".")[0]):
                return  # It is as good as a trusted function, as `scipy.stats.norm` is.
            self.enter(name, f"a {name.partition('.')[0]} {name.rpartition('.')[2]}")
            self.contents(value, base)
            self.visit_class(cls)
            self.instance(value, base)

    def enter(self, name: str, what: str) -> None:
        """Note whether what comes next is a library's own state, or the user's again."""
        origin = origin_of(name)
        if origin == "user":
            self.library = ""
        elif origin in ("installed", "numpy", "scipy") and name != "numpy.ndarray":
            self.library = self.library or f"`{self.path}` is {what}"

    def function(self, function: Any) -> None:
        code, module = function.__code__, str(dict.get(function.__globals__, "__name__"))
        if function is os.getenv:
            self.push("os.environ", os.environ)
        elif not is_trusted(module):
            # A dataclass's generated methods read only its fields, which are all watched anyway.
            if not code.co_qualname.startswith("__create_fn__") or code.co_name == "__init__":
                self.enter(module, f"a function of {module.partition('.')[0]}")
                self.users_function(function)
        else:
            self.screen(f"{module}.{code.co_qualname}")
            if is_published(function, function.__module__) or is_published(function, module):
                self.names.add(code.co_name)  # As np.sum(x) calls x.sum().
                return
            self.push_all(
                (n, cell_value(cell)) for n, cell in cells_of(function) if "cache" not in n
            )
            self.namespace(self.path, vars(function), self.names & vars(function).keys())

    def users_function(self, function: Any) -> None:
        name, uses = function.__code__.co_name, uses_of(function.__code__)
        # What is being constructed has had all its constructors visited.
        self.names |= uses.attributes - (_CONSTRUCTORS if name in _CONSTRUCTORS else set())
        self.stored |= uses.stored
        for text in uses.strings:
            self.text(text)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part) is not None:
                self.value(f"{name}.{part}", *accessors(function, part))
        self.namespace(name, vars(function), self.wanted(vars(function)), self.reflects)
        for name, cell in cells_of(function):
            if name == "__class__" and issubclass(type(cell_value(cell)), type):  # For super().
                self.visit_class(cell.cell_contents)
            else:
                self.value(name, *accessors(cell, "cell_contents"))
        for name in uses.globals:
            if self.lookup(function.__globals__, name, self.kind) is MISSING:
                self.lookup(function.__builtins__, name, self.kind)
        package = str(dict.get(function.__globals__, "__package__") or "").split(".")
        for name in uses.imports:  # It may be relative to any package above.
            for above in (package[:i] for i in range(len(package) + 1)):
                for parts in ([name], [name.partition(".")[0]]):
                    self.lookup(sys.modules, ".".join(filter(None, above + parts)), "cache")

    def lookup(self, space: Any, name: str, kind: Kind) -> Any:
        self.globals.setdefault(id(space), (space, kind, set()))[2].add(name)
        self.push(name, value := dict.get(space, name, MISSING))
        return value

    def compiled_function(self, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if owner is not None and type(owner) is not types.ModuleType:
            self.names.add(name)
            self.push(self.path, owner)
        elif name.endswith("(vectorized)"):  # From np.frompyfunc.
            self.push_all((self.path, part) for part in gc.get_referents(function))
        elif module := getattr(function, "__module__", None):
            self.screen(f"{module}.{name}")
            self.names.update([name] if module.startswith("numpy") else [])

    @property
    def reflects(self) -> bool:
        return not self.names.isdisjoint(_REFLECTIVE)

    def wanted(self, space: Any, everything: bool = False) -> set[str]:
        """Return the names to watch in `space`, present or not."""
        keys = list(dict.keys(space)) if everything or self.reflects else ()
        return self.names | {key for key in keys if not str(key).startswith("__")}

    def module(self, space: Any) -> None:
        name = str(space.get("__name__"))
        if not is_trusted(name):
            self.enter(name, f"the module {name}")
            self.namespace(self.path, space, self.wanted(space) | {"__getattr__"}, self.reflects)
            return
        self.may_draw |= name.startswith("scipy.")
        found = {key: space[key] for key in sorted(self.names & space.keys())}
        self.push_all((f"{self.path}.{key}", value) for key, value in found.items())
        data = {k for k, v in found.items() if not (callable(v) or type(v) is types.ModuleType)}
        unloaded = self.names & {"io", "datasets"} if name == "scipy" else set()
        self.namespace(self.path, space, data | unloaded)

    def visit_class(self, cls: Any, constructed: bool = False) -> None:
        """Watch the methods and attributes of `cls`, and its constructors if it may be called."""
        if (id(cls), constructed) in self.classes:
            return
        self.classes.add((id(cls), constructed))
        extra = _SPECIAL | {"forward", "training"} if issubclass(cls, Module) else set(_SPECIAL)
        if constructed or self.reflects or "__class__" in self.names:
            extra |= _CONSTRUCTORS
        trusted = list(filter(is_library_class, mro(cls)))
        if not is_library_class(cls):
            change = Change(f"the bases of `{class_name(cls)}`", self.kind)
            self.watches.append(Value(change, partial(mro, cls)))
        for parent in trusted:
            name, space = class_name(parent), class_dict(parent)
            for method in sorted(self.names & space.keys()):
                if is_impure(f"{name}.{method}"):
                    self.screen(f"{name}.{method}")
            if name.startswith("fastgrad"):  # Its methods call one another's overrides.
                extra |= {key for key in list(space) if "__" not in key} - _MEMBER_READERS
        if issubclass(cls, Module) and self.names & _MEMBER_READERS:
            extra |= {"parameters", "named_parameters", *(["train"] * ("eval" in self.names))}
        active = any(reads_state(parent) for parent in trusted) and not issubclass(cls, Module)
        for parent in mro(cls):
            if not is_library_class(parent):
                space, path = class_dict(parent), class_name(parent).rpartition(".")[2]
                names = self.wanted(space, active) | extra
                watch = self.namespace(path, space, names, self.reflects, parent)
                if any(type(value) is classmethod for value in watch.saved.values()):
                    self.visit_class(cls, constructed=True)
                if type(positional := watch.saved.get("__match_args__")) is tuple:
                    self.names.update(name for name in positional if type(name) is str)

    def contents(self, value: Any, base: Any) -> None:
        """Watch the part of `value` that its built-in class `base` holds."""
        path, name = self.path, class_name(base)
        if base in (list, set, deque, dict, defaultdict, OrderedDict):
            if base is OrderedDict and not all(is_native(type(k)) for k, _ in items_of(value)):
                self.stop("is an OrderedDict whose keys hash themselves")
            if base.__len__(value) > MAX_ITEMS:
                self.stop(f"has more than {MAX_ITEMS} items")
            self.watches.append(watch := Contents(path, self.kind, value, base))
            for key, item in watch.saved:
                self.push(item_path(path, key), item)
                if issubclass(base, dict):
                    self.push(item_path(path, MISSING), key)
            if base is defaultdict:
                factory = partial(vars(base)["default_factory"].__get__, value)
                self.value(f"{path}.default_factory", factory)
        elif issubclass(base, tuple | frozenset):
            self.push_all((f"{path}[{i}]", item) for i, item in enumerate(base.__iter__(value)))
        elif base is bytearray or issubclass(base, np.ndarray):
            if np.asarray(value).dtype.hasobject:
                self.stop("is an array of objects, whose contents cannot be watched")
            self.bytes += np.asarray(value).nbytes
            if self.bytes > MAX_BYTES:
                raise _Obstacle(
                    f"`{path}` brings the arrays to compare on each call to over {MAX_BYTES >> 20} "
                    "MB; pass it as an argument, or wrap it in fg.asarray"
                )
            self.watches.append(Bytes(path, value))
        elif base in _PARTS:
            if base is types.MethodType:
                path = "self" if path == "the function" else path
                if type(value.__func__) is types.FunctionType:
                    self.names.add(value.__func__.__name__)
            self.push_all((path, vars(base)[part].__get__(value)) for part in _PARTS[base])
        elif base is contextvars.ContextVar:
            self.value(f"{path}.get()", value.get, value.set)
        elif base is weakref.ref:
            self.push(f"{path}()", weakref.ref.__call__(value))
        elif name == "functools._lru_cache_wrapper":
            change = Change(f"the cache of `{path}`", "cache")
            self.watches.append(Value(change, lambda: value.cache_info().currsize))
            misses = Value(change, lambda: value.cache_info().misses, lambda _: value.cache_clear())
            self.effects.append(misses)
            for part in gc.get_referents(value):  # The function, and the results that it keeps.
                held = list(part.values()) if type(part) is dict else [part]
                self.push_all((path, x) for x in held if "_lru_list" not in class_name(type(x)))
        elif base is types.MappingProxyType or name.startswith("operator."):
            self.screen(name)
            self.push_all((path, part) for part in gc.get_referents(value))
        elif base is np.void or not (has_no_contents(name) or issubclass(base, np.generic)):
            self.stop(f"is a {name.removeprefix('builtins.')}, whose contents cannot be watched")

    def instance(self, value: Any, base: Any) -> None:
        """Watch the slots and the `__dict__` of `value`."""
        cls, path, read = type(value), self.path, dict_getter(value)
        if cls is base and not read:
            return
        trusted = list(filter(is_library_class, mro(cls)))
        for parent in trusted:
            self.screen(class_name(parent))
        if issubclass(cls, Tensor):
            self.tensors.append(value)
            own = {name for parent in trusted for name in class_dict(parent)}
            self.namespace(path, read(), self.wanted(read()) - own)
            return
        everything = self.reflects or any(map(reads_state, trusted))
        everything |= class_attribute(cls, "__dataclass_fields__") is not None
        if cls is not base:
            change = Change(f"`{path}.__class__`", self.kind)
            self.watches.append(Value(change, partial(type, value)))
        for parent in mro(cls):
            for name, slot in items_of(class_dict(parent)):
                is_slot = type(slot) is types.MemberDescriptorType and not is_native(parent)
                if is_slot and (everything or name in self.names):
                    access = slot.__get__, slot.__set__, slot.__delete__
                    self.value(f"{path}.{name}", *(partial(method, value) for method in access))
        if not read:
            if vars(type)["__dictoffset__"].__get__(cls):
                self.stop("hides its attributes")
            return
        self.watches.append(Value(Change(f"`{path}.__dict__`", self.kind), read))
        space, closed = read(), everything
        names = self.wanted(space, everything)
        if issubclass(cls, Optimizer):
            names, closed = self.optimizer(value, space, names), False
        elif issubclass(cls, Module):
            lists = self.names & _MEMBER_LISTERS
            members = {name for name, item in items_of(space) if lists or _holds_members(item)}
            names, closed = names | members | {"training", "forward"}, True
        watch = self.namespace(path, space, names, closed)
        cached = functools.cached_property
        watch.lazy = {name for name in names if type(class_attribute(cls, name)) is cached}

    def optimizer(self, optimizer: Any, space: Any, names: set[str]) -> set[str]:
        """Watch what `step` does not read afresh. Return the other attributes to watch."""
        self.optimizers.append(optimizer)
        path, groups = f"{self.path}.param_groups", space["param_groups"]
        tensors = [param for param in space["_params"] if issubclass(type(param), Tensor)]
        if named := self.names & _OPTIMIZER_STATE:
            self.stop(f"is an optimizer, and the function uses `{min(named)}`")
        if "param_groups" in self.names and len(tensors) < len(space["_params"]):
            self.stop("holds bare arrays, and the function uses `param_groups`")
        self.push_all((f"{path}[...]['params'][...]", tensor) for tensor in tensors)
        self.watches.append(Contents(path, "python", space["_params"], list))
        is_read = self.reflects or self.names & {"lr", "param_groups"}
        options = self.watches if is_read else self.effects
        options.append(Namespace(f"{self.path}.", "python", space, {"param_groups"}, False))
        options.append(Contents(path, "python", groups, list))
        for i, group in enumerate(groups):
            options.append(Contents(f"{path}[{i}]", "python", group, dict))
            for key, option in items_of(group):
                where = item_path(f"{path}[{i}]", key)
                if key != "params" and is_read:
                    self.push(where, option)
                elif type(option) is list:
                    watches = self.watches if key == "params" else options
                    watches.append(Contents(where, "python", option, list))
        return names - _STEP_STATE

    def generator(self, generator: Any) -> None:
        self.screen(class_name(type(generator)))
        if named := self.names & _STREAM_READERS:
            self.stop(f"is a random generator, and the function uses `{min(named)}`")
        if not is_library_class(type(generator)):
            self.stop("is a random generator of a class whose draws cannot be watched")
        self.stream(f"the generator `{self.path}`", generator)

    def stream(self, path: str, generator: Any) -> None:
        read: Any
        write: Any
        if isinstance(generator, random.Random):
            read, write = generator.getstate, generator.setstate
        elif isinstance(generator, np.random.RandomState):
            read, write = partial(generator.get_state, legacy=False), generator.set_state
        else:
            read, write, _ = accessors(generator.bit_generator, "state")
        self.effects.append(
            Value(
                Change(path, "draw"), lambda: pickle.dumps(read()), lambda s: write(pickle.loads(s))
            )
        )


def _holds_members(value: Any) -> bool:
    """Return whether `Module.parameters` may find something in `value`."""
    items, seen = [value], set()
    for item in items:
        if issubclass(type(item), Module) or class_attribute(type(item), "_is_state") is True:
            return True
        if issubclass(type(item), list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            items += gc.get_referents(item)
    return False
