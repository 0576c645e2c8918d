"""A matrix product with the norm before it and the activation or residual after it: the definition.

    y = residual + activation(norm(x) @ weight.T * scale + bias)

`x`, `residual` and `y` are float32 whatever the weights are, so the residual stream neither rounds nor overflows.
`scale` is an int8 weight's.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Operands

Product = Callable[[Tensor, Tensor, torch.dtype], Tensor]  # float32 [rows, k], [n, k], model's dtype -> [rows, n]


def _swiglu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return F.silu(gate) * up


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
    "swiglu": _swiglu,  # the weight is the gate's rows, then the up projection's
}


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """LayerNorm if there is a bias and RMSNorm if there is none, over the last dimension, in float32."""
    if bias is not None:
        return F.layer_norm(x, x.shape[-1:], weight.float(), bias.float(), eps)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The plain product. It rounds its input and its result to the model's dtype; other forms round less."""
    return F.linear(x.to(dtype), weight.to(dtype)).float()


def normalised(operands: Operands) -> Tensor:
    """The product's input, after its norm if it has one."""
    if operands.norm_weight is None:
        return operands.x
    return normalise(operands.x, operands.norm_weight, operands.norm_bias, operands.eps)


def matvec(operands: Operands, *, product: Product = linear) -> Tensor:
    """[rows, k] -> [rows, n] for a weight [n, k], or [2n, k] with SwiGLU."""
    weight = operands.weight
    y = product(normalised(operands), weight.values, weight.dtype)
    if weight.scale is not None:
        y = y * weight.scale
    if operands.bias is not None:
        y = y + operands.bias
    y = ACTIVATIONS[operands.activation](y)
    return y if operands.residual is None else y + operands.residual
