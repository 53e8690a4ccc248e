"""Layers and losses as functions."""

from fastgrad.nn.functional.activations import *
from fastgrad.nn.functional.attention import *
from fastgrad.nn.functional.losses import *
from fastgrad.nn.functional.norms import *
from fastgrad.nn.functional.products import *
from fastgrad.nn.functional.windows import *
