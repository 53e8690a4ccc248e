"""Writes a run's figures into docs/performance.md, and draws them in docs/performance.svg."""

import os
import platform
import re
import textwrap
from importlib import metadata
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
MARK = "<!-- `make performance` writes the rest of this page. -->\n"
PACKAGES = "numpy numba torch jax numbagg bottleneck pandas polars flox opacus mygrad autograd"
WITH_TARGET = re.compile(r"^\| (.+?) \| .+? \| .+? \| \**([\d.]+)x\** \| ([\d.]+)x, (\S+) \|", re.M)


def machine() -> str:
    """Return a section that names the processor and the installed versions."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", info.read_text() if info.exists() else "", re.M))
    processor = fields.get("model name", platform.processor())
    if "cpu family" in fields:  # A virtual machine may hide the rest of the name.
        processor += f" (family {fields['cpu family']}, model {fields['model']})"
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'not run')}" for name in PACKAGES.split())
    text = f"{processor}, {os.cpu_count()} cores. Python {platform.python_version()}, {versions}."
    return f"## The machine\n\n{textwrap.fill(text, 100)}\n"


def write(sections: list[str]) -> None:
    by_hand, _ = PAGE.read_text().split(MARK)
    PAGE.write_text("\n".join([by_hand + MARK, *sections]))
    rows = WITH_TARGET.findall("".join(sections))
    draw([row for row in rows if not row[0].startswith("the same")])


def draw(rows: list[tuple[str, str, str, str]]) -> None:
    import matplotlib.pyplot as plt

    names, ratios, targets, verdicts = zip(*rows, strict=True)
    places = range(len(names))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, axes = plt.subplots(figsize=(9, 0.17 * len(names) + 0.8), layout="constrained")
    colours = ["tab:blue" if verdict == "met" else "tab:orange" for verdict in verdicts]
    axes.barh(places, [float(ratio) - 1 for ratio in ratios], left=1, color=colours)
    axes.plot(list(map(float, targets)), places, "k|", label="target")
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(names), -1))
    axes.set_xticks(ticks := [0.1, 0.3, 1, 3, 10, 30], [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(places, [name.replace("`", "") for name in names])
    axes.legend(loc="lower right")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
