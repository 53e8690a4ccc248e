"""A fair race: results are checked first, contenders take turns, and medians are reported."""

import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

Contenders = Mapping[str, Callable[[], Any]]

HEADER = (
    "| workload | fastgrad, ms | fastest peer, ms | ratio | target | next peer, and others |\n"
    "|---|---|---|---|---|---|"
)
ROUNDS = 7
PAUSE = 0.1  # Seconds for the last contender's threads to stop spinning.
TURN = 0.06  # Seconds of calls in one turn.


def peer(name: str) -> ModuleType | None:
    """Return a peer's module, or None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def check(contenders: Contenders, expected: Any, tolerance: float = 1e-3) -> None:
    """Raise unless every contender returns `expected`, which also compiles and warms each."""
    for name, call in contenders.items():
        result = call()
        result = result.filled(np.nan) if np.ma.isMaskedArray(result) else np.asarray(result)
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=name)


def check_replayed(jitted: Any, *args: Any) -> None:
    """Raise if a function under `fg.jit` runs as it is, which would time it without."""
    if "as it is" in (text := jitted.explain(*args)):
        raise AssertionError(text)


def race(
    contenders: Contenders, rounds: int = ROUNDS, pause: float = PAUSE, turn: float = TURN
) -> dict[str, float]:
    """Return each contender's median time in milliseconds."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            calls, end = [], time.perf_counter() + turn
            while not calls or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                calls.append(time.perf_counter() - start)
            times[name].append(statistics.median(calls) * 1e3)
    return {name: statistics.median(turns) for name, turns in times.items()}


def row(
    workload: str,
    ours: float,
    peers: Mapping[str, float],
    target: float | None,
    beside: Mapping[str, float] = {},
) -> str:
    """Return a line of the table. `target` is the least ratio of the peer's time to ours.

    The times `beside` are shown after the two fastest peers', and do not count for the ratio.
    """
    if not peers:
        return _line(workload, _figure(ours), "not run", "", "", "")
    fastest, *others = (f"{name} {_figure(peers[name])}" for name in sorted(peers, key=peers.get))
    others = [*others[:1], *(f"{name} {_figure(figure)}" for name, figure in beside.items())]
    ratio = min(peers.values()) / ours
    shown = f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"
    verdict = "" if target is None else f"{target:g}x, {_verdict(ratio >= target)}"
    return _line(workload, _figure(ours), fastest, shown, verdict, ", ".join(others))


def cost_row(workload: str, ours: float, base: float, name: str, most: float | None) -> str:
    """Return a line that compares two costs of our own. `name` says what costs `base`."""
    verdict = "" if most is None else f"within {most:g}x, {_verdict(ours <= most * base)}"
    ratio = f"{ours / base:.2f}x the cost"
    return _line(workload, _figure(ours), f"{name} {_figure(base)}", ratio, verdict, "")


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _figure(milliseconds: float) -> str:
    return f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"
