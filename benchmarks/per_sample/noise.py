"""Adding Gaussian noise to float32 gradients and scaling them, in place."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Contenders, peer, race, row
from fastgrad.privacy.noise import KEY_BYTES, noised

DEVIATION, SCALE = 2.0, 0.25


def _contenders(size: int) -> Contenders:
    ours, theirs = np.ones((2, size), np.float32)
    rng = np.random.default_rng(0)

    def with_numpy() -> np.ndarray:
        noise = rng.standard_normal(size, np.float32)
        noise *= DEVIATION
        return np.multiply(np.add(theirs, noise, out=theirs), SCALE, out=theirs)

    contenders = {
        "fastgrad": lambda: noised(ours, rng.bytes(KEY_BYTES), DEVIATION, SCALE),
        "NumPy": with_numpy,
    }
    if torch := peer("torch"):
        values, noise = torch.ones(2, size)
        contenders["PyTorch"] = lambda: values.add_(noise.normal_(0, DEVIATION)).mul_(SCALE)
    if jax := peer("jax"):
        jitted = jax.jit(lambda x, key: (x + DEVIATION * jax.random.normal(key, x.shape)) * SCALE)
        arguments = jax.numpy.ones(size), jax.random.key(0)
        contenders["JAX"] = lambda: jitted(*arguments).block_until_ready()
    return contenders


def rows() -> Iterator[str]:
    for size in (535_818, 2**24):
        contenders = _contenders(size)
        for name, call in contenders.items():
            result = np.asarray(call())
            moments = result.mean(), result.std()
            np.testing.assert_allclose(moments, (SCALE, DEVIATION * SCALE), 0.02, err_msg=name)
        times = race(contenders)
        yield row(f"Gaussian noise added to {size:,} elements", times.pop("fastgrad"), times, None)
