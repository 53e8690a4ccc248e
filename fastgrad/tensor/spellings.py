"""Each elementwise function as a method too, and in place, as PyTorch spells them.

Type checkers read `spellings.pyi`, which `make generated` writes.
"""

import functools
from collections.abc import Callable
from typing import Any

from fastgrad.tensor import elementwise, ufuncs
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.writes import write_out


@functools.cache
def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def in_place(x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return write_out(function(x, *args, **kwargs), x)

    in_place.__name__ = in_place.__qualname__ = f"{function.__name__}_"
    in_place.__module__ = "fastgrad"
    in_place.__doc__ = f"Write `fastgrad.{function.__name__}(x, ...)` to `x`, and return `x`."
    return in_place


_FUNCTIONS = {name: function for name, function in vars(ufuncs).items() if name[0] != "_"} | {
    name: getattr(elementwise, name) for name in ("clip", "clamp", "round", "logit", "nan_to_num")
}
_IN_PLACE = {f"{name}_": _in_place(function) for name, function in _FUNCTIONS.items()}

Spellings = type("Spellings", (), _FUNCTIONS | _IN_PLACE)
globals().update(_IN_PLACE)
__all__ = list(_IN_PLACE)
