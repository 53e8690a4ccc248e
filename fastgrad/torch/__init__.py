"""fastgrad's optimizers for PyTorch models. Importing this package imports PyTorch.

`import fastgrad.torch as optim` takes the place of `import torch.optim as optim`.
"""

try:
    from torch.optim import Optimizer, lr_scheduler
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fastgrad.torch needs PyTorch; install it, or use fastgrad.optim.", name="torch"
    ) from error

from fastgrad.torch.modules import state_dict
from fastgrad.torch.optimizers import SGD, Adagrad, Adam, AdamW, Lion, RMSprop, WNGrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Optimizer",
    "RMSprop",
    "WNGrad",
    "lr_scheduler",
    "state_dict",
]
