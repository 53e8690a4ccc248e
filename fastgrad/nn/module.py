"""Modules, and the parameters that they hold."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from fastgrad.autograd.mode import require_outside_private_step
from fastgrad.backend.device.gate import detached
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import tensor


class Parameter(Tensor):
    """A tensor that a module holds and trains. It is a copy of `data`, and tracked by default."""

    _is_state = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)


class Buffer(Tensor):
    """A tensor that a module holds and saves, but does not train. It is a copy of `data`."""

    _is_state = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)


class Mismatch(NamedTuple):
    """The names that a loaded state lacked, and those that the module lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base of layers and models: set attributes in `__init__`, and define `forward`.

    Parameters, buffers and modules are found among the attributes, also in lists, tuples and dicts.
    """

    training = True
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        held, is_state = vars(self).get(name), isinstance(value, Parameter | Buffer)
        if is_state and value is not held:
            require_outside_private_step()
        if isinstance(held, Parameter | Buffer) and not (is_state or value is None):
            kind = type(held).__name__
            raise TypeError(
                f"{name} is a {kind}, and a plain {type(value).__name__} in its place would drop "
                f"out of state_dict(). Assign to {name}.data, or assign {kind}(value)."
            )
        super().__setattr__(name, value)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = (
            repr(value) if name.isdecimal() else f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, Module | int | float | str | tuple) and name != "training"
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def _members(self) -> Iterator[tuple[str, "Tensor | Module"]]:
        """Yield what this module holds at any depth, under every name, in PyTorch's order."""
        return _members(vars(self), "", (id(self),))

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yield each parameter with its dotted name. A tied one comes once."""
        seen = set()
        for name, member in self._members():
            if isinstance(member, Parameter) and id(member) not in seen:
                seen.add(id(member))
                yield name, member

    def parameters(self) -> Iterator[Parameter]:
        """Yield each parameter once."""
        return (parameter for _, parameter in self.named_parameters())

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """Yield this module, named "", and then each one inside it with its dotted name, once.

        They are listed beforehand, so a loop over them may replace layers.
        """
        found: dict[int, tuple[str, Module]] = {id(self): ("", self)}
        for name, member in self._members():
            if isinstance(member, Module):
                found.setdefault(id(member), (name, member))
        return iter(found.values())

    def modules(self) -> Iterator["Module"]:
        """Yield this module, and then each one inside it once."""
        return (module for _, module in self.named_modules())

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` once on each of `modules()`: on a module after those that it holds."""
        unfinished: list[tuple[str, Module]] = []
        for name, module in self.named_modules():
            while unfinished and not name.startswith(unfinished[-1][0]):
                fn(unfinished.pop()[1])
            unfinished.append((name and f"{name}.", module))
        for _, module in reversed(unfinished):
            fn(module)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Train every parameter, or with False freeze it."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the parameters and buffers by name, detached. They share their memory."""
        return {name: t.detach() for name, t in self._members() if isinstance(t, Tensor)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Mismatch:
        """Copy values into the parameters and buffers: all, or none if a name or shape is wrong.

        A tied parameter needs only one of its names. Unless `strict`, the names that only one side
        has are skipped, and returned.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"state_dict must be a mapping, not {type(state_dict).__name__}; "
                "fg.load(path) reads one from a file."
            )
        own = {name: t for name, t in self._members() if isinstance(t, Tensor)}
        sources = {id(t): name for name, t in own.items() if name in state_dict}
        missing = [name for name, t in own.items() if id(t) not in sources]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise ValueError(
                f"The state does not fit this module: it lacks {missing} and has the unknown "
                f"{unexpected}. Pass strict=False to load the rest."
            )
        own = {name: t for name, t in own.items() if name in state_dict}
        values = {name: tensor(detached(state_dict[name]), p.dtype) for name, p in own.items()}
        for name, parameter in own.items():
            if values[name].shape != parameter.shape:
                raise ValueError(
                    f"{name} must have shape {parameter.shape}, but has {values[name].shape}."
                )
        for name, parameter in own.items():
            source = sources[id(parameter)]
            if source != name and not _same(values[name], values[source]):
                raise ValueError(
                    f"{name} and {source} are tied in this module, but differ in the state. "
                    "Untie them, or leave one out of the state."
                )
        for name in sources.values():
            own[name].data = values[name]
        return Mismatch(missing, unexpected)

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and all inside it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Do `train(False)`."""
        return self.train(False)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _members(
    items: Mapping[Any, Any], prefix: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[str, Tensor | Module]]:
    for kind in (Parameter, Buffer):
        for key, item in items.items():
            if isinstance(item, kind):
                yield f"{prefix}{key}", item
    for key, item in items.items():
        if not isinstance(item, (Module, dict, list, tuple)) or id(item) in ancestors:
            continue
        if isinstance(item, Module):
            yield f"{prefix}{key}", item
            inner: Mapping[Any, Any] = vars(item)
        else:
            inner = item if isinstance(item, dict) else dict(enumerate(item))
        yield from _members(inner, f"{prefix}{key}.", (*ancestors, id(item)))
