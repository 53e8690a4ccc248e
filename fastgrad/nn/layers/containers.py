"""Modules that hold a list or a dict of others."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, TypeAlias

from fastgrad.nn.module import Module

__all__ = ["ModuleDict", "ModuleList", "Sequential"]

_Named: TypeAlias = "Mapping[str, Module] | ModuleDict | Iterable[tuple[str, Module]]"


def _require_module(container: Module, member: object) -> None:
    if not isinstance(member, Module):
        raise TypeError(f"{type(container).__name__} holds modules, but got {member!r}.")


class ModuleList(Module):
    """A list of modules, named by their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _hold(self, modules: list[Module]) -> Self:
        for module in modules:
            _require_module(self, module)
        for position in range(len(self)):
            delattr(self, str(position))
        vars(self).update({str(position): module for position, module in enumerate(modules)})
        return self

    def _another(self, modules: list[Module]) -> "ModuleList":
        return ModuleList(modules)

    def __iter__(self) -> Iterator[Module]:
        return iter([module for name, module in vars(self).items() if name.isdecimal()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = [*self][index]
        return self._another(chosen) if isinstance(chosen, list) else chosen

    def __setitem__(self, index: int, module: Module) -> None:
        modules = [*self]
        modules[index] = module
        self._hold(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = [*self]
        del modules[index]
        self._hold(modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        return self._hold([*self, *modules])

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before the one at `index`."""
        modules = [*self]
        modules.insert(index, module)
        return self._hold(modules)


class Sequential(ModuleList):
    """Runs its modules one after another."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def _another(self, modules: list[Module]) -> "Sequential":
        return Sequential(*modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """A dict of modules, in the order of insertion. Its keys are its attributes too."""

    def __init__(self, modules: "_Named | None" = None) -> None:
        self.update(() if modules is None else modules)

    def _held(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if isinstance(value, Module)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._held())

    def __len__(self) -> int:
        return len(self._held())

    def __getitem__(self, key: str) -> Any:
        return self._held()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.update({key: module})

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        """Return the modules' names."""
        return self._held().keys()

    def values(self) -> ValuesView[Any]:
        """Return the modules."""
        return self._held().values()

    def items(self) -> ItemsView[str, Any]:
        """Return pairs of a name and a module."""
        return self._held().items()

    def update(self, modules: _Named) -> None:
        """Add or replace modules, from a mapping or from pairs: all, or none if one is refused."""
        added = dict(modules)
        for key, module in added.items():
            _require_module(self, module)
            if not isinstance(key, str):
                raise TypeError(f"A module's name must be a string, but got {key!r}.")
            if not key or "." in key:
                raise KeyError(f"A module's name must not be empty or have a dot, but got {key!r}.")
            if hasattr(self, key) and key not in self:
                raise KeyError(f"{key!r} is an attribute of ModuleDict; choose another name.")
        vars(self).update(added)

    def pop(self, key: str) -> Any:
        """Remove the module of that name, and return it."""
        module = self[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        """Remove every module."""
        for key in self:
            delattr(self, key)
