"""Indexing a CSR matrix of 200,000 x 50,000 with two million entries, beside SciPy."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

import fastgrad as fg
from benchmarks.harness import race, row

SHAPE, ENTRIES = (200_000, 50_000), 2 * 10**6


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    places = [rng.integers(n, size=ENTRIES, dtype=np.int32) for n in SHAPE]
    theirs = scipy.sparse.csr_array((rng.random(ENTRIES, np.float32), places), SHAPE)
    ours, (i, j) = fg.asarray(theirs), places
    keys = {
        "1,000 rows": i[:1000],
        "a column": np.s_[:, 7:8],
        "1,000 columns": np.s_[:, j[:1000]],
        "half of the columns": np.s_[:, : SHAPE[1] // 2],
        "10,000 rows by 10,000 columns": np.ix_(i[:10_000], j[:10_000]),
        "100,000 single entries": (i[:100_000], j[:100_000]),
    }
    for name, key in keys.items():
        assert not abs(ours[key].to_scipy() - theirs[key]).sum()
        times = race({"fastgrad": lambda key=key: ours[key], "SciPy": lambda key=key: theirs[key]})
        yield row(f"indexing CSR: {name}", times.pop("fastgrad"), times, None)
