"""Writes docs/reference/ from the docstrings of the public names: `python -m tests.reference`."""

import functools
import inspect
import types
from collections import defaultdict

import fastgrad as fg
import fastgrad.torch
from tests.support import ROOT

FOLDER = ROOT / "docs" / "reference"
MODULES = (
    *(fg, fg.linalg, fg.masked, fg.nn, fg.nn.functional, fg.optim, fg.torch),
    *(fg.per_sample, fg.privacy, fg.distributed),
)
TENSORS = (fg.Tensor, fg.MaskedTensor, fg.SparseTensor)
SOURCE = "`make generated` writes this page from the docstrings."
KEYWORDS = {
    fg: """
The `**options` of a reduction are `keepdims`, `where`, `out` and `dtype`. Only the entries at which
`where` holds count. `dim` and `keepdim` are other spellings of `axis` and `keepdims`.
""",
    fg.masked: "\nThe `**spellings` are `dim` for `axis`, and `keepdim` for `keepdims`.\n",
}
ELEMENTWISE = """\
## Elementwise functions

Each is also a method of tensors. With an underscore after its name, as in `fg.exp_(x)` or
`x.exp_()`, it writes to its first operand.

| function | also named | |
|---|---|---|"""


class Text(str):
    __repr__ = str.__str__


def is_ours(value):
    return getattr(value, "__module__", "").startswith("fastgrad")


def named(pairs):
    """Return the public names of each value, with the one that it was defined under first."""
    names = defaultdict(list)
    for name, value in sorted(pairs, key=lambda pair: pair[0].lower()):
        if not name.startswith("_"):
            names[value].insert(0 if name == getattr(value, "__name__", "") else 99, name)
    return dict(sorted(names.items(), key=lambda item: item[1][0].lower()))


@functools.cache
def public(module):
    names = getattr(module, "__all__", None) or dir(module)
    pairs = ((name, getattr(module, name)) for name in names)
    return named((name, value) for name, value in pairs if callable(value) and is_ours(value))


def parameters(function):
    """Yield them without annotations, and with no address in a default."""
    for each in inspect.signature(function).parameters.values():
        has_name = callable(each.default) and each.default is not each.empty
        default = Text(each.default.__name__) if has_name else each.default
        default = Text("...") if " at 0x" in repr(default) else default
        yield each.replace(annotation=each.empty, default=default)


def call(name, value, skip=0):
    if not callable(value):
        return f"`{name}`"
    return f"`{name}{inspect.Signature([*parameters(value)][skip:])}`".replace("(/, ", "(")


def text(value):
    assert inspect.getdoc(value), f"{value} has no docstring."
    return inspect.getdoc(value).replace("::\n", ":\n")


def entry(names, value, skip=0):
    also = f", or `{'`, `'.join(names[1:])}`" if names[1:] else ""
    return f"**{call(names[0], value, skip)}**{also}\n\n{text(value)}\n"


def members(kind, seen):
    """Yield the entries of a class's members, less those that the page has `seen`."""
    bases = filter(is_ours, reversed(kind.__mro__))
    found = {name: value for base in bases for name, value in vars(base).items()}
    wanted = (property, types.FunctionType)
    own = named(pair for pair in found.items() if isinstance(pair[1], wanted))
    own = {value: names for value, names in own.items() if names != ["forward"]}
    # PyTorch wraps a class's `step` when it is first instantiated.
    if owners := sorted({seen[key] for key in map(inspect.unwrap, own) if key in seen}):
        yield f"It shares the other members of `{'` and `'.join(owners)}`.\n"
    for value, (name, *others) in own.items():
        if inspect.unwrap(value) not in seen and value not in public(fg):
            seen[inspect.unwrap(value)] = kind.__name__
            yield entry([f"{kind.__name__}.{name}", *others], value, skip=1)


def elementwise(values):
    yield ELEMENTWISE
    for value, (name, *others) in values.items():
        if not name.endswith("_"):
            yield f"| {call(name, value)} | {' '.join(others)} | {text(value)} |"
    yield ""


def module_page(module):
    yield f"# `{module.__name__}`\n\n{text(module).splitlines()[0]}\n{SOURCE}\n"
    values = {value: names for value, names in public(module).items() if value not in TENSORS}
    generated = {value: values.pop(value) for value in [*values] if value.__module__ == "fastgrad"}
    classes, seen = {value: values.pop(value) for value in [*values] if inspect.isclass(value)}, {}
    if values:
        yield f"## Functions\n{KEYWORDS.get(module, '')}"
        yield from (entry(names, value) for value, names in values.items())
    if generated:
        yield from elementwise(generated)
    # A base comes before its subclasses, so that what they share stands under it.
    for kind in sorted(classes, key=lambda kind: any(base in classes for base in kind.__mro__[1:])):
        yield f"## `{kind.__name__}`\n\n{entry(classes[kind], kind)}"
        yield from (
            ["It is a [tensor](tensor.md).\n"]
            if issubclass(kind, fg.Tensor)
            else members(kind, seen)
        )


def tensor_page():
    shared = (n for f, names in public(fg).items() for n in names if vars(fg.Tensor).get(n) is f)
    methods = sorted(name for name in shared if getattr(fg, name).__module__ != "fastgrad")
    yield f"# The tensor classes\n\n{SOURCE}\n"
    yield "The elementwise [functions](fastgrad.md) are methods too, and so are these:"
    yield f"`{' '.join(methods)}`.\n"
    seen = {}
    for kind in TENSORS:
        yield f"## `{kind.__name__}`\n\n{text(kind)}\n"
        yield from members(kind, seen)


def pages():
    lines = {module.__name__.removeprefix("fastgrad."): module_page(module) for module in MODULES}
    lines["tensor"] = tensor_page()
    return {FOLDER / f"{name}.md": "\n".join(page) for name, page in lines.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, page in pages().items():
        path.write_text(page)
