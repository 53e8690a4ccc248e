"""Takes a model that was trained in fastgrad to PyTorch."""

import torch

from fastgrad.backend.device.arrays import to_host
from fastgrad.nn import Module
from fastgrad.tensor.dispatch import bare_array


def state_dict(module: Module) -> dict[str, torch.Tensor]:
    """Return a copy of a fastgrad module's parameters and buffers, as PyTorch tensors on the CPU.

    The same model in PyTorch takes it in `load_state_dict`.
    """
    if not isinstance(module, Module):
        kind = f"{type(module).__module__.partition('.')[0]}'s {type(module).__name__}"
        raise TypeError(f"state_dict takes a fastgrad.nn.Module, not {kind}.")
    return {
        name: torch.from_numpy(to_host(bare_array(tensor, f"For {name}, PyTorch")).copy("C"))
        for name, tensor in module.state_dict().items()
    }
