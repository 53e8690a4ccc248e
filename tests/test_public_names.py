import inspect

import pytest

import fastgrad as fg

MODULES = [
    fg.distributed,
    fg.linalg,
    fg.masked,
    fg.nn,
    fg.nn.functional,
    fg.optim,
    fg.per_sample,
    fg.privacy,
]


@pytest.mark.parametrize("module", [fg, *MODULES], ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring(module):
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    public = {name: getattr(module, name) for name in names}
    for name, kind in list(public.items()):
        if inspect.isclass(kind):
            public |= {
                f"{name}.{key}": member
                for key, member in inspect.getmembers(kind)
                if key[0] != "_"
                and key != "forward"
                and (callable(member) or isinstance(member, property))
            }
    assert [name for name, value in public.items() if not inspect.getdoc(value)] == []
