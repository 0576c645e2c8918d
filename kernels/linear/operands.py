"""What a matrix product takes. Every form of the product, on every device, takes one `Operands`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Weight(NamedTuple):
    """A matrix [n, k] as it is stored. In the format int8, `scale` is one factor a row, in the model's dtype."""

    values: Tensor
    format: Literal["float", "int8"] = "float"
    scale: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The model's dtype, which the product's input may round to."""
        return self.values.dtype if self.scale is None else self.scale.dtype

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The tensors to store, under the names by which `named` finds them."""
        if self.scale is None:
            return {name: self.values}
        return {name: self.values, f"{name}_scale": self.scale}

    @classmethod
    def named(cls, tensors: Mapping[str, Tensor], name: str) -> "Weight":
        """The matrix of this name. The dtype of its values gives the format, and the format what else it needs."""
        values = tensors[name]
        if values.dtype == torch.int8:
            return cls(values, "int8", tensors[f"{name}_scale"])
        return cls(values)


def quantise(weight: Tensor, dtype: torch.dtype) -> Weight:
    """Symmetric int8 with one scale a row, rounded to the nearest step."""
    scale = (weight.float().abs().amax(1) / 127).clamp(min=torch.finfo(dtype).tiny * 2**-10).to(dtype)
    steps = (weight.float() / scale.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8)
    return Weight(steps, "int8", scale)


class Operands(NamedTuple):
    """The terms of `residual + activation(norm(x) @ weight.T + bias)`. Those that are None are left out."""

    x: Tensor
    weight: Weight
    bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None  # with it the norm is a LayerNorm, and without it an RMSNorm
    residual: Tensor | None = None
    eps: float = 0.0
    activation: str = "none"
    resident: int | None = None  # advice: keep so many bytes of the weight in a GPU's cache, and let the rest go first

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def width(self) -> int:
        """The columns of the result. A gated weight has two rows for each."""
        rows = self.weight.values.shape[0]
        return rows // 2 if self.gated else rows
