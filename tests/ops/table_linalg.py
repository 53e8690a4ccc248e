"""The table's rows for linear algebra on matrices of any shape, and for the routines beside it."""

import numpy as np
import scipy.linalg

import fastgrad as fg
from tests.ops.rows import BATCH, CUBE, MATRIX, Row, each, numpy_row
from tests.ops.table_numpy import STACK, VECTOR, Definite, linalg_row, wide

TALL, WIDE = (BATCH, 4, 3), CUBE
FORMS = {"square": STACK, "tall": TALL, "wide": WIDE}
POINTS = np.linspace(-1.5, 1.5, 6)


class Spread(Row):
    """Its first input has singular values near 8, 16 and 24."""

    def inputs(self, rng, dtype=np.float64):
        a, *others = super().inputs(rng, dtype)
        m, n = a.shape[-2:]
        return [a / 2 + np.eye(m, n, dtype=dtype) * 8 * np.arange(1, n + 1, dtype=dtype), *others]


def spread_row(name, call, *shapes):
    def widened(*arrays):
        return call(*map(wide, arrays))

    return Spread(f"linalg.{name}", widened, widened, shapes)


def scipy_row(kind, name, call, *shapes, **options):
    def calling(module):
        return lambda *arrays: call(module, *map(wide, arrays)).astype(arrays[0].dtype)

    return kind(f"linalg.{name}", calling(fg.linalg), calling(scipy.linalg), shapes, **options)


def joined(*parts):
    return np.concatenate([x.reshape(len(x), -1) for x in parts], -1)


def upright(columns):
    """Each backend picks its own signs."""
    return columns * np.sign(columns.sum(-2, keepdims=True))


def all_of_svd(a, **options):
    u, s, vh = np.linalg.svd(a, **options)
    return joined(upright(u), s, upright(vh.mT))


def best_of_rank_two(a):
    u, s, vh = np.linalg.svd(a)
    return u[..., :2] * s[..., None, :2] @ vh[..., :2, :] / 8


def lstsq_row(label, part, *shapes, rcond=None):
    return spread_row(f"lstsq: {label}", lambda a, b: np.linalg.lstsq(a, b, rcond)[part], *shapes)


def fit(x, y, *w, **options):
    x, y, w = x.astype(float) / 16 + POINTS, y.astype(float), [v.astype(float) + 3 for v in w]
    return np.polyfit(x, y, 2, None, False, *w, **options)


def series(a):
    """The exponential by its definition."""
    term = total = np.eye(a.shape[-1])
    for k in range(1, 30):
        term = term @ a / k
        total = total + term
    return total


def narrowed(call):
    """Round to the inputs' dtype what NumPy computes in float64."""
    return lambda *arrays: call(*arrays).astype(arrays[0].dtype)


MOVERS = [
    numpy_row("block", lambda x, y: np.block([[x, y], [x[:1], y[:1]]]), MATRIX, (BATCH, 2)),
    numpy_row("block: new axes", lambda x, y: np.block([[x, y]]), VECTOR, ()),
    numpy_row("unstack", lambda x: np.unstack(x, axis=1)[2], CUBE),
    numpy_row("insert", lambda x, y: np.insert(x, 1, y, 1), MATRIX, (BATCH,)),
    numpy_row("insert: several", lambda x, y: np.insert(x, [3, 0, -1], y, 1), MATRIX, (3,)),
    numpy_row("insert: flattened", lambda x, y: np.insert(x, 5, y), MATRIX, VECTOR),
    *(numpy_row(f"rot90: {k}", lambda x, k=k: np.rot90(x, k, (2, 1)), CUBE) for k in range(4)),
    numpy_row("linalg.matrix_transpose", np.linalg.matrix_transpose, CUBE),
    numpy_row("linalg.diagonal", lambda x: np.linalg.diagonal(x, offset=1), CUBE),
]

MASKED = [
    numpy_row("partition", lambda x: np.partition(x, (1, 2))),
    *each("vecdot", MATRIX, VECTOR),
    numpy_row("linalg.vecdot", lambda a, b: np.linalg.vecdot(a, b, axis=-2), CUBE, MATRIX),
    Row("matvec", fg.matvec, lambda a, x: (a @ x[..., None])[..., 0], (CUBE, MATRIX)),
    Row("vecmat", fg.vecmat, lambda x, a: (x[..., None, :] @ a)[..., 0, :], (MATRIX, (4, 2))),
    numpy_row("linalg.matmul", np.linalg.matmul, MATRIX, (4, 2)),
    numpy_row("linalg.outer", np.linalg.outer, (BATCH,), VECTOR),
    numpy_row("linalg.tensordot", np.linalg.tensordot, CUBE, (3, 4, 2)),
    numpy_row("linalg.trace", lambda x: np.linalg.trace(x, offset=1), CUBE),
    numpy_row("linalg.vector_norm", np.linalg.vector_norm, CUBE),
    *(
        numpy_row(
            f"linalg.vector_norm: order {p}",
            lambda x, p=p: np.linalg.vector_norm(x, axis=(2, 1), ord=p, keepdims=p == 3),
            CUBE,
        )
        for p in (1, 3, np.inf)
    ),
    numpy_row("linalg.matrix_norm", np.linalg.matrix_norm, CUBE),
    numpy_row("logaddexp.accumulate", lambda x: np.logaddexp.accumulate(x, 1), (BATCH, 7)),
    numpy_row("maximum.accumulate", lambda x: np.maximum.accumulate(x, -1)),
]

FACTORED = [
    *(spread_row(f"svd: {form}", all_of_svd, shape) for form, shape in FORMS.items()),
    spread_row("svd: thin", lambda a: all_of_svd(a, full_matrices=False), (BATCH, 5, 2)),
    spread_row("svd: hermitian", lambda a: all_of_svd(a, hermitian=True), STACK),
    spread_row("svd: truncated", best_of_rank_two, (BATCH, 3, 5)),
    *(spread_row(f"svdvals: {form}", np.linalg.svdvals, shape) for form, shape in FORMS.items()),
    *(
        spread_row(f"qr: {form}", lambda a: joined(*np.linalg.qr(a)), shape)
        for form, shape in FORMS.items()
    ),
    spread_row("qr: complete", lambda a: joined(*np.linalg.qr(a, "complete")), TALL),
    spread_row("qr: r", lambda a: np.linalg.qr(a, "r"), (5, 2)),
    *(spread_row(f"pinv: {form}", np.linalg.pinv, shape) for form, shape in FORMS.items()),
    *(
        spread_row(f"pinv: truncated, {form}", lambda a: np.linalg.pinv(a, 0.5) * 64, shape)
        for form, shape in FORMS.items()
    ),
    lstsq_row("tall", 0, (5, 3), (5, 2)),
    lstsq_row("wide", 0, MATRIX, (3,)),
    lstsq_row("truncated", 0, (4, 3), VECTOR, rcond=0.5),
    lstsq_row("residuals", 1, (5, 2), (5, BATCH)),
    spread_row("lstsq: samples", lambda a, b: np.linalg.lstsq(a, b.T)[0].T, (4, 2), MATRIX),
    spread_row("matrix_rank", lambda a: np.linalg.matrix_rank(a, 12.0), TALL),
    spread_row("matrix_norm: nuclear", lambda a: np.linalg.matrix_norm(a, ord="nuc"), TALL),
    spread_row("cond", np.linalg.cond, WIDE),
    spread_row("cond: by the inverse", lambda a: np.linalg.cond(a, 1), STACK),
    linalg_row("matrix_power: negative", lambda a: np.linalg.matrix_power(a / 8, -2)),
    linalg_row("tensorinv", lambda a: np.linalg.tensorinv(a.reshape(2, 2, 4)), (4, 4)),
    linalg_row(
        "tensorsolve", lambda a, b: np.linalg.tensorsolve(a.reshape(4, 2, 2), b), (4, 4), VECTOR
    ),
    scipy_row(
        Definite,
        "cho_solve",
        lambda lib, c, b: lib.cho_solve((c / 8, True), b.T).T,
        (4, 4),
        MATRIX,
    ),
    scipy_row(
        Definite,
        "cho_factor",
        lambda lib, a, b: lib.cho_solve(lib.cho_factor(a), b),
        (4, 4),
        VECTOR,
    ),
    Row(
        "linalg.expm",
        lambda a: fg.linalg.expm(wide(a)).astype(a.dtype),
        narrowed(lambda a: series(a.astype(float))),
        (STACK,),
        (-1.0, 1.0),
    ),
    numpy_row("polyfit", narrowed(lambda y: np.polyfit(POINTS, wide(y).T, 2).T), (BATCH, 6)),
    numpy_row(
        "polyfit: covariance",
        narrowed(lambda *xyw: fit(*xyw, cov=True)[1].sum()),
        *[POINTS.shape] * 3,
    ),
]

PLAIN = [
    *(
        numpy_row(
            f"linalg.matrix_power: {n}", lambda a, n=n: np.linalg.matrix_power(a / 4, n), STACK
        )
        for n in (0, 2, 5)
    ),
    numpy_row(
        "linalg.multi_dot", lambda *xs: np.linalg.multi_dot(xs), MATRIX, (4, 2), (2, 5), (5,)
    ),
    numpy_row("linalg.cross", np.linalg.cross, (BATCH, 3), (3,)),
    numpy_row("linspace", lambda a, b: np.linspace(a, b, 5, axis=1), (BATCH,), ()),
    numpy_row("linspace: open", lambda b: np.linspace(1, b, 4, endpoint=False), ()),
    numpy_row("vander", lambda x: np.vander(x, 4), (BATCH,)),
]

ROWS = [*MOVERS, *MASKED, *FACTORED, *PLAIN]

DENSE_ONLY = ("partition", "linalg.diagonal", "linalg.trace", "linalg.vector_norm: order")
DENSE_ONLY += ("logaddexp.accumulate", "maximum.accumulate")

# As in `table_numpy`, a NaN cannot show what these read.
DEFY_NAN = ("partition", *(row.name for row in FACTORED))
