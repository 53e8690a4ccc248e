"""The globals, attributes, imports and strings that a code object names."""

import dis
import functools
import re
import types
from itertools import zip_longest
from typing import Any, NamedTuple


class Uses(NamedTuple):
    globals: dict[str, None]  # A set in order, so that paths are the same in every run.
    attributes: set[str]
    imports: list[str]
    strings: list[str]
    stored: set[str]


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType) -> Uses:
    """Return what `code` and the code inside it name. An unknown opcode counts as naming both."""
    uses, matches = Uses({}, set(), [], [], set()), False
    constants: list[Any] = [code]
    for constant in constants:
        if type(constant) is str:
            uses.strings.append(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif type(constant) is types.CodeType:
            constants += constant.co_consts
            ops = list(dis.get_instructions(constant))
            matches |= any(op.opname == "MATCH_CLASS" for op in ops)
            ops = [op for op in ops if op.opcode in dis.hasname or "STORE" in op.opname]
            for op, following in zip_longest(ops, [op.argval for op in ops[1:]]):
                if op.opcode not in dis.hasname:
                    continue
                if op.opname.startswith(("STORE", "DELETE")):
                    uses.stored.add(op.argval)
                if op.opname == "IMPORT_NAME":
                    uses.imports.append(op.argval)
                elif not re.search("ATTR|METHOD|IMPORT_FROM", op.opname):
                    uses.globals[op.argval] = None
                if op.argval == "__class__" or (op.argval == "type" and "GLOBAL" in op.opname):
                    use = op.argval.replace("type", "type()")  # To name a class is harmless.
                    uses.attributes.update([] if following == "__name__" else [use])
                elif not re.search("GLOBAL|NAME", op.opname):
                    uses.attributes.add(op.argval)
    uses.attributes.update(uses.strings if matches else ())  # As in `case Point(x=0)`.
    return uses
