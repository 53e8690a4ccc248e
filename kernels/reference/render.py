"""Expressions as NumPy calls."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..expression import Expr, Function
from ..interface import Array
from ..locks import imported


@np.errstate(all="ignore")
def render(function: Function, args: Iterable[Any]) -> list[Array]:
    """Return the outputs for arrays that broadcast together."""
    return function.interpret(map(np.asarray, args, (x.dtype for x in function.inputs)), emit)


def emit(node: Expr, *args: Array) -> Any:
    """Return the value of one node."""
    match node.op:
        case "constant":
            return np.array(node.value, node.dtype)
        case "cast" | "fence":
            return args[0].astype(node.dtype)
        case "decay" | "whole_power":
            return (np.exp if node.op == "decay" else np.power)(*args)
        case "bitcast":
            return args[0].view(node.dtype)
    return getattr(np if hasattr(np, node.op) else imported("scipy.special"), node.op)(*args)
