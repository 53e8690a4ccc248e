"""A function of each entry."""

from collections.abc import Sequence

from ..expression import Function
from ..interface import Array
from .render import render


def elementwise(function: Function, inputs: Sequence[Array], out: Array) -> None:
    (out[...],) = render(function, inputs)
