"""The programs: pure functions of named tensors. Called with `DEFINITIONS`, they are the eager reference.

Activations are float32 [rows, width]. A tensor that a model lacks (a bias, a q/k norm) is simply not an input.
"""

from ...kernels.linear.matvec import normalise
from .base import Definition, Tensors, apply
from .codec import Project, Quantize, WindowBlock
from .hybrid import DeltaBlock, GatedBlock, HybridBlock, MemoryBlock
from .kinds import KINDS, definition_of, example_inputs, function, kind_of
from .tracing import trace
from .transformer import Adapter, Block, Embed, Head, Norm, StepBlock

__all__ = [
    "KINDS",
    "Adapter",
    "Block",
    "Definition",
    "DeltaBlock",
    "Embed",
    "GatedBlock",
    "Head",
    "HybridBlock",
    "MemoryBlock",
    "Norm",
    "Project",
    "Quantize",
    "StepBlock",
    "Tensors",
    "WindowBlock",
    "apply",
    "definition_of",
    "example_inputs",
    "function",
    "kind_of",
    "normalise",
    "trace",
]
