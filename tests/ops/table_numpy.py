"""The table's rows for `fastgrad.tensor.routines`."""

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

import fastgrad as fg
from tests.ops.rows import BATCH, CUBE, MATRIX, Row, each, numpy_row

VECTOR, STACK = (4,), (BATCH, 3, 3)
POSITIVE = (0.2, 3.0)
PICKS = np.array([[3, 0], [1, 1], [-1, 2]])
CHECKERED = np.indices(MATRIX).sum(0) % 2 == 0
KNOTS = np.array([-1.5, -0.25, 0.5, 1.25])


def pad_row(mode, widths=((0, 0), (0, 1), (2, 5)), **options):
    label = f"pad: {mode} {widths} {options or ''}".strip()
    return numpy_row(label, lambda x: np.pad(x, widths, mode, **options), CUBE)


def norm_row(kind, order, axis):
    def call(x):
        return np.linalg.norm(wide(x) if kind == "spectral" else x, order, axis)

    return numpy_row(f"linalg.norm: {kind} {order}", call, CUBE)


def convolve_rows(name):
    return [
        numpy_row(f"{name}: {mode} {n} {m}", lambda a, v, k=mode: getattr(np, name)(a, v, k), n, m)
        for mode in ("full", "same", "valid")
        for n, m in (((6,), (4,)), ((2,), (5,)))
    ]


class Definite(Row):
    """Its first input is far from singular, has its eigenvalues far apart, and is not symmetric."""

    def inputs(self, rng, dtype=np.float64):
        a, *others = super().inputs(rng, dtype)
        return [a + np.diag(np.arange(1, a.shape[-1] + 1, dtype=dtype) * 8), *others]


def linalg_row(name, call, *shapes):
    def widened(*arrays):
        return call(*map(wide, arrays))

    return Definite(f"linalg.{name}", widened, widened, shapes or (STACK,))


def triangular_row(**options):
    def calling(solve):
        return lambda a, b: solve(wide(a), wide(b).T, **options).T.astype(a.dtype)

    solvers = fg.linalg.solve_triangular, scipy.linalg.solve_triangular
    return Definite(f"linalg.solve_triangular: {options}", *map(calling, solvers), ((4, 4), MATRIX))


def wide(x):
    """NumPy's linear algebra has no float16."""
    return x * np.float32(1)


def eigenvectors(a, triangle):
    """Each backend picks its own signs."""
    vectors = np.linalg.eigh(a, triangle).eigenvectors
    return vectors * np.sign(vectors.diagonal(0, -2, -1))[..., None, :]


def added_at(ufunc, key):
    def call(x, values):
        x = +x
        ufunc.at(x, key, values)
        return x

    return call


def sorted_in_place(x):
    x = +x
    x.sort(1)
    return x


# Each result is an entry of an input, or else zero.
MOVERS = [
    numpy_row("atleast_1d", None, ()),
    numpy_row("atleast_2d", None, VECTOR),
    numpy_row("atleast_3d"),
    numpy_row("hstack", lambda x, y: np.hstack([x, y]), MATRIX, (BATCH, 2)),
    numpy_row("hstack: vectors", lambda x, y: np.hstack([x, y]), VECTOR, ()),
    numpy_row("vstack", lambda x, y: np.vstack([x, y]), MATRIX, VECTOR),
    numpy_row("dstack", lambda x, y: np.dstack([x, y]), MATRIX, MATRIX),
    numpy_row("column_stack", lambda x, y: np.column_stack([x, y]), MATRIX, (BATCH,)),
    numpy_row("append", None, MATRIX, VECTOR),
    numpy_row("append: columns", lambda x, y: np.append(x, y, 1), MATRIX, (BATCH, 2)),
    numpy_row("split", lambda x: np.split(x, [1, 3], 1)[1]),
    numpy_row("array_split", lambda x: np.concatenate(np.array_split(x, 3, -1)[::-1], 1)),
    numpy_row("hsplit", lambda x: np.hsplit(x, 2)[1]),
    numpy_row("vsplit", lambda x: np.vsplit(x, [1])[1]),
    numpy_row("dsplit", lambda x: np.dsplit(x, 2)[0], CUBE),
    numpy_row("repeat: flattened", lambda x: np.repeat(x, 2)),
    numpy_row("repeat: once", lambda x: np.repeat(x, 1, 1)),
    numpy_row("repeat: samples", lambda x: x.repeat(2, 0)),
    numpy_row("repeat: counts", lambda x: np.repeat(x, [2, 0, 1, 3], -1)),
    numpy_row("tile", lambda x: np.tile(x, 2)),
    numpy_row("tile: new axes", lambda x: np.tile(x, (BATCH, 1, 2)), VECTOR),
    *each("flipud fliplr"),
    numpy_row("real", lambda x: np.real(x[::-1])),
    numpy_row("imag", lambda x: np.imag(x) + x),
    numpy_row("broadcast_arrays", lambda x, y: np.stack(np.broadcast_arrays(x, y)), MATRIX, VECTOR),
    numpy_row("meshgrid", lambda x, y: np.stack(np.meshgrid(x, y), -1), VECTOR, (BATCH,)),
    numpy_row("delete", lambda x: np.delete(x, [0, -2])),
    numpy_row("roll: flattened", lambda x: np.roll(x, 5)),
    numpy_row("roll: columns", lambda x: np.roll(x, (-1, 6), (1, 2)), CUBE),
    *map(pad_row, ("constant", "edge", "wrap", "reflect", "symmetric")),
    numpy_row("take: flattened", lambda x: np.take(x, PICKS)),
    numpy_row("take: columns", lambda x: x.take([5, -1, 1], 1, mode="wrap")),
    numpy_row("take_along_axis", lambda x: np.take_along_axis(x, PICKS, 1)),
    numpy_row("select", lambda x, y: np.select([CHECKERED, KNOTS < 0], [x, y]), MATRIX, VECTOR),
    numpy_row("diag: of a matrix", lambda x: np.diag(x, 1)),
    *(numpy_row(f"diag: {k}", lambda x, k=k: np.diag(x, k), (BATCH,)) for k in (-1, 0, 2)),
    numpy_row("tril", None, CUBE),
    numpy_row("triu", lambda x: np.triu(x, 1)),
    numpy_row("sliding_window_view", lambda x: sliding_window_view(x, 2, 1)),
    numpy_row("sliding_window_view: patches", lambda x: sliding_window_view(x, (2, 3))),
    numpy_row("sliding_window_view: strided", lambda x: sliding_window_view(x, 3)[::-2].T, (8,)),
    numpy_row("sliding_window_view: part", lambda x: sliding_window_view(x[:, :3], 2, 1)),
]

# The others that take masked tensors.
MASKED = [
    numpy_row("cov", None, (4, 5)),
    numpy_row("corrcoef", None, (4, 7)),
    numpy_row(
        "quantile: weighted",
        lambda x: np.quantile(x, 0.4, 1, method="inverted_cdf", weights=[1, 3, 0.5, 2]),
    ),
    numpy_row("sort", None, CUBE),
    numpy_row("sort: flattened", lambda x: np.sort(x, None)),
    numpy_row("argsort", lambda x: x.argsort(0, kind="stable")),
    numpy_row("nonzero", lambda x: np.stack(np.nonzero(x))),
    numpy_row("trace", lambda x: np.trace(x, 1, 1, 2), CUBE),
    numpy_row("diff", lambda x: np.diff(x, 2)),
    numpy_row("diff: ends", lambda x, y: np.diff(x, 1, 1, y, y), MATRIX, ()),
    *(pad_row(mode, stat_length=3) for mode in ("maximum", "mean", "median")),
    numpy_row("outer", None, (BATCH,), (2, 2)),
    numpy_row("vdot", None, MATRIX, (6, 2)),
    numpy_row("ptp", lambda x: np.ptp(x, 1)),
    numpy_row("divmod", lambda x: np.stack([*divmod(x, 0.7), *np.divmod(x, -0.3)], 1)),
    *each("fabs"),
    numpy_row("kron", None, MATRIX, (2,)),
    numpy_row("inner", None, MATRIX, (2, 4)),
    numpy_row("tensordot", None, CUBE, (3, 4, 2)),
    numpy_row(
        "tensordot: axes", lambda x, y: np.tensordot(x, y, ([2, 1], [0, 2])), CUBE, (4, 2, 3)
    ),
    numpy_row("subtract.outer", np.subtract.outer, (BATCH,), (2, 2)),
    numpy_row("add.reduce", lambda x: np.add.reduce(x, 1)),
    numpy_row("maximum.reduce", np.maximum.reduce),
    numpy_row("add.accumulate", lambda x: np.add.accumulate(x, 1)),
    numpy_row("multiply.accumulate: a running product", lambda x: np.multiply.accumulate(x, 1)),
    numpy_row("linalg.norm", np.linalg.norm, CUBE),
    *(norm_row("vector", order, 1) for order in (None, 0, 1, 3, 0.5, -1, np.inf, -np.inf)),
    *(norm_row("matrix", order, (2, 1)) for order in ("fro", 1, -1, np.inf, -np.inf)),
]

PLAIN = [
    numpy_row("sort: in place", sorted_in_place),
    pad_row("linear_ramp", end_values=(1, -2)),
    pad_row("minimum"),
    pad_row("constant", 1, constant_values=((1, 2), (3, 4), (5, 6))),
    pad_row("reflect", ((0, 0), (1, 0), (2, 3)), reflect_type="odd"),
    numpy_row("gradient", lambda x: np.stack(np.gradient(x, 0.5, axis=(1, 2)), 1), CUBE),
    numpy_row(
        "gradient: spacing", lambda x, h: np.gradient(x, h, axis=1), MATRIX, (), domain=POSITIVE
    ),
    numpy_row(
        "gradient: coordinates",
        lambda x, at: np.gradient(x, at / 16 + KNOTS, axis=1, edge_order=2),
        MATRIX,
        VECTOR,
    ),
    *each("trapezoid"),
    numpy_row("trapezoid: points", np.trapezoid, MATRIX, VECTOR),
    numpy_row("interp", lambda x, fp: np.interp(x, KNOTS, fp), MATRIX, VECTOR),
    numpy_row(
        "interp: knots",
        lambda x, xp, fp: np.interp(x, xp / 16 + KNOTS, fp, left=3.0),
        MATRIX,
        VECTOR,
        VECTOR,
    ),
    numpy_row("interp: period", lambda x, fp: np.interp(x, KNOTS, fp, period=1.5), MATRIX, VECTOR),
    numpy_row("polyval", lambda x, p: np.polyval(p, x), MATRIX, VECTOR),
    *convolve_rows("convolve"),
    *convolve_rows("correlate"),
    numpy_row("cross", None, (BATCH, 3), (3,)),
    numpy_row("cross: columns", lambda a, b: np.cross(a, b, axis=1), CUBE, (3, 3, 1)),
    numpy_row(
        "cov: weighted",
        lambda x, y, w: np.cov(x, y, False, False, None, [1, 3, 2], w),
        MATRIX,
        (BATCH, 1),
        (BATCH,),
        domain=POSITIVE,
    ),
    numpy_row("add.at", added_at(np.add, np.s_[:, [2, 0, 2]]), MATRIX, (BATCH, 3)),
    numpy_row("subtract.at", added_at(np.subtract, PICKS), VECTOR, PICKS.shape),
    numpy_row("bincount", lambda w: np.bincount([2, 0, 2, 4], w, 6), VECTOR),
    numpy_row("bincount: counts", np.bincount, (9,), domain=(0, 6)),
    *(norm_row("spectral", order, (1, 2)) for order in (2, -2, "nuc")),
    numpy_row("linalg.det", lambda a: np.linalg.det(wide(a)), STACK),
    numpy_row("linalg.slogdet", lambda a: np.linalg.slogdet(wide(a)).logabsdet, STACK),
    linalg_row("inv", np.linalg.inv),
    linalg_row("cholesky", np.linalg.cholesky),
    linalg_row("cholesky: upper", lambda a: np.linalg.cholesky(a, upper=True), (3, 3)),
    linalg_row("eigh: values", lambda a: np.linalg.eigh(a)[0]),
    linalg_row("eigh: vectors", lambda a: eigenvectors(a, "L")),
    linalg_row("eigh: upper", lambda a: eigenvectors(a, "U")),
    linalg_row("eigvalsh", np.linalg.eigvalsh),
    *(
        linalg_row(f"solve: {a} {b}", np.linalg.solve, a, b)
        for a, b in ((STACK, CUBE), (STACK, (3,)), ((3, 3), CUBE), ((3, 3), (3,)), (STACK, MATRIX))
    ),
    triangular_row(),
    triangular_row(lower=True, trans="T"),
    triangular_row(lower=True, unit_diagonal=True),
]

ROWS = [*MOVERS, *MASKED, *PLAIN]

DENSE_ONLY = (
    *("pad", "take_along_axis", "diag", "tri", "sliding", "sort", "argsort", "nonzero"),
    *("cov", "corrcoef", "quantile: weighted"),
    *("trace", "diff", *(f"linalg.norm: vector {order}" for order in "013-i")),
)

# A NaN cannot show what these read: a sort moves it, and LAPACK spreads it or gives up. Their own
# tests cover what they drop.
DEFY_NAN = ("sort", *(f"linalg.{name}" for name in ("norm: spectral", "inv", "cholesky", "eig")))
DEFY_NAN += ("linalg.solve: ",)
