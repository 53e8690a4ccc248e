"""Parameter groups: the forms in which users give them, and how saved ones are matched to them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastgrad.backend.device.gate import is_torch, view_of
from fastgrad.optim import operands
from fastgrad.optim.state import check_target
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import is_sparse

Group = dict[str, Any]
NAMES = "param_names"  # As in PyTorch, a group has this only if its parameters came with names.


def given_groups(params: Any) -> list[Mapping[str, Any]]:
    """Return the groups in an optimizer's first argument. Bare parameters make one."""
    if _is_one_param(params):
        raise TypeError("params must be a list of tensors, arrays or groups; wrap one in [ ].")
    if isinstance(params, Mapping):
        return [{"params": params}]
    given = _in_order(params)
    return given if all(isinstance(item, Mapping) for item in given) else [{"params": given}]


def new_group(given: Mapping[str, Any], defaults: Group) -> Group:
    """Return a group with all its options, and its checked parameters as a list."""
    if not isinstance(given, Mapping):
        raise TypeError(f'A group is a dict with "params", not a {type(given).__name__}.')
    if given.keys() - defaults.keys() - {NAMES} != {"params"}:
        raise ValueError(f'A group has "params" and any of {list(defaults)}, not {list(given)}.')
    params = given["params"]
    if isinstance(params, Mapping):
        params = flattened(params)
    params = [params] if _is_one_param(params) else _in_order(params)
    group = {**defaults, **given, "params": params}
    if pairs := [item for item in params if isinstance(item, tuple) and len(item) == 2]:
        group[NAMES] = [name for name, _ in pairs if isinstance(name, str)]
        group["params"] = [param for _, param in pairs]
    if NAMES in group and len(group[NAMES]) != len(params):
        raise TypeError("Give every parameter of a group as a (name, parameter) pair, or none.")
    for param in group["params"]:
        _check_param(param, group)
    return group


def check_together(groups: Sequence[Group]) -> None:
    """Raise unless there are parameters, and each is told from the others."""
    params, names = listed(groups), listed(groups, NAMES)
    if not params or len(set(map(id, params))) < len(params):
        raise ValueError("params must hold at least one parameter, and none of them twice.")
    if names and len(set(names)) < len(params):
        raise ValueError("Give every parameter a name of its own, in all groups, or give no names.")


def listed(groups: Sequence[Group], key: str = "params") -> list[Any]:
    """Return the parameters of all the groups, or their names."""
    return [item for group in groups for item in group.get(key, ())]


def options_of(group: Group) -> Group:
    """Return a group without its parameters and their names."""
    return {key: value for key, value in group.items() if key not in ("params", NAMES)}


def flattened(named: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the items of nested dicts, under their keys joined by dots."""
    for key, value in named.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def in_order_of(groups: Sequence[Group], grads: Mapping[Any, Any]) -> list[Any]:
    """Return named gradients as a list, in the order of the parameters."""
    names, named = listed(groups, NAMES), dict(flattened(grads))
    if not names:
        raise ValueError("These parameters have no names, so grads must be a list.")
    if odd := named.keys() ^ set(names):
        raise ValueError(
            f"grads must have exactly the parameters' names, with None to skip one, but only one "
            f"of the two has {sorted(odd)}."
        )
    return [named[name] for name in names]


def mismatch(saved: Any, groups: Sequence[Group]) -> str | None:
    """Return how the outline of a saved state differs from that of `groups`, if it does."""
    try:
        options = [set(group.keys()) for group in saved["param_groups"]]
        sizes = [group["params"] for group in saved["param_groups"]]
        names = [sorted(group.get(NAMES, ())) for group in saved["param_groups"]]
        count = len([state.keys() for state in saved["state"]])
    except (AttributeError, IndexError, KeyError, TypeError):
        return "it is not what the state_dict() of one of fastgrad.optim's classes returns"
    if sizes != (own := [len(group["params"]) for group in groups]):
        return f"its groups have {sizes} parameters, and these have {own}"
    if count != sum(own):
        return f"it has state for {count} of {sum(own)} parameters"
    for keys, theirs, group in zip(options, names, groups, strict=True):
        if odd := (keys ^ group.keys()) - {NAMES}:
            return f"only one of the two has the options {sorted(map(str, odd))}"
        if theirs and NAMES in group and theirs != sorted(group[NAMES]):
            odd = set(theirs) ^ set(group[NAMES])
            return f'only one of the two names {sorted(odd)}; rename them in its "{NAMES}"'
    return None


def states_in_order(saved: Mapping[str, Any], groups: Sequence[Group]) -> list[Any]:
    """Return each parameter's saved state: by name if both sides have names, else by position."""
    theirs, own = listed(saved["param_groups"], NAMES), listed(groups, NAMES)
    if not (theirs and own):
        return list(saved["state"])
    named = dict(zip(theirs, saved["state"], strict=True))
    return [named[name] for name in own]


def _is_one_param(value: Any) -> bool:
    return isinstance(value, Tensor) or is_torch(value) or view_of(value) is not None


def _in_order(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("params must keep their order, to match saved state; pass a list.")
    if hasattr(params, "parameters"):
        raise TypeError(f"params is a whole {type(params).__name__}; pass its parameters().")
    return list(params)


def _check_param(param: Any, group: Group) -> None:
    owner = param._family_base() if isinstance(param, Tensor) else param
    if not getattr(owner, "is_leaf", True):
        raise ValueError("A computed tensor cannot be optimized; pass the leaves behind it.")
    if is_sparse(param) and group.get("per_row"):
        raise ValueError("per_row needs dense parameters; put a sparse one in a group without it.")
    check_target("A parameter", operands.target(param, "A parameter"))
