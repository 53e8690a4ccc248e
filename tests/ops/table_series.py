"""The rows of the table for rolling windows, exponential weights and filled gaps."""

import fastgrad as fg
from tests import series
from tests.ops.rows import BATCH, Row


def series_row(name, *arguments, then=lambda result: result, **options):
    def call(module):
        return lambda x: then(getattr(module, name)(x, *arguments, **options))

    return Row(f"{name}: {arguments} {options or ''}", call(fg), call(series), ((BATCH, 5),))


ROWS = [
    *(series_row("rolling", 3, op, min_count=1) for op in ("mean", "max")),
    series_row("rolling", 3, "std", min_count=2, center=True, ddof=1),
    series_row("rolling", 4, "median", min_count=1, center=True),
    series_row("rolling", 2, "count", min_count=0, then=lambda counts: counts.astype("i8")),
    series_row("ewm", 0.3),
    series_row("ewm", 0.3, "std", then=lambda result: result[..., 1:]),
    series_row("fill_gaps", "backward", limit=1),
    series_row("fill_gaps", "linear"),
]
