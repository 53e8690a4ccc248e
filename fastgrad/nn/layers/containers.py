"""Modules that hold a list of others."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from fastgrad.nn.module import Module

__all__ = ["ModuleList", "Sequential"]


class ModuleList(Module):
    """A list of modules, named by their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _hold(self, modules: list[Module]) -> Self:
        for module in modules:
            if not isinstance(module, Module):
                raise TypeError(f"{type(self).__name__} holds modules, but got {module!r}.")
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
