"""Modules, and the parameters that they hold."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import asarray


class Parameter(Tensor):
    """A tensor that a module holds and trains. It is a copy of `data`, and tracked by default."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)


class Module:
    """The base of layers and models: set attributes in `__init__`, and define `forward`.

    Parameters and modules are found among the attributes, also inside lists, tuples and dicts.
    """

    training = True
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _members(self) -> Iterator[tuple[str, "Parameter | Module"]]:
        """Yield what this module holds at any depth, under every name, in PyTorch's order."""
        yield from _members(vars(self), "", (self,))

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

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the parameters by name, detached. As in PyTorch, they share their memory."""
        return {name: p.detach() for name, p in self._members() if isinstance(p, Parameter)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy values into the parameters: all of them, or none if a name or shape is wrong."""
        own = self.state_dict()
        if own.keys() != state.keys():
            raise ValueError(
                f"The state does not fit this module: it lacks {sorted(own.keys() - state.keys())}"
                f" and has the unknown {sorted(state.keys() - own.keys())}."
            )
        values = {name: asarray(state[name]).astype(p.dtype) for name, p in own.items()}
        for name, parameter in own.items():
            if values[name].shape != parameter.shape:
                raise ValueError(
                    f"{name} must have shape {parameter.shape}, but has {values[name].shape}."
                )
        for name, parameter in own.items():
            parameter.data = values[name]

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and all inside it."""
        for module in (self, *(member for _, member in self._members())):
            if isinstance(module, Module):
                module.training = mode
        return self

    def eval(self) -> Self:
        """Do `train(False)`."""
        return self.train(False)


def _members(
    items: Mapping[Any, Any], prefix: str, ancestors: tuple[Any, ...]
) -> Iterator[tuple[str, Parameter | Module]]:
    yield from ((f"{prefix}{key}", p) for key, p in items.items() if isinstance(p, Parameter))
    for key, item in items.items():
        if any(item is ancestor for ancestor in ancestors):
            continue
        if isinstance(item, Module):
            yield f"{prefix}{key}", item
            inner: Mapping[Any, Any] = vars(item)
        elif isinstance(item, dict | list | tuple):
            inner = item if isinstance(item, dict) else dict(enumerate(item))
        else:
            continue
        yield from _members(inner, f"{prefix}{key}.", (*ancestors, item))
