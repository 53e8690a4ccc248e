"""Random compositions, with the samples' axis wandering among others of its own length."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgrad as fg
from tests.per_sample.test_queries import formed
from tests.support import assert_close, assert_per_sample, gradients_one_by_one

N = 3
KEPT = np.indices((N, N, N)).sum(0) % 3 > 0


def written(h, w):
    h = +h
    h[:, 1:] *= w[:2]
    h[:, [0, 0], [2, 1]] = w[0, :2]
    return h


# Each maps (samples, N, N) to the same, sample by sample.
STEPS = [
    lambda h, w: np.tanh(h @ w),
    lambda h, w: w @ h,
    lambda h, w: fg.nn.functional.linear(h, w, w[1]),
    lambda h, w: h * w[:, :1] + w,
    lambda h, w: (h.transpose(1, 0, 2).reshape(-1, N) @ w).reshape(N, -1, N).transpose(1, 0, 2),
    lambda h, w: (w @ h.reshape(-1, N).T).T.reshape(h.shape),
    lambda h, w: h.T.copy().T.reshape(-1, order="F").reshape(h.shape, order="F") * w[0, 0],
    lambda h, w: np.einsum("bij,kj,ki->bki", h, w, w),
    lambda h, w: np.einsum("bij,ik->jkb", h, w).T,
    lambda h, w: h[::-1].softmax(1)[::-1] * h.max(2, keepdims=True),
    lambda h, w: np.concatenate([h[:1] @ w, h[1:] * w]),
    lambda h, w: np.stack([np.sin(row) @ w for row in h]),
    lambda h, w: h[:, [2, 0, 2]] + w[np.arange(len(h) * N).reshape(-1, N) % N],
    lambda h, w: h[np.arange(len(h)), :, np.arange(len(h)) % N][:, None] * h,
    lambda h, w: (fg.as_masked_tensor(h, KEPT[: len(h)]).cumsum(2) @ w).filled(1),
    lambda h, w: np.where(KEPT[: len(h)], h, w) + h @ h,
    lambda h, w: h.to_sparse().to_dense() + (h.to_sparse() @ w),
    lambda h, w: h + np.broadcast_to(w, h.shape).mean(1, keepdims=True) * w.sum(),
    written,
]
WEIGHTS = [
    lambda w: w,
    lambda w: w.T,
    lambda w: w[::-1],
    lambda w: w.reshape(-1).reshape(N, N),
    lambda w: np.sin(w),
    lambda w: (w / w.norm()).T,
]
INDEX = st.tuples(*(st.integers(0, n - 1) for n in (len(STEPS), len(WEIGHTS), 2)))


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(INDEX, min_size=1, max_size=4), st.integers(1, N), st.booleans())
def test_rows_equal_one_pass_for_each_sample(program, batch, masked):
    rng = np.random.default_rng(0)
    params = [fg.tensor(rng.normal(size=(N, N)), requires_grad=True) for _ in range(2)]
    h = np.tanh(rng.normal(size=(batch, N, N)) + params[0])
    for step, weight, which in program:
        h = np.tanh(STEPS[step](h, WEIGHTS[weight](params[which])))
    losses = (h * rng.normal(size=h.shape)).sum((1, 2))
    losses = fg.as_masked_tensor(losses, np.arange(batch) != 1) if masked else losses
    grads = fg.per_sample_grads(losses, params)
    assert_per_sample(grads, losses, params, atol=1e-9)
    assert_close(
        grads.project(4, 0), formed(gradients_one_by_one(losses, params)).project(4, 0), atol=1e-9
    )
