"""Layers and losses, with PyTorch's names, weight layouts and initialisation."""

from fastgrad.nn import functional as functional
from fastgrad.nn.layers.activations import *
from fastgrad.nn.layers.containers import *
from fastgrad.nn.layers.norms import *
from fastgrad.nn.layers.products import *
from fastgrad.nn.layers.windows import *
from fastgrad.nn.module import Buffer as Buffer
from fastgrad.nn.module import Module as Module
from fastgrad.nn.module import Parameter as Parameter
