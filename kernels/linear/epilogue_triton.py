"""What the matrix-vector and the tensor-core kernels share: prefetching, int8 weights, the bias and the activations."""

import triton
import triton.language as tl

from .matvec import ACTIVATIONS


def activation_code(name: str) -> int:
    return list(ACTIVATIONS).index(name)


_GELU, _GELU_TANH, _SILU, SWIGLU = (
    tl.constexpr(activation_code(name)) for name in ("gelu", "gelu_tanh", "silu", "swiglu")
)


@triton.jit
def to_float(tile: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """PTX is false in the interpreter, which runs no assembly."""
    if tile.dtype == tl.int8 and PTX:
        # The conversion instruction is too slow to keep up with memory. Instead each byte, plus 128, becomes the low
        # byte of the float 2**23, which one subtraction then removes.
        biased = tl.inline_asm_elementwise(
            "{ .reg .b32 u; xor.b32 u, $4, 0x80808080; prmt.b32 $0, u, 0x4B000000, 0x7440; "
            "prmt.b32 $1, u, 0x4B000000, 0x7441; prmt.b32 $2, u, 0x4B000000, 0x7442; "
            "prmt.b32 $3, u, 0x4B000000, 0x7443; }",
            "=r,=r,=r,=r,r",
            [tile],
            tl.float32,
            is_pure=True,
            pack=4,
        )
        values = biased - 8388736.0
    else:
        values = tile.to(tl.float32)
    return values


@triton.jit
def prefetch(weight_ptr: tl.tensor, rows: tl.tensor, first: tl.tensor, K: tl.constexpr, LINES: tl.constexpr) -> None:
    """Start some 128-byte lines of some rows, from column `first`, on their way into L2."""
    columns = tl.minimum(first + tl.arange(0, LINES) * (1024 // weight_ptr.dtype.element_ty.primitive_bitwidth), K - 1)
    lines = weight_ptr + rows[:, None] * K + columns[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def output_terms(
    scale_ptr: tl.tensor, bias_ptr: tl.tensor, rows: tl.tensor, SCALE: tl.constexpr, BIAS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.full(rows.shape, 1.0, tl.float32)
    bias = tl.zeros(rows.shape, tl.float32)
    if SCALE:
        scale = tl.load(scale_ptr + rows)
    if BIAS:
        bias = tl.load(bias_ptr + rows)
    return scale, bias


@triton.jit
def affine(y: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Apart from the loads, so that nothing waits for them until the sums are done."""
    return y * scale.to(tl.float32) + bias.to(tl.float32)


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """For SwiGLU this is the gate's half."""
    if ACTIVATION == _GELU:
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == _GELU_TANH:
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh t) / 2 = sigmoid 2t
    elif ACTIVATION == _SILU or ACTIVATION == SWIGLU:  # noqa: SIM109
        y = y * tl.sigmoid(y)
    return y
