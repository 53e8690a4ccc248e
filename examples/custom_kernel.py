"""Plug your own Numba kernel into the graph: fit the rate of an exponential moving average."""

import numba
import numpy as np
import scipy.optimize

import fastgrad as fg


@numba.njit
def smooth(x: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Each output moves from the one before towards its input. NumPy has no way to say that."""
    out, level = np.empty_like(x), 0.0
    for i in range(len(x)):
        level += rate[0] * (x[i] - level)
        out[i] = level
    return out


@numba.njit
def smooth_backward(
    grad: np.ndarray, out: np.ndarray, x: np.ndarray, rate: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    by_x, by_rate, by_level = np.empty_like(x), np.zeros(1), 0.0
    for i in range(len(x) - 1, -1, -1):
        by_level = grad[i] + (1 - rate[0]) * by_level
        by_x[i] = rate[0] * by_level
        by_rate[0] += by_level * (x[i] - (out[i - 1] if i else 0.0))
    return by_x, by_rate


moving_average = fg.custom_vjp(smooth, smooth_backward)


def main() -> None:
    rng = np.random.default_rng(0)
    fg.check_grad(moving_average, rng.normal(size=6), [0.3])

    # A random walk seen through noise. Kalman's gain is the best rate, and has a closed form.
    drift = 0.2
    series = (drift * rng.normal(size=100_000)).cumsum() + rng.normal(size=100_000)
    best = drift * (np.sqrt(drift**2 + 4) - drift) / 2

    def forecast_error(logit: np.ndarray) -> fg.Tensor:
        return np.mean((moving_average(series[:-1], fg.sigmoid(logit)) - series[1:]) ** 2)

    fit = scipy.optimize.minimize(fg.value_and_grad(forecast_error), np.zeros(1), jac=True)
    print(f"Best rate in theory: {best:.3f}")
    print(f"Fitted rate: {fg.sigmoid(fit.x).item():.3f}")


if __name__ == "__main__":
    main()
