"""Writes the stub from which type checkers learn the spellings of elementwise functions."""

import textwrap
from pathlib import Path

from fastgrad.tensor import spellings

STUB = Path(spellings.__file__).with_suffix(".pyi")
TEMPLATE = """\
# Written by `make generated`.
# fmt: off
from typing import Any

from fastgrad.tensor.core import Tensor

def _form(x: Any, /, *args: Any, **kwargs: Any) -> Tensor: ...

class Spellings:
{methods}

{functions}
"""


def assignments(names, indent):
    lines = textwrap.wrap(" ".join(f"{name}~=" for name in names), 94 - len(indent))
    return "\n".join(f"{indent}{line.replace('~', ' ')} _form" for line in lines)


def text():
    methods = [name for name in vars(spellings.Spellings) if name[0] != "_"]
    return TEMPLATE.format(
        methods=assignments(methods, "    "), functions=assignments(spellings.__all__, "")
    )


if __name__ == "__main__":
    STUB.write_text(text())
