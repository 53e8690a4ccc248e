"""Whose code a name is, and what is known of the libraries that are trusted.

*Trusted* code (the standard library, NumPy, SciPy, fastgrad) is taken to depend only on what it is
handed.
"""

import os
import random
import re
import sys
import types
from typing import Any

from fastgrad.jit.introspection import class_name, is_native


def _any_of(patterns: str) -> Any:
    return re.compile(rf"(?:{'|'.join(patterns.split())})(?:\..*)?").fullmatch


# These match dotted names, and all names inside them. A class that may be called ends in "()".
is_pure = _any_of(r"""
    _?(abc|bisect|collections|datetime|decimal|functools|heapq|json|operator|random|statistics)
    _?(struct|typing|warnings|weakref) _py_warnings _weakrefset _thread._local annotationlib
    argparse.Namespace builtins c?math contextlib copy dataclasses enum fractions itertools logging
    numbers pathlib pprint re reprlib string sys.(float|version)_info textwrap types""")
is_impure = _any_of(r"""
    builtins.(open|input|eval|exec|globals|locals|__import__|breakpoint) decimal.\w*context
    datetime.*\.(now|utcnow|today) random.(Random\(\)|SystemRandom.*)
    pathlib.*\.(open|(read|write)_\w+|exists|is_(file|dir)|l?stat|r?glob|iterdir|walk|mkdir|touch)
    pathlib.*\.(unlink|rmdir|rename|resolve|cwd|home) scipy.(io|datasets) scipy.*_npz
    numpy(\.\w+)*\.(load|save\w*|loadtxt|genfromtxt|fromfile|fromregex|memmap\(\)|[gs]eterr\w*)
    numpy.random.*(default_rng|seed|_state|(?<!Generator)\(\))
    fastgrad.(privacy|distributed|checkpoint|torch|rng) fastgrad.*_num_threads""")
is_reflection = _any_of(r"""
    builtins.((get|set|del|has)attr|vars|dir) _?operator.(attrgetter|methodcaller) copy pprint
    dataclasses.(asdict|astuple|replace) string.Formatter""")
is_inert = _any_of(r"""
    logging _?typing annotationlib pathlib re.Pattern numpy.dtypes numpy.[fi]info _abc fastgrad.ops
    _thread.(lock|RLock) _?ctypes.\w*CFuncPtr types.(GenericAlias|UnionType) _?struct.Struct
    builtins.(NoneType|NotImplementedType|ellipsis|range|code|\w+_descriptor)
    _?collections._tuplegetter numba.(core|np|cuda) uarray._Function""")
is_compiled_function = _any_of(r".*\.\w*(function|ufunc|fortran|builtin_m|FunctionDispatcher)\w*")
has_no_contents = _any_of(r"""
    builtins.(object|bool|int|float|complex|str|bytes) decimal.Decimal datetime
    types.SimpleNamespace _thread._local""")
# The methods of these bases read no attribute of a subclass's, or are provided for below.
_is_passive = _any_of(r"abc.ABC typing enum fastgrad.(nn.module|optim|tensor|autograd)")


def origin_of(name: str) -> str:
    """Return whose a dotted name is: "standard", "installed", "user", or a trusted package's."""
    top = name.partition(".")[0]
    if top in ("numpy", "scipy", "fastgrad"):
        return top
    module = sys.modules.get(top)
    file = vars(module).get("__file__") or "" if type(module) is types.ModuleType else ""
    if "site-packages" in file or "dist-packages" in file:
        return "installed"
    is_standard = not file.endswith(".py") or file.startswith(os.path.dirname(random.__file__))
    return "standard" if top in sys.stdlib_module_names and is_standard else "user"


def is_trusted(name: str) -> bool:
    return origin_of(name) not in ("user", "installed")


def is_published(value: Any, module: Any) -> bool:
    """Return whether `value` is one of the globals of a trusted module."""
    if type(module) is not str or not is_trusted(module):
        return False
    return id(value) in map(id, getattr(sys.modules.get(module), "__dict__", {}).values())


def is_library_class(cls: Any) -> bool:
    origin = origin_of(class_name(cls))
    if is_native(cls) or origin in ("numpy", "scipy", "fastgrad"):
        return True
    return is_published(cls, class_name(cls).rpartition(".")[0])  # make_dataclass's claim "types".


def reads_state(cls: Any) -> bool:
    """Return whether the methods of a trusted class may read any attribute of an instance."""
    return cls is types.SimpleNamespace or not (is_native(cls) or _is_passive(class_name(cls)))
