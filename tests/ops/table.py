"""One row for each way of calling an operation. Every generic test runs over all of them."""

import functools

import numpy as np
import scipy.special

import fastgrad as fg
from fastgrad.nn import functional
from tests.ops import table_layers, table_linalg, table_numpy, table_series
from tests.ops.rows import BATCH, CUBE, MATRIX, Row, each, numpy_row, own_row
from tests.support import CONVERSIONS


def over_axes(name, reference=None, axes=(None, 1, -1, (1, 2)), **keywords):
    def row(axis, keepdims, shape=CUBE):
        def call(function):
            return lambda x: function(x, axis=axis, keepdims=keepdims, **keywords)

        theirs = call(reference or getattr(np, name))
        label = f"{name}: {axis} {keepdims} {shape} {keywords or ''}"
        ours = call(getattr(fg, name)) if reference else theirs
        return Row(label, ours, theirs, (shape,))

    rows = [row(axis, keepdims) for axis in axes for keepdims in (False, True)]
    return [*rows, row(0, False, MATRIX), row(1, False, MATRIX)]


def einsum_row(subscripts, *shapes):
    def call(*operands):
        return np.einsum(subscripts, *operands)

    return numpy_row(f"einsum: {subscripts} {shapes}", call, *shapes)


def matmul_row(a, b):
    return numpy_row(f"matmul: {a} {b}", lambda x, y: x @ y, a, b)


def index_row(label, key):
    return numpy_row(f"indexing: {label}", lambda x: x[key], CUBE)


def assignment_row(label, key, shape):
    def call(x, value):
        x = +x
        x[key] = value
        return x

    return numpy_row(f"assignment: {label}", call, CUBE, shape)


def norm(x, axis, keepdims):
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


def count(x, axis, keepdims):
    return np.ones(x.shape, np.int64).sum(axis, keepdims=keepdims)


def cross_entropy(logits, labels):
    picked = np.take_along_axis(scipy.special.log_softmax(logits, 1), labels[:, None], 1)
    return -picked[:, 0]


def grouped_row(op, reference=None, **options):
    def by_group(x):
        function = reference or getattr(np, op)
        return np.stack([function(x[:, label == GROUPS], axis=1, **options) for label in (0, 1)], 1)

    def ours(x):
        return fg.group_reduce(x, GROUPS, op, axis=1, **options).filled(0)

    return own_row(f"group_reduce: {op}", by_group, ours=ours)


def group_softmax(x):
    shares = (np.exp(x) * (label == GROUPS) for label in (0, 1))
    return sum(share / share.sum(1, keepdims=True) for share in shares)


def special_rows(names, *shapes, **options):
    """Rows for functions of `scipy.special`: under fastgrad's name, and called as SciPy's."""
    for name in names.split():
        yield own_row(name, getattr(scipy.special, name), *shapes, **options)
        yield numpy_row(f"{name}: SciPy's", getattr(scipy.special, name), *shapes, **options)


def incomplete_gamma_row(name):
    def call(x):
        return getattr(scipy.special, name)(np.array([0.5, 1, 2, 3.5], x.dtype), x)

    return numpy_row(f"{name}: in its second argument", call, domain=POSITIVE)


def layout_row(label, ours, reference, *shapes):
    """A row that passes through a sparse layout, and ends in a plain, dense tensor."""
    return own_row(label, reference, *shapes, ours=ours)


def scattered(values):
    return np.array([[values[1], 0], [0, values[0] + values[2]]], values.dtype)


POSITIVE, UNIT, INTEGERS = (0.2, 3.0), (-0.9, 0.9), (0, 6)
PAIR = (MATRIX, (4,))
LABELS, LABEL_MAP = np.array([3, 0, 3]), np.arange(12).reshape(MATRIX) % 3
GROUPS = np.array([1, 0, -1, 1])
NAN_FUNCTIONS = """
    nansum nanmean nanprod nanmax nanmin nanargmax nanargmin nanvar nanstd nanmedian nancumsum
    nancumprod
"""
CHECKERED = np.indices(MATRIX).sum(0) % 2 == 0

ELEMENTWISE = [
    *each("abs angle arcsinh arctan ceil conj cos cosh deg2rad exp exp2 expm1 floor i0 negative"),
    *each("positive rad2deg rint round sign sin sinc sinh square tanh trunc nan_to_num copy"),
    *each("isfinite isinf isnan logical_not signbit"),
    *each("arccos arcsin arctanh tan", domain=UNIT),
    *each("cbrt log log10 log1p log2 reciprocal sqrt", domain=POSITIVE),
    numpy_row("arccosh", domain=(1.2, 3.0)),
    numpy_row("sinc: near zero", np.sinc, domain=(-0.03, 0.03)),
    numpy_row("invert", domain=INTEGERS),
    numpy_row("round: decimals", lambda x: np.round(x, 1)),
    numpy_row("astype", lambda x: np.astype(x, np.float64)),
    numpy_row("clip: numbers", lambda x: np.clip(x, -1, 0.5)),
    numpy_row("clip: tensors", lambda x, low: np.clip(x, low, None), *PAIR),
    numpy_row("where", lambda x, y: np.where(CHECKERED, x, y), *PAIR),
    own_row("digamma", scipy.special.digamma, domain=POSITIVE),
    own_row("lgamma", scipy.special.gammaln, domain=POSITIVE),
    own_row("erf", scipy.special.erf),
    own_row("erfc", scipy.special.erfc),
    own_row("erfinv", scipy.special.erfinv, domain=UNIT),
    own_row("sigmoid", scipy.special.expit),
    own_row("logit", scipy.special.logit, domain=(0.1, 0.9)),
    own_row(
        "logit: eps",
        lambda x: scipy.special.logit(x.clip(0.2, 0.8)),
        ours=lambda x: fg.logit(x, eps=0.2),
    ),
    numpy_row("expit: SciPy's", scipy.special.expit),
    numpy_row("erf: SciPy's", scipy.special.erf),
    numpy_row("gammaln: SciPy's", scipy.special.gammaln, domain=POSITIVE),
    own_row("xlogy", scipy.special.xlogy, *PAIR, domain=POSITIVE),
    numpy_row("xlogy: SciPy's", scipy.special.xlogy, *PAIR, domain=POSITIVE),
    *special_rows("ndtr log_expit i1"),
    *special_rows("log_ndtr", domain=(-9.0, 3.0)),
    *special_rows("entr gamma", domain=POSITIVE),
    *special_rows("beta betaln xlog1py", *PAIR, domain=POSITIVE),
    numpy_row("i0: SciPy's", scipy.special.i0),
    numpy_row("expm1: SciPy's", scipy.special.expm1),
    numpy_row("log1p: SciPy's", scipy.special.log1p, domain=POSITIVE),
    *map(incomplete_gamma_row, ("gammainc", "gammaincc")),
    own_row("frac", lambda x: np.modf(x)[0]),
    own_row("relu", lambda x: x * (x > 0)),
    own_row("rsqrt", lambda x: x**-0.5, domain=POSITIVE),
    *each("add subtract multiply arctan2 hypot logaddexp logaddexp2 nextafter copysign", *PAIR),
    *each("maximum minimum fmax fmin fmod remainder floor_divide divide", *PAIR),
    *each("equal not_equal less less_equal greater greater_equal", *PAIR),
    *each("logical_and logical_or logical_xor", *PAIR, domain=(0, 2)),
    *each("bitwise_and bitwise_or bitwise_xor left_shift right_shift", *PAIR, domain=INTEGERS),
    numpy_row("power", None, *PAIR, domain=POSITIVE),
    numpy_row("power: numbers", lambda x: x**2 + x**3 + 2**x + x**0),
    numpy_row("subtract: numbers", lambda x: (1 - x) * 2 - 3 / (x + 9)),
    numpy_row("multiply: both stretched", np.multiply, (BATCH, 1, 4), (3, 1)),
    numpy_row("multiply: 0-d", np.multiply, MATRIX, ()),
]

REDUCTIONS = [
    numpy_row("mean: where", lambda x: np.mean(x, 1, where=CHECKERED)),
    numpy_row("max: where, initial", lambda x: np.max(x, 1, where=CHECKERED, initial=0.25)),
    *(row for name in ("sum", "mean", "prod", "max", "min", "median") for row in over_axes(name)),
    *over_axes("var"),
    *over_axes("std", ddof=1),
    *over_axes("quantile", q=0.3),
    *over_axes("all"),
    *over_axes("any"),
    *over_axes("argmax", axes=(None, 1)),
    *over_axes("argmin", axes=(None, 1)),
    *over_axes("norm", norm),
    *over_axes("count", count),
    *over_axes("logsumexp", scipy.special.logsumexp),
    *(
        numpy_row(name, functools.partial(getattr(np, name), axis=1))
        for name in NAN_FUNCTIONS.split()
    ),
    numpy_row("nanquantile", lambda x: np.nanquantile(x, 0.3, 1)),
    numpy_row("percentile", lambda x: np.percentile(x, 30, 1)),
    numpy_row("nanpercentile", lambda x: np.nanpercentile(x, 30, 1)),
    numpy_row("average", lambda x, w: np.average(x, 1, w), *PAIR, domain=POSITIVE),
    numpy_row(
        "average: full",
        lambda x, w: np.average(x, None, w),
        MATRIX,
        MATRIX,
        domain=POSITIVE,
    ),
    numpy_row("average: unweighted", lambda x: np.average(x, 1)),
    own_row(
        "softmax: columns",
        lambda x: scipy.special.softmax(x, 0),
        ours=lambda x: x.softmax(0),
    ),
    own_row("log_softmax: rows", lambda x: scipy.special.log_softmax(x, 1), ours=fg.log_softmax),
    numpy_row("cumsum: rows", lambda x: np.cumsum(x, 1)),
    numpy_row("quantile: hazen", lambda x: np.quantile(x, 0.3, 1, method="hazen")),
    numpy_row("quantile: nearest", lambda x: np.quantile(x, 0.3, 1, method="nearest")),
    numpy_row("quantile: several", lambda x: np.quantile(x, [0.2, 1.0], 1)),
    own_row("softmax", lambda x: scipy.special.softmax(x, -1), CUBE),
    own_row(
        "log_softmax",
        lambda x: scipy.special.log_softmax(x, 1),
        CUBE,
        ours=lambda x: x.log_softmax(dim=1),
    ),
    numpy_row("cumsum", lambda x: np.cumsum(x, 1), CUBE),
    numpy_row("cumprod", lambda x: np.cumprod(x, 1), (BATCH, 7)),
    numpy_row("cumulative_sum", lambda x: np.cumulative_sum(x, axis=1, include_initial=True)),
    numpy_row("cumulative_prod", lambda x: np.cumulative_prod(x, axis=-1)),
    numpy_row("cumsum: flattened", np.cumsum),
    numpy_row("cumprod: down the samples", lambda x: np.cumprod(x, 0)),
]

PRODUCTS = [
    matmul_row(MATRIX, (4, 3)),
    matmul_row(MATRIX, (4,)),
    matmul_row(CUBE, (4, 2)),
    matmul_row(CUBE, (4,)),
    matmul_row(CUBE, (BATCH, 4, 2)),
    matmul_row((3,), (3, 3)),
    matmul_row((3,), (3,)),
    matmul_row((3,), CUBE),
    matmul_row((3, 3), CUBE),
    matmul_row((3, 1, 2, 4), (2, 4, 2)),
    matmul_row((3, 0), (0, 2)),
    numpy_row("matmul: shared on the left", lambda x, w: w @ x, CUBE, (2, 3)),
    numpy_row("matmul: shared vector on the left", lambda x, w: w @ x, CUBE, (3,)),
    numpy_row("matmul: samples in columns", lambda x, w: (w @ x.T).T, MATRIX, (3, 4)),
    numpy_row("matmul: vector and columns", lambda x, w: w @ x.T, MATRIX, (4,)),
    numpy_row("matmul: transposed weight", lambda x, w: x @ w.T, MATRIX, (3, 4)),
    own_row("linear", lambda x, w, b: x @ w.T + b, MATRIX, (3, 4), (3,), ours=functional.linear),
    own_row("linear: sequence", lambda x, w: x @ w.T, CUBE, (2, 4), ours=functional.linear),
    numpy_row("dot", None, MATRIX, (4, 2)),
    numpy_row("dot: scalar", np.dot, MATRIX, ()),
    numpy_row("dot: stacks", np.dot, CUBE, (2, 4, 2)),
    einsum_row("ij,jk->ik", MATRIX, (4, 2)),
    einsum_row("ij,kj", MATRIX, (2, 4)),
    einsum_row("ij,k->i", MATRIX, (2,)),
    einsum_row("ij,ij->i", MATRIX, (1, 1)),
    einsum_row("...j,...j->...", CUBE, (3, 4)),
    einsum_row("iij,j,->i", CUBE, (4,), ()),
    einsum_row("ii", (3, 3)),
    einsum_row("iij->ji", CUBE),
    einsum_row("i...->...i", CUBE),
    einsum_row("ij->i", (3, 1)),
    numpy_row(
        "einsum: sublists",
        lambda x, y: np.einsum(x, [0, ...], y, [...], [0, ...]),
        *PAIR,
    ),
]

MOVEMENT = [
    numpy_row("reshape: view", lambda x: np.reshape(x, (BATCH, -1)), CUBE),
    numpy_row("reshape: copy", lambda x: x.swapaxes(1, 2).reshape(BATCH, 12), CUBE),
    numpy_row("reshape: Fortran", lambda x: x.reshape(BATCH, 12, order="F"), CUBE),
    numpy_row("reshape: samples split", lambda x: x.reshape(4, 3).T),
    numpy_row("ravel"),
    numpy_row("ravel: strided", lambda x: np.ravel(x[:, ::2])),
    numpy_row("ravel: flatten", lambda x: x.flatten()),
    numpy_row("transpose", lambda x: np.transpose(x, (0, 2, 1)), CUBE),
    numpy_row("transpose: samples swapped out", lambda x: x.transpose(1, 0, 2), CUBE),
    numpy_row("matrix_transpose", None, CUBE),
    numpy_row("swapaxes", lambda x: np.swapaxes(x, -1, 1), CUBE),
    numpy_row("moveaxis", lambda x: np.moveaxis(x, 2, 1), CUBE),
    numpy_row("squeeze", None, (BATCH, 1, 4)),
    numpy_row("expand_dims", lambda x: np.expand_dims(x, (1, 3))),
    numpy_row("flip", lambda x: np.flip(x, 1)),
    numpy_row("flip: samples", np.flip),
    numpy_row("broadcast_to", lambda x: np.broadcast_to(x, CUBE), (BATCH, 1, 4)),
    numpy_row("broadcast_to: shared", lambda x, w: x * np.broadcast_to(w, MATRIX), *PAIR),
    numpy_row("broadcast_to: indexed", lambda x: np.broadcast_to(x, CUBE)[[0, 2, 2]]),
    numpy_row("diagonal", lambda x: np.diagonal(x, 1, 1, 2), CUBE),
    numpy_row("concatenate", lambda x, y: np.concatenate([x, y, x], -1), MATRIX, (BATCH, 2)),
    numpy_row("concatenate: flat", lambda x, y: np.concatenate([x, y], None), *PAIR),
    numpy_row("stack", lambda x, y: np.stack([x, y, x], 1), MATRIX, MATRIX),
    own_row(
        "array",
        lambda x, y: np.array([[x, y], [y, x]]),
        (),
        (),
        ours=lambda x, y: fg.array([[x, y], [y, x]]),
    ),
    index_row("slices", np.s_[:, 1:, ::-2]),
    index_row("new axis", np.s_[..., None, 2]),
    index_row("one sample", np.s_[1]),
    index_row("scalar", np.s_[1, -1, 2]),
    index_row("repeats", np.s_[[0, 0, -1]]),
    index_row("arrays apart", np.s_[[0, 1, 1], :, [3, 0, 0]]),
    index_row("boolean", np.s_[:, CHECKERED]),
    assignment_row("slice", np.s_[:, ::-2], (4,)),
    assignment_row("leading ones", np.s_[0, 0], (1, 1, 4)),
    assignment_row("repeats", np.s_[:, [2, 0, 2]], CUBE),
    assignment_row("boolean", np.s_[:, CHECKERED], ()),
]

LOSSES = [
    own_row(
        "cross_entropy",
        lambda x: cross_entropy(x, LABELS),
        ours=lambda x: functional.cross_entropy(x, LABELS, reduction="none"),
    ),
    own_row(
        "cross_entropy: map",
        lambda x: cross_entropy(x, LABEL_MAP),
        CUBE,
        ours=lambda x: functional.cross_entropy(x, LABEL_MAP, reduction="none"),
    ),
    own_row(
        "cross_entropy: mean",
        lambda x: cross_entropy(x, LABELS).mean(),
        ours=lambda x: functional.cross_entropy(x, LABELS),
    ),
]

LABELLED = [
    *map(grouped_row, ("sum", "mean", "max", "min", "var", "std", "prod", "median")),
    grouped_row("quantile", q=0.3),
    grouped_row("first", lambda x, axis: x.take(0, axis)),
    grouped_row("last", lambda x, axis: x.take(-1, axis)),
    own_row(
        "group_reduce: argmax",
        lambda x: np.stack([np.where(label == GROUPS, x, -9).argmax(1) for label in (0, 1)], 1),
        ours=lambda x: fg.group_reduce(x, GROUPS, "argmax", axis=1).filled(0),
    ),
    own_row(
        "group_reduce: two axes",
        lambda x: np.stack([x[:, label == LABEL_MAP].mean(1) for label in range(3)], 1),
        CUBE,
        ours=lambda x: fg.group_reduce(x, LABEL_MAP, "mean", axis=(1, 2)).filled(0),
    ),
    own_row(
        "group_softmax",
        group_softmax,
        ours=lambda x: fg.group_softmax(x, GROUPS, axis=1).filled(0),
    ),
]

LAYOUTS = [
    layout_row(
        "sparse_coo_tensor",
        lambda v: fg.sparse_coo_tensor([[1, 0, 1], [1, 0, 1]], v, (2, 2)).to_dense(),
        scattered,
        (3,),
    ),
    layout_row(
        "sparse_csr_tensor",
        lambda v: fg.sparse_csr_tensor([0, 1, 3], [0, 1, 1], v[[1, 0, 2]], (2, 2)).to_dense(),
        scattered,
        (3,),
    ),
    layout_row(
        "sparse_mask",
        lambda x: x.sparse_mask(fg.tensor(CHECKERED).to_sparse()).to_dense(),
        lambda x: x * CHECKERED,
    ),
    *(
        layout_row(
            f"masked_matmul: {layout}",
            lambda a, b, to=to: fg.masked_matmul(a, b, to(fg.tensor(CHECKERED))).filled(0),
            lambda a, b: a @ b * CHECKERED,
            (BATCH, 2),
            (2, 4),
        )
        for layout, to in CONVERSIONS.items()
    ),
    layout_row(
        "masked_matmul: a stack",
        lambda a, b: fg.masked_matmul(a, b, fg.tensor(CHECKERED).to_sparse_csr()).filled(0),
        lambda a, b: a @ b * CHECKERED,
        (BATCH, BATCH, 2),
        (2, 4),
    ),
]

ACTIVATIONS = [Row(*row) for row in table_layers.ACTIVATIONS]
LAYERS = [*ACTIVATIONS, *LOSSES, *(Row(*row) for row in table_layers.OTHERS)]

TABLE = [*ELEMENTWISE, *REDUCTIONS, *LABELLED, *PRODUCTS, *MOVEMENT, *LAYOUTS, *LAYERS]
TABLE += table_numpy.ROWS
TABLE += table_linalg.ROWS
TABLE += table_series.ROWS
DIFFERENTIABLE = [
    row
    for row in TABLE
    if np.asarray(row.reference(*row.inputs(np.random.default_rng(0)))).dtype.kind == "f"
]
