"""What an elementwise operation is: a forward function, and a gradient rule for each input.

A rule takes the result's gradient `g`, then the values that it needs, by name: the inputs `x`, `y`
and `z`, and the result `out`. Those, and no others, are saved for it.

A rule may also be given tensors, for higher derivatives, or symbolic values, to be compiled. So it
calls NumPy and other operations, and chooses with `numpy.where`.
"""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.choice import library, library_of
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.launch.elementwise import fused, on_small
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true, mask_and, negated
from fastgrad.backend.layout.memory import compact
from fastgrad.ops.base import OUT, Op, bind

Rule = Callable[..., Array]

_POSITIONS = {"x": 0, "y": 1, "z": 2, "out": OUT}


@functools.cache  # Some operations, such as a cast, are made anew for each call.
def _saved_by(rule: CodeType) -> tuple[int, ...]:
    first, *needed = rule.co_varnames[: rule.co_argcount]
    if first != "g" or needed - _POSITIONS.keys():
        raise TypeError("A gradient rule must take g, then any of x, y, z and out.")
    return tuple(_POSITIONS[name] for name in needed)


class Elementwise(Op):
    """An operation whose inputs broadcast together, and whose entries do not interact."""

    needs_equal_masks = True
    """Whether masked inputs of one shape must have the same mask."""

    def __init__(
        self, forward: Callable[..., Array], *rules: Rule, name: str = "", fresh: bool = False
    ) -> None:
        self.name, self.fresh = name or forward.__name__, fresh
        self.forward, self.rules = forward, rules
        bare = [getattr(rule, "__wrapped__", rule) for rule in rules]
        self.small_forward = on_small(forward)
        # With two inputs, one may be a float16 that needs wider arithmetic.
        self.small_rules = bare if len(rules) == 1 else list(map(on_small, rules))
        if saves := [_saved_by(rule.__code__) for rule in bare]:
            vars(self)["saves"] = saves.__getitem__  # Quicker than a method.

    def __call__(self, x: Any) -> Any:
        """Apply an operation of one operand within a rule, which may have been given tensors."""
        return self.forward(x) if type(x) is np.ndarray else bind(x, self)

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self.rules[index](grad, *saved)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return kept

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        valid = common_mask(inputs, masks)
        return on_valid(self.forward, inputs, valid), valid


def fused_op(
    forward: Callable[..., Array], *rules: Rule, name: str = "", least: int | None = None
) -> Elementwise:
    """Return an operation whose forward function and rules each run as one kernel, by `fused`."""
    name = name or forward.__name__
    if len(rules) != (getattr(forward, "nin", 0) or forward.__code__.co_argcount):
        raise TypeError(f"{name} needs a gradient rule for each of its inputs.")
    return Elementwise(*(fused(f, least) for f in (forward, *rules)), name=name, fresh=True)


def like(g: Array, value: Any, dtype: Any = None) -> Array:
    """Return a rule's operand, perhaps an integer or a scalar, in `g`'s library and dtype."""
    if isinstance(value, int | float | np.generic):
        return library_of(g).asarray(value, dtype or g.dtype)
    return value.astype(dtype or g.dtype, copy=False)


def common_mask(inputs: Sequence[Array], masks: Sequence[Array | None]) -> Array:
    """Return where all of the inputs are valid, in the shape that they broadcast to."""
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in inputs))
    given = (broadcast_mask(mask, shape) for mask in masks if mask is not None)
    return functools.reduce(mask_and, given)


def on_valid(forward: Callable[..., Array], inputs: Sequence[Array], valid: Array) -> Array:
    """Return `forward(*inputs)`, with the warnings and errors of the valid entries alone."""
    if library() is not np or is_all_true(valid):  # A GPU raises no floating-point warnings.
        return forward(*inputs)
    under: Any = "ignore" if np.geterr()["under"] == "ignore" else "raise"
    try:
        with np.errstate(all="raise", under=under):
            return forward(*inputs)
    except FloatingPointError:
        pass
    if not valid.any():
        with np.errstate(all="ignore"):
            return forward(*(np.ones_like(x) if isinstance(x, np.ndarray) else x for x in inputs))
    # A valid entry stands in for the hidden ones, since it can raise no new warning.
    first = np.unravel_index(valid.argmax(), valid.shape)
    shape = valid.shape
    safe = (select(valid, x, np.broadcast_to(x, shape)[first]) if np.ndim(x) else x for x in inputs)
    return forward(*safe)


class Where(Elementwise):
    """Takes each entry, and its validity, from input 1 where input 0 holds, else from input 2."""

    drops = True
    needs_equal_masks = False

    def __init__(self) -> None:
        super().__init__(
            _choose,
            lambda g: np.zeros_like(g),
            lambda g, x: np.where(x, g, 0),
            lambda g, x: np.where(x, 0, g),
            name="where",
            fresh=True,
        )

    @staticmethod
    def chosen(index: int, condition: Array, shape: Shape) -> Array:
        """Return where a result of that `shape` comes from input `index`."""
        return broadcast_mask(condition if index == 1 else negated(condition), shape)

    def masked_vjp(
        self, index: int, grad: Array, kept: Array | None, shape: Shape, *saved: Array
    ) -> tuple[Array, Array | None]:
        chosen = self.chosen(index, saved[0], grad.shape)
        return select(chosen, grad), mask_and(kept, chosen)

    def masked(self, inputs: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, Array]:
        result, (known, *sides) = self.forward(*inputs), masks
        valid = sides[0]
        if sides[0] is not sides[1]:
            condition = compact(inputs[0])
            x, y = (True if side is None else compact(side) for side in sides)
            valid = (condition & x) | (~condition & y)
        known = known if known is None else broadcast_mask(known, result.shape)
        return result, mask_and(known, broadcast_mask(valid, result.shape))


def _choose(condition: Array, x: Array, y: Array) -> Array:
    dtype = np.result_type(*(getattr(side, "dtype", side) for side in (x, y)))
    if dtype.kind == "f" and recording():  # A scalar may be a tracer, which must stay one.
        return library().where(condition, x, y)
    # NumPy's `where` would wrap a Python integer that does not fit.
    x, y = (dtype.type(side) if np.isscalar(side) else side for side in (x, y))
    if np.isscalar(y) and not np.isscalar(x):
        return select(condition, x.astype(dtype, copy=False), y)
    return np.where(condition, x, y)


where = Where()


def cast(dtype: np.dtype[Any], order: str) -> Elementwise:
    """A copy in that dtype and memory order."""
    return Elementwise(lambda x: x.astype(dtype, order), lambda g: g, name="copy")
