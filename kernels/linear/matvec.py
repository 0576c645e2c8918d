"""A matrix product with the norm before it and the activation or residual after it: the definition.

    y = residual + activation(norm(x) @ weight.T * scale + bias)

`x`, `residual` and `y` are float32 whatever the weights are, so the residual stream neither rounds nor overflows.
An int8 weight comes with `scale`, one factor a row, in the model's dtype.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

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


def quantise(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Symmetric int8 with one scale a row, rounded to the nearest step."""
    scale = (weight.float().abs().amax(1) / 127).clamp(min=torch.finfo(dtype).tiny * 2**-10).to(dtype)
    return (weight.float() / scale.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale


def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    activation: str = "none",
    scale: Tensor | None = None,
    *,
    product: Product = linear,
) -> Tensor:
    """[rows, k] -> [rows, n] for a weight [n, k], or [2n, k] with SwiGLU."""
    if norm_weight is not None:
        x = normalise(x, norm_weight, norm_bias, eps)
    y = product(x, weight, weight.dtype) if scale is None else product(x, weight, scale.dtype) * scale
    y = ACTIVATIONS[activation](y if bias is None else y + bias)
    return y if residual is None else y + residual
