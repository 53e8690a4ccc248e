"""What the guarantee rests on: one record more moves the clipped sum by at most `max_norm`."""

import warnings
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgrad as fg
from fastgrad.backend.device import checks
from fastgrad.nn import functional
from tests.support import get

STEPS, WIDTH, WORDS = 3, 12, 7


def mlp(x, ids, w, b, table):
    return (fg.tanh(functional.linear(x[:, 0], w, b)) @ table.T).sum(1) ** 2


def sequence(x, ids, w, b, table):
    return (functional.linear(functional.linear(x, w, b).relu(), w) ** 2).sum((1, 2))


def tied(x, ids, w, b, table):
    h = (table[ids] + x) @ w + b
    return (h @ table.T).logsumexp(2).sum(1)


def cancelling(x, ids, w, b, table):
    """Two nearly equal inputs with opposite gradients, on which a sum of Gram products fails."""
    pair = np.stack([x[:, 0], x[:, 0] * (1 + 1e-4 * x[:, 1].clip(-1, 1))], 1)
    h = functional.linear(pair, w)
    return 1e4 * (h[:, 0] - h[:, 1]).sum(1)


def hidden(x, ids, w, b, table):
    return fg.as_masked_tensor((x @ w + b) ** 2, (x > 0) & (ids[..., None] > 1)).mean((1, 2))


def branch(x, ids, w, b, table):
    """The weight is used both sample by sample and in a branch that the samples share."""
    return (functional.linear(x[:, 0], w, b) @ fg.tanh(table @ (w / w.norm())).T).sum(1) ** 2


@settings(max_examples=2 * settings().max_examples)
@given(
    model=st.sampled_from([mlp, sequence, tied, cancelling, hidden, branch]),
    dtype=st.sampled_from([np.float32, np.float64]),
    others=st.integers(0, 12),
    scale=st.sampled_from([0, 1e-20, 1e-3, 1, 1e3, 1e8, 1e18, 1e30, np.inf, np.nan]),
    max_norm=st.sampled_from([1e-3, 1.0, 30.0, [1e-3, 30.0, 1.0], [2.0, 1e-2, 1e-4]]),
    by_user=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_one_more_record_moves_the_sum_by_at_most_max_norm(
    model, dtype, others, scale, max_norm, by_user, seed
):
    """A record is a row, or all the rows of a user. With a list, each layer has its own bound."""
    rng = np.random.default_rng(seed)
    shapes = (WIDTH, WIDTH), (WIDTH,), (WORDS, WIDTH)
    params = [fg.tensor(rng.normal(size=s).astype(dtype), requires_grad=True) for s in shapes]
    counts = rng.choice([1, 1, 2, 11] if by_user else [1], others + 1)
    owners = rng.permutation(np.arange(others + 1).repeat(counts))
    x = rng.normal(size=(len(owners), STEPS, WIDTH)).astype(dtype)
    ids, record = rng.integers(WORDS, size=x.shape[:2]), rng.integers(others + 1)
    x[owners == record] *= scale

    def clipped_sum(rows):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            losses = model(x[rows], ids[rows], *params)
            if by_user:
                losses = fg.group_reduce(losses, owners[rows], "sum", num_groups=others + 1)
            with mock.patch("fastgrad.per_sample.forms.CHUNK", 1000):  # So users form groups.
                sums = fg.per_sample_grads(losses, params).clipped_sum(max_norm)
            checks.settle()
        return [get(total).astype(np.float64) for total in sums]

    sums = zip(clipped_sum(owners >= 0), clipped_sum(owners != record), strict=True)
    moved = np.array([np.linalg.norm(a - b) for a, b in sums])
    moved = moved if isinstance(max_norm, list) else np.linalg.norm(moved)
    # The other samples' gradients are rounded otherwise in a batch of another size.
    assert np.all(moved <= np.multiply(max_norm, 1 + 1000 * len(counts) * np.finfo(dtype).eps))
