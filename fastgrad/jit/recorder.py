"""The tape as the library sees it: an array module, kernels, tensors and side effects."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from fastgrad import rng
from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.jit.numpy_calls import COPIES, NumpyTape
from fastgrad.jit.reach import Reach, reach
from fastgrad.jit.steps import CHECKS, EFFECTS, Kernel, Undo
from fastgrad.jit.tape import Effects, saving
from fastgrad.jit.templates import Shell, filled, leaves, mapped
from fastgrad.jit.tracers import Traced, is_array
from fastgrad.kernels.interface import Kernels
from fastgrad.optim.base import Optimizer, contents_of, own_gradient
from fastgrad.tensor.core import Tensor

_OUTPUTS = {
    "add_noise": ["values"],
    "compress": ["columns"],
    "expand": ["labels"],
    "reduce": ["out", "counts"],
    "sort_labels": ["offsets", "order"],
    "standardize_gradient": ["sums", "out"],
    "sum_rows": [],
    "window_max": ["winners", "out"],
}
"""What the kernels write to, unless that is `out`."""


class _Kernels:
    """A backend's kernels, whose calls are noted."""

    def __init__(self, tape: NumpyTape, module: Any) -> None:
        self._tape, self._module = tape, module

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, Kernel(self._module, name))

    def _call(self, kernel: Kernel, *args: Any) -> Any:
        tape, found = self._tape, list[Traced]()
        values = mapped(functools.partial(tape.untrace, found), args)
        written = [args[i] for i in _output_positions(kernel.name)]
        if any(map(tape.varies, found)) or any(isinstance(x, Traced) for x in written):
            return tape.write(kernel, f"kernel {kernel.name}", args, {}, *written)
        return tape.untraced(kernel, *values)


@functools.cache
def _output_positions(name: str) -> list[int]:
    parameters = list(inspect.signature(getattr(Kernels, name)).parameters)[1:]
    return list(map(parameters.index, _OUTPUTS.get(name, ["out"])))


class _Library:
    """NumPy or CuPy, with functions that return tracers."""

    def __init__(self, tape: "Recorder", module: Any) -> None:
        self.tape, self.module, self.ndarray = tape, module, module.ndarray

    def __getattr__(self, name: str) -> Any:
        if isinstance(theirs := getattr(np, name, None), np.ufunc):
            return theirs
        function = getattr(self.module, name)
        if name in COPIES:
            return functools.partial(self._converted, function, name)
        return lambda *args, **options: self.tape.numpy(function, name, args, options)

    def empty(self, *args: Any, **options: Any) -> Any:
        made = self.zeros(*args, **options)
        made._origin.is_blank = not self.tape.varies(made)
        return made

    def full(self, shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
        made = self.empty(shape, np.result_type(fill_value) if dtype is None else dtype, **options)
        made[...] = fill_value
        return made

    def _converted(self, function: Any, name: str, data: Any, *args: Any, **options: Any) -> Any:
        if isinstance(data, Traced) and on_device(data) == (self.module is not np):
            return self.tape.view(function, name, data, *args, **options)
        if is_array(type(data)) and function(data, *args, **options) is data:
            return self.tape.borrowed(data)
        return self.tape.note(function, (data, *args), options, "array")


class Recorder(NumpyTape):
    """A tape for the whole library. `optimizers` are those that it may step."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        super().__init__()
        self.library = functools.cache(functools.partial(_Library, self))
        self.kernels = functools.partial(_Kernels, self)
        self._options = {id(x): contents_of(x.param_groups) for x in optimizers}
        self._callbacks: dict[Any, Reach] = {}
        self.shadows: dict[int, Any] = {}  # See `watching.py`.
        self.of_tensors: list[Any] = []  # The arrays of the tensors that it is given or reaches.
        self.stepped: list[Tensor] = []  # Once for each step, which counts its writes by itself.

    def as_array(self, data: Any, dtype: np.dtype[Any] | None) -> Any:
        """Return what holds tracers as an array, or else None."""
        if isinstance(data, Traced):
            return library_of(cast(Array, data)).asarray(data, dtype)
        if any(isinstance(leaf, Traced) for leaf in leaves(data)):
            return self.library(np).array(data, dtype)
        return None

    def to_library(self, array: Array, target: Any) -> Any:
        """Return `array` as a tracer of a module that `library` has returned."""
        module = getattr(target, "module", target)
        if isinstance(array, module.ndarray):
            return array if isinstance(array, Traced) else self.borrowed(array)
        return self.call(to_library, array, module)

    # As an argument of a call, a tensor is its values alone.

    def template(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Shell(leaf.__class__, mapped(self.template, _values_of(leaf)))
        return super().template(leaf)

    def untrace(self, found: list[Traced], leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            state = mapped(functools.partial(self.untrace, found), _values_of(leaf))
            return filled(leaf.__class__, state)
        return super().untrace(found, leaf)

    # Calls with side effects.

    def next_key(self) -> Any:
        """Note a draw from fastgrad's random stream."""
        key = self.note(
            _next_key, (), {}, "dropout's key", Effects(writes=[EFFECTS], save=_saving_stream)
        )
        return key.item()

    def check(self, require: Callable[..., None], *args: Any) -> None:
        """Note a check that a device makes without the host."""
        self.note(require, args, {}, "a check on the device", Effects(writes=[CHECKS, EFFECTS]))

    def callback(self, function: Callable[..., Any], *args: Any) -> Any:
        """Note a call that runs the user's code among `args`, which a replay will run again.

        By then the function has returned, so what that code reaches must stay as it is now.
        """
        parts = [x for x in leaves(args) if not isinstance(x, Traced) and not is_array(type(x))]
        key = tuple(map(id, parts))
        if key not in self._callbacks:
            self._callbacks[key] = self.untraced(reach, parts)
        self._check_callbacks([self._callbacks[key]])
        effects = Effects(reads=self.buffers.inputs(), writes=[EFFECTS])
        result = self.note(function, args, {}, "custom_vjp", effects)
        self._check_callbacks([self._callbacks[key]])
        return result

    def _check_callbacks(self, reaches: Iterable[Reach]) -> None:
        for reached in reaches:
            if reached.obstacle or not self.untraced(reached.holds):
                self.give_up("a custom_vjp's closure changes, or holds an array of the function's")
            if any(
                "_grad" in self.shadows[id(x)].changes()
                for x in reached.tensors
                if id(x) in self.shadows
            ):
                self.give_up("a custom_vjp reaches a tensor whose gradient changes")

    def finish(self) -> None:
        super().finish()
        self._check_callbacks(self._callbacks.values())

    def step(self, optimizer: Optimizer, grads: Any) -> None:
        """Note an optimizer's step, which on replay reads its options afresh."""
        params = optimizer._params
        if (options := self._options.get(id(optimizer))) is None:
            self.give_up("it makes its own optimizer")
        if list(map(id, options)) != list(map(id, contents_of(optimizer.param_groups))):
            self.give_up("it changes its optimizer's options")
        if not all(isinstance(param, Tensor) for param in params):
            self.give_up("its optimizer has parameters that are not tensors")
        grads = list(map(own_gradient, params)) if grads is None else grads
        buffers = [param._array._origin.buffer for param in params]
        save = functools.partial(_saving_optimizer, optimizer)
        effects = Effects((), self.buffers.inputs(), [EFFECTS, *buffers], save)
        step = functools.partial(Optimizer._replayed_step, optimizer, object())
        self.note(step, (mapped(_bare, grads),), {}, f"{type(optimizer).__name__}.step", effects)
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                param._shared_storage().count_write()
                self.stepped.append(param)

    def update(self, function: Any, args: Any, options: Any, inputs: Sequence[str]) -> Any:
        """Note a step on plain arrays or tensors, which writes to all of them but its `inputs`."""
        given = inspect.signature(function).bind(*args, **options).arguments
        targets = {n: x for n, x in given.items() if n not in inputs and hasattr(x, "shape")}
        tensors = {n: x for n, x in targets.items() if isinstance(x, Tensor)}
        if not all(x._is_plain() and not x._read_only for x in tensors.values()):
            self.give_up("it steps a masked or sparse tensor with a function")
        arrays = {name: tensor._array for name, tensor in tensors.items()}
        written = list((targets | arrays).values())
        name = function.__name__
        result = self.note(function, (), given | arrays, name, Effects(written, (), [EFFECTS]))
        for tensor in tensors.values():
            tensor._shared_storage().count_write()
        if tensors and result is not None:
            if len(result) > 2:
                self.give_up(f"it asks {name} for more than its tensors")
            return given["param"], given["seq_b"]
        return result


def _bare(grad: Any) -> Any:
    return grad._array if isinstance(grad, Tensor) and grad._is_plain() else grad


def _values_of(tensor: Tensor) -> dict[str, Any]:
    state = {name: getattr(tensor, name) for name in ("_array", "_valid", "_pattern", "_layout")}
    return state | dict.fromkeys(("_node", "_base", "_storage", "_unwatched", "_grad"))


def _next_key() -> np.uint64:
    return np.uint64(rng.next_key())


def _saving_stream() -> Undo:
    return functools.partial(rng.set_rng_state, rng.get_rng_state())


def _saving_optimizer(optimizer: Optimizer) -> Undo:
    optimizer._settings()  # This makes any state that is still missing.
    arrays = [param._array for param in optimizer._params]
    undos = list(map(saving, arrays + leaves(optimizer._states)))
    storages = [param._shared_storage() for param in optimizer._params]
    versions = [(each, each.version) for one in storages for each in one.joined or (one,)]
    readings = dict(vars(optimizer._readings))

    def undo() -> None:
        vars(optimizer._readings).update(readings)
        for restore in undos:
            restore()
        for storage, version in versions:
            storage.version = version

    return undo
