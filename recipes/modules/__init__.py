"""A user's own `nn.Module` as a part of a model: traced into a graph, rewritten onto our operators, and checked."""

from .loading import load
from .parts import Attention, FusedLinear
from .roles import adapter, conditioner, input_embedding, tabulate

__all__ = ["Attention", "FusedLinear", "adapter", "conditioner", "input_embedding", "load", "tabulate"]
