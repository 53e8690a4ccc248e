"""Times the public calls on a GPU, beside PyTorch, plain CuPy and the card's copy bandwidth.

Tensors must live on the device, so this needs FASTGRAD_BACKEND=cuda.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

import fastgrad as fg
from benchmarks.cuda import masked, sparse
from benchmarks.cuda.workload import Workload

TARGET = 0.8  # Of the copy bandwidth.
LR, EPSILON = -0.1, 1e-5
WARM_UP_ROUNDS = 2


def plain_wngrad(xp: Any, param: Any, b: Any, grad: Any) -> tuple[Any, Any]:
    if xp.__name__ == "torch":
        param.addcmul_(grad, LR / (b + EPSILON))
    else:
        param += LR / (b + EPSILON) * grad
    b += xp.dot(grad, grad) / (b + EPSILON)
    return param, b


def plain_sparse_wngrad(xp: Any, param: Any, b: Any, rows: Any, grad: Any) -> tuple[Any, Any]:
    if xp.__name__ == "torch":
        param.index_add_(0, rows, LR / (b + EPSILON) * grad)
    else:
        xp.add.at(param, rows, LR / (b + EPSILON) * grad)
    b += xp.dot(grad.ravel(), grad.ravel()) / b
    return param, b


def plain_adam(xp: Any, param: Any, mean: Any, square: Any, step: Any, grad: Any) -> tuple[Any]:
    step += 1
    if xp.__name__ == "torch":
        options = {"lr": -LR, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
        arrays = [param], [grad], [mean], [square], [], [step[0]]
        xp._fused_adam_(*arrays, **options, amsgrad=False, maximize=False)
        return (param,)
    mean += 0.1 * (grad - mean)
    square += 0.001 * (grad * grad - square)
    param += LR / (1 - 0.9**step) * mean / (xp.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return (param,)


def plain_convolve(xp: Any, signal: Any, taps: Any) -> tuple[Any]:
    if xp.__name__ == "torch":
        with xp.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return (xp.nn.functional.conv1d(signal[None], taps.flip(0)[None, None])[0],)
    return (xp.convolve(signal, taps, "valid"),)


def our_adam(param: Any, *arrays: Any) -> tuple[Any]:
    fg.optim.adam_step(param, *arrays, -LR)
    return (param,)


def workloads(shrink: int) -> Iterator[Workload]:
    """Yield the workloads, with each long axis divided by `shrink` or its square."""
    rng = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return rng.random(shape, np.float32)

    def cut(length: int, times: int = 1) -> int:
        return max(length // shrink**times, 2)

    yield from masked.workloads(rng, cut)
    yield from sparse.workloads(rng, cut)

    size, b = cut(2**25, 2), np.ones(1, np.float32)
    yield Workload(
        f"wngrad, {size}",
        (random(size), b, random(size)),
        3 * 4 * size,
        lambda *arrays: fg.optim.wngrad(*arrays, LR),
        plain_wngrad,
    )

    state = np.zeros(size, np.float32), random(size), np.full(1, 1000, np.float32)
    arrays = random(size), *state, random(size)
    yield Workload(f"Adam, {size}", arrays, 7 * 4 * size, our_adam, plain_adam)

    count, height = cut(16_384), cut(2**20, 2)
    yield Workload(
        f"sparse_wngrad, {count} rows of {height} x 64",
        (random(height, 64), b, rng.integers(height, size=count), random(count, 64)),
        count * (3 * 4 * 64 + 8),
        lambda *arrays: fg.optim.sparse_wngrad(*arrays, LR),
        plain_sparse_wngrad,
    )

    length = cut(2**22, 2)
    yield Workload(
        f"convolve, {length} by 15",
        (random(length), random(15)),
        2 * 4 * length,
        lambda signal, taps: (fg.convolve(signal, taps, "valid").data,),
        plain_convolve,
    )

    batch, outputs, inputs = cut(256), cut(512), cut(784)
    yield Workload(
        f"outer, {batch} x {outputs} x {inputs}",
        (random(batch, inputs), random(batch, outputs)),
        4 * batch * (outputs * inputs + outputs + inputs),
        lambda x, grad: (fg.per_sample.outer(x, grad),),
        lambda xp, x, grad: (grad[:, :, None] * x[:, None, :],),
    )


def checked_calls(workload: Workload, torch: Any, device: str) -> dict[str, Callable[[], Any]]:
    """Return each contender's call, on arrays of its own, once its result has proved right."""
    exact = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in workload.arrays]
    with np.errstate(invalid="ignore"):  # A row of 8 may be hidden entirely.
        expected = workload.plain(np, *workload.prepare(np, *exact))
    ours, plain = (workload.prepare(xp, *map(cupy.array, workload.arrays)) for xp in (fg, cupy))
    calls = {
        "fastgrad": functools.partial(workload.ours, *ours),
        "CuPy": functools.partial(workload.plain, cupy, *plain),
    }
    if torch is not None:
        tensors = [torch.tensor(array, device=device) for array in workload.arrays]
        calls["PyTorch"] = functools.partial(
            workload.plain, torch, *workload.prepare(torch, *tensors)
        )
    for name, call in calls.items():
        for result, wanted in zip(call(), expected, strict=True):
            found = result.cpu().numpy() if name == "PyTorch" else result.get()
            culprit = f"{name}: {workload.name}"
            np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5, err_msg=culprit)
    return calls


class Timing(NamedTuple):
    device_ms: float
    host_ms: float


def median_times(
    calls: dict[str, Callable[[], Any]], ballast: Any, rounds: int
) -> dict[str, Timing]:
    """Time the calls in turn. CuPy and PyTorch both use the default stream."""
    samples: dict[str, list[Timing]] = {name: [] for name in calls}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name, call in calls.items():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            # Empties the cache, and busies the device while the host queues the call.
            ballast.sum()
            start.record()
            began = time.perf_counter()
            call()
            host_ms = (time.perf_counter() - began) * 1000
            end.record()
            end.synchronize()
            samples[name].append(Timing(cupy.cuda.get_elapsed_time(start, end), host_ms))
    return {
        name: Timing(*map(statistics.median, zip(*times[WARM_UP_ROUNDS:], strict=True)))
        for name, times in samples.items()
    }


def torch_on_cuda() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def table_row(workload: Workload, times: dict[str, Timing], copy_gb_per_s: float) -> list[str]:
    ours = times["fastgrad"]
    peers = [times.get(name) for name in ("PyTorch", "CuPy")]
    share = workload.traffic / ours.device_ms / 1e6 / copy_gb_per_s
    ahead = all(ours.device_ms < peer.device_ms for peer in peers if peer)
    verdict = "missed" if share < TARGET or not ahead else "met" if all(peers) else "unknown"
    cells = [f"{timing.device_ms:.3f}" if timing else "not run" for timing in (ours, *peers)]
    return [workload.name, *cells, f"{share:.0%}", verdict, f"{ours.host_ms:.3f}"]


def main(shrink: int = 1, rounds: int = 21) -> None:
    """Print a Markdown table. A `shrink` above 1 serves only to show that this runs."""
    torch = torch_on_cuda()
    ballast = cupy.ones(2**28 // shrink**3 + 1, np.float32)
    copy = functools.partial(cupy.copyto, cupy.empty_like(ballast), ballast)
    copy_ms = median_times({"copy": copy}, ballast, rounds)["copy"].device_ms
    copy_gb_per_s = 2 * ballast.nbytes / copy_ms / 1e6

    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    peer = "PyTorch not run" if torch is None else f"PyTorch {torch.__version__}"
    print(f"{card}; fastgrad {fg.__version__}, CuPy {cupy.__version__}, {peer}.")
    print(f"A copy reads and writes {copy_gb_per_s:.0f} GB/s.", end=" ")
    print(f"Target: {TARGET:.0%} of that, and ahead of both peers.")
    print(f"float32, masks half valid. Medians of {rounds}, in ms between device events, with a")
    print("cold cache. The last column is the time that the host takes to queue fastgrad's call.\n")
    print("| workload | fastgrad | PyTorch | CuPy | of copy bandwidth | target | host |")
    print("|---|--:|--:|--:|--:|---|--:|")
    for workload in workloads(shrink):
        times = median_times(checked_calls(workload, torch, "cuda"), ballast, rounds)
        print(f"| {' | '.join(table_row(workload, times, copy_gb_per_s))} |")


if __name__ == "__main__":
    main()
