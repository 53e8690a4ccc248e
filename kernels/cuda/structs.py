"""Generates the C++ struct for a formula, which a kernel takes as a template argument.

Each function returns its struct's name. The kernel's `.cu` file says what it expects of the struct.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..expression import Expr, Function
from ..formulas.folds import Reduction, Terms, run_passes, traced
from ..formulas.rescaling import in_range
from ..formulas.updates import UpdateRule
from ..reference.render import emit as evaluate
from .loader import define
from .render import Body, literal, render, type_of

_COMBINE = {"add": "Add", "multiply": "Multiply", "max": "Larger", "min": "Smaller"}


@functools.cache
def function_struct(function: Function) -> str:
    count, kind = len(function.inputs), type_of(function.inputs[0])
    body = render(function, (f"x[{i}]" for i in range(count)), ["result"])
    return define(
        "function",
        f"static constexpr int INPUTS = {count};",
        f"__device__ static void apply(const {kind} (&x)[INPUTS], {kind}& result) {{{body} }}",
    )


@functools.cache
def rule_struct(rule: UpdateRule, dtype: np.dtype[Any]) -> str:
    parts = rule.traced(dtype)
    own, members = _members("c", parts.prepare.outputs)
    settings = ["scalar", "lr", *(f"options[{i}]" for i in range(len(rule.options)))]
    moments = [f"moments[{m}]" for m in range(rule.moments)]
    prepare = render(parts.prepare, settings, own)
    apply = render(parts.apply, [*own, "param", "grad", *moments], ["param", *moments])
    advance = render(parts.advance, [*settings, "squares"], ["scalar"])
    given = "double lr, const Options& options"
    return define(
        rule.name,
        f"using T = {type_of(parts.apply.inputs[-1])};",
        f"static constexpr int WRITTEN = {len(parts.apply.outputs)};",
        f"static constexpr bool USES_SQUARES = {parts.uses_squares:d};",
        *members,
        f"__device__ void prepare(double scalar, {given}) {{{prepare} }}",
        f"__device__ void apply(T& param, T grad, T (&moments)[3]) const {{{apply} }}",
        f"__device__ static void advance(double& scalar, {given}, double squares) {{{advance} }}",
    )


@functools.cache
def reducer_struct(reduction: Reduction, dtype: np.dtype[Any]) -> str:
    rescales = reduction.degree is not None and dtype == np.float64
    if dtype.itemsize < 4:  # C++ promotes these, and they share a struct.
        dtype = np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    is_bulky = rescales or (reduction.cost > 3 and dtype != np.float32)  # It needs more registers.
    parts = traced(in_range(reduction) if rescales else reduction, dtype)
    state, members = _members("s", parts.summarize.outputs, _empty_state(parts.summarize))
    summarize = _summarize(parts.summarize, state)
    merge = render(parts.merge, [*state, *(f"other.{field}" for field in state)], state)
    members += [
        f"static constexpr bool HAS_STATE = {bool(state):d};",
        f"static constexpr bool IS_BULKY = {is_bulky:d};",
        f"static constexpr bool READS_GRADS = {reduction.entry_grads:d};",
        f"__device__ double count() const {{ return {state[0] if state else 1}; }}",
        "template <typename Batch>",
        f"__device__ void summarize(const Batch& xs, const Batch& grads) {{{summarize} }}",
        f"__device__ void merge(const Self& other) {{{merge} }}",
    ]
    if parts.apply is None:
        finish = render(parts.finish, [*state, "ddof", "0"], ["result"])
        members.append(f"__device__ void finish(double ddof, Result& result) const {{{finish} }}")
        return define(reduction.name, *members)
    own, coefficients = _members("c", parts.finish.outputs)
    finish = render(parts.finish, [*state, "ddof", "grad"], [f"map.{name}" for name in own])
    apply = render(parts.apply, [*(f"map.{name}" for name in own), "x", "grad"], ["x"])
    return define(
        reduction.name,
        *members,
        f"struct Map {{ {' '.join(coefficients)} }};",
        f"__device__ void finish(double ddof, double grad, Map& map) const {{{finish} }}",
        "template <typename T>",
        f"__device__ static void apply(const Map& map, T& x, T grad) {{{apply} }}",
    )


def _members(
    prefix: str, nodes: Sequence[Expr], initial: Sequence[Any] = ()
) -> tuple[list[str], list[str]]:
    """Return a name and a declaration for each node."""
    names = [f"{prefix}{i}" for i in range(len(nodes))]
    values = [f" = {literal(value.item())}" for value in initial] or [""] * len(nodes)
    members = zip(nodes, names, values, strict=True)
    return names, [f"{type_of(node)} {name}{value};" for node, name, value in members]


@np.errstate(all="ignore")
def _empty_state(summarize: Function) -> list[Any]:
    return run_passes(
        summarize,
        lambda node, *args: np.int64(0) if node.op == "position" else evaluate(node, *args),
        lambda folds, _: [np.array(fold.value[1], fold.dtype) for fold in folds],
    )


def _summarize(function: Function, state: list[str]) -> Body:
    body, entry = Body(), ("xs.values[i]", "grads.values[i]", "xs.is_valid(i)", "i")

    def emit(node: Expr, *args: str) -> str:
        if node.op == "position":
            return body.declare(node, f"xs.position_of({args[0]})")
        return body.emit(node, *args)

    def run(folds: list[Expr], terms: Terms[str]) -> list[str]:
        arrays = [f"terms{len(body.lines)}_{k}" for k in range(len(folds))]
        for fold, array in zip(folds, arrays, strict=True):
            body.lines.append(f"{type_of(fold)} {array}[Batch::SIZE];")
        body.lines += ["#pragma unroll", "for (int i = 0; i < Batch::SIZE; ++i) {"]
        values = terms(list(map(body.declare, function.inputs, entry)))
        body.assign((f"{array}[i]" for array in arrays), values).lines.append("}")
        return list(map(total, folds, arrays))

    def total(fold: Expr, array: str) -> str:
        term, combine = fold.args[0], fold.value[0]
        is_count = term.op == "cast" and term.args[0] is function.inputs[2] and combine == "add"
        text = "xs.count()" if is_count else f"pairwise({array}, {_COMBINE[combine]}())"
        return body.declare(fold, text)

    return body.assign(state, run_passes(function, emit, run))
