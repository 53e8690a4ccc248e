"""Run the benchmarks, and print a Markdown table for each subject."""

import argparse
import importlib
import os
import subprocess
import sys

from benchmarks import page
from benchmarks.harness import HEADER
from fastgrad.backend.device.choice import _cuda_obstacle

SUBJECTS = [
    "masked",
    "gaps",
    "sparse",
    "optim",
    "functions",
    "nn",
    "per_sample",
    "autograd",
    "jit",
    "costs",
]


def table(subject: str, parts: list[str]) -> str:
    """Print a subject's section as it is measured, and return it."""
    title, _, introduction = importlib.import_module(f"benchmarks.{subject}").__doc__.partition(
        "\n"
    )
    lines = [f"## {title}\n{introduction}\n{HEADER}\n"]
    print(lines[0], end="", flush=True)
    # In a process of its own, no part meets another's threads, garbage or settings.
    for part in parts:
        code = f"from benchmarks.{subject}.{part} import rows\nfor row in rows(): print(row)"
        command, variables = [sys.executable, "-uc", code], os.environ | {"FASTGRAD_BACKEND": "cpu"}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        if process.returncode:
            sys.exit(f"{subject}.{part} failed.")
    print()
    return "".join(lines)


def main() -> None:
    parts = {name: importlib.import_module(f"benchmarks.{name}").PARTS for name in SUBJECTS}
    known = [*parts, *(f"{name}.{part}" for name in parts for part in parts[name]), "cuda"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--write", action="store_true", help="rewrite docs/performance.md")
    options = parser.parse_args()
    if unknown := [name for name in options.only if name not in known]:
        parser.error(f"no benchmark is named {unknown[0]}; choose from {', '.join(known)}")
    if options.write and options.only:
        parser.error("the page holds one whole run, so --write takes no names")

    only, sections = set(options.only or known), [page.machine()]
    print(sections[0])
    for name in parts:
        if chosen := [part for part in parts[name] if only & {name, f"{name}.{part}"}]:
            sections.append(table(name, chosen))
    if options.write:
        page.write(sections)
    if "cuda" in only and (obstacle := _cuda_obstacle()):
        print(f"The GPU's benchmarks were not run: {obstacle}")
    elif "cuda" in only:
        on_device = os.environ | {"FASTGRAD_BACKEND": "cuda"}
        subprocess.run([sys.executable, "-m", "benchmarks.cuda.table"], env=on_device, check=True)


main()
