"""Draw docs/performance.svg from the rows of docs/performance.md that have a target."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
ROW = re.compile(r"^\| ([^|]+) \| [^|]+ \| [^|]+ \| ([\d.]+)x \| ([\d.]+)x, (\S+) \|", re.MULTILINE)


def main() -> None:
    rows = [
        row for row in ROW.findall(PAGE.read_text()) if not re.search("the same|NaN as", row[0])
    ]
    names, ratios, targets, verdicts = zip(*rows, strict=True)
    places = range(len(names))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 8})
    figure, axes = plt.subplots(figsize=(9, 0.17 * len(names) + 0.8), layout="constrained")
    colours = ["tab:blue" if verdict == "met" else "tab:orange" for verdict in verdicts]
    axes.barh(places, [float(ratio) - 1 for ratio in ratios], left=1, color=colours)
    axes.plot(list(map(float, targets)), places, "k|", label="target")
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(names), -1))
    axes.set_xticks(ticks := [0.1, 0.3, 1, 3, 10, 30], [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(places, names)
    axes.legend(loc="lower right")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
