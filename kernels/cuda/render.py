"""Expressions as CUDA C++ statements, with the helpers in maths.cuh."""

import math
from collections.abc import Iterable

from ..expression import Expr, Function, fence, trace
from ..formulas.elementary import SIMPLE_POWERS, expansion
from .loader import c_type

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
    "left_shift": "<<",
    "right_shift": ">>",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_WRAPPING = "add", "subtract", "multiply", "left_shift"  # Signed integers must not overflow.
_LIBRARY = {
    **{name: name for name in ("sqrt", "cbrt", "hypot", "fma", "fabs", "copysign", "whole_power")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf")},
    **{name: name for name in ("floor", "ceil", "trunc", "rint", "fmod", "erfc")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
    "decay": "exp",
    "gammaln": "gammaln",
}


def type_of(node: Expr) -> str:
    return "bool" if node.dtype == bool else c_type(node)


def literal(number: float) -> str:
    if isinstance(number, int):
        return str(int(number)) if abs(number) < 2**31 else f"{number % 2**64}ull"
    if math.isfinite(number):
        return repr(number)
    return "not_a_number()" if math.isnan(number) else "-" * (number < 0) + "infinity()"


class Body:
    """The statements of one C++ function, in which each node is a constant."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._factors: dict[str, tuple[str, ...]] = {}

    def __str__(self) -> str:
        return "".join(f"\n        {line}" for line in self.lines) + "\n   "

    def declare(self, node: Expr, text: str) -> str:
        """Give a name to `text`, in the type of `node`."""
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {type_of(node)} {name} = {text};")
        return name

    def assign(self, places: Iterable[str], values: Iterable[str]) -> "Body":
        self.lines += [f"{place} = {value};" for place, value in zip(places, values, strict=False)]
        return self

    def emit(self, node: Expr, *args: str) -> str:
        """Write one node, and return its name."""
        if (text := self._text(node, *args)) is None:
            return expansion(node).interpret(args, self.emit)[0]
        name = self.declare(node, text)
        if node.op == "multiply" and node.dtype.kind == "f":
            self._factors[name] = args
        return name

    def power_by_cases(self, node: Expr, x: str, y: str) -> str:
        """Write a power whose exponent neighbouring threads share, so that a branch is cheap."""
        name = f"v{len(self.lines)}"
        self.lines.append(f"{type_of(node)} {name};")
        for exponent, formula in SIMPLE_POWERS.items():
            self.lines.append(f"if ({y} == {exponent}) {{")
            (result,) = trace(formula, node.dtype).interpret([x], self.emit)
            self.assign([name], [self.emit(fence(node), result)])
            self.lines.append("} else")
        self.lines.append(f"{name} = pow({x}, {y});")
        return name

    def _text(self, node: Expr, *args: str) -> str | None:
        is_integer = node.dtype.kind in "iu"
        match node.op:
            case "constant":
                return literal(node.value)
            case "fence" if args[0] in self._factors:
                return f"unfused_product({', '.join(self._factors[args[0]])})"
            case "cast" | "fence" | "positive":
                return args[0]
            case "bitcast":
                return f"bit_cast<{type_of(node)}>({args[0]})"
            case "where":
                return "{} ? {} : {}".format(*args)
            case "invert":
                return f"{'~' if is_integer else '!'}{args[0]}"
            case "negative":
                return f"0 - wrapping({args[0]})" if is_integer else f"-{args[0]}"
            case op if op in _WRAPPING and is_integer:
                return f"wrapping({args[0]}) {_OPERATORS[op]} wrapping({args[1]})"
            case op if op in _OPERATORS:
                return f"{args[0]} {_OPERATORS[op]} {args[1]}"
            case op if op in _LIBRARY and node.dtype.kind == "f":
                return f"{_LIBRARY[op]}({', '.join(args)})"
        return None


def render(function: Function, inputs: Iterable[str], outputs: Iterable[str]) -> Body:
    """Return statements that read the C++ expressions `inputs`, and assign to `outputs`.

    Extra names at the end of `inputs` or `outputs` are ignored.
    """
    body = Body()
    args = list(map(body.declare, function.inputs, inputs))
    return body.assign(outputs, function.interpret(args, body.emit))
