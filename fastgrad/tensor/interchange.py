"""What the array API standard asks of a tensor itself: its namespace, its device and DLPack."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fastgrad.backend import imported
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.tracing import recording
from fastgrad.ops.base import takes_no_sparse
from fastgrad.tensor.callers import called_by, caller_in
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.protocols import SPECIAL

API_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"


def default_device() -> Any:
    """Return where new tensors are made: "cpu", or CuPy's current Device."""
    return library().empty(0).device


def require_device(device: Any, own: Any = None) -> None:
    """Raise unless `device` is None or the `own` one, by default that of new tensors."""
    if device is not None and device != (own := default_device() if own is None else own):
        raise ValueError(
            f"Tensors live on {own!r}, which FASTGRAD_BACKEND chose, and cannot move to "
            f"{device!r}. For the values on the host, call numpy()."
        )


def require_unmasked(x: Tensor) -> None:
    """Raise if a tensor is masked. Code for the standard would count its hidden entries."""
    if x._valid is not None:
        raise TypeError(
            "The array API has no masks, so code written for it, such as SciPy's, would count this "
            "tensor's hidden entries. Call fastgrad's own functions, such as fg.logsumexp and "
            "fg.var, or pass only the valid entries: masked.get_data()[masked.get_mask()]."
        )


def _namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise ValueError(f"api_version must be None or one of {API_VERSIONS}, got {api_version!r}.")
    # Two callers do better with NumPy's namespace, whose calls come back to the tensor. xarray
    # needs functions that the standard lacks.
    if called_by("xarray"):
        return np
    # SciPy's wrapper then calls its bare ufunc, which takes masks, and arrays beside tensors.
    wrapper = caller_in("scipy.special._support_alternative_backends", "scipy")
    if wrapper and getattr(wrapper.f_locals.get("self"), "name", None) in SPECIAL:
        return wrapper.f_globals["array_namespace"](np.empty(0))
    require_unmasked(x)
    return imported("fastgrad.array_api")


class Interchange:
    @property
    def __array_namespace__(self: Any) -> Callable[..., ModuleType]:
        """Called, it gives `fastgrad.array_api`."""
        if called_by("xarray.core.indexing"):  # It would then refuse to pick single points.
            raise AttributeError("xarray is to index a tensor as it does NumPy's arrays.")
        return functools.partial(_namespace, self)

    @property
    def device(self: Any) -> Any:
        """Where the values live: "cpu", or a CuPy Device."""
        return self._array.device

    def to_device(self: Any, device: Any, /, stream: None = None) -> Tensor:
        """Return this tensor, if that is its own device. A process has only one."""
        require_device(device, self.device)
        return self

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return _untraced(self)._array.__dlpack_device__()

    def __dlpack__(
        self: Any,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the memory, as `data` does, unless that would lose a gradient or a mask."""
        if self._valid is not None:
            raise TypeError("DLPack would lose the mask; export masked.filled(value).")
        if self._pattern is not None:
            raise takes_no_sparse("DLPack")
        _untraced(self)._check_convertible(implicitly=True)
        # PyTorch writes to what is read-only, and aborts the process at a negative stride.
        is_unsafe = self._read_only or min(self._array.strides, default=0) < 0
        is_copied = is_unsafe if copy is None else copy
        array = self._array.copy("K") if is_copied else self.data
        return array.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )


def _untraced(x: Tensor) -> Any:
    if tape := recording():
        tape.give_up("it hands a tensor to another library through DLPack")
    return x
