"""The gated delta rule with its causal convolution, its gates and its output norm: the definition.

Each value head has a state S [key size, value size]. For one token, in this order:

    S = exp(g) S;  d = beta (v - S'k);  S = S + k d';  o = S'q
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear.matvec import normalise
from . import rings

UNIT_EPS = 1e-6  # of the norm that gives q and k unit length, whatever the model's own is
_FORGOTTEN = -60.0  # a log decay below this counts as zero: denormal numbers would slow a CPU's products


def convolve(new: Tensor, recent: Tensor, slots: Tensor, positions: Tensor, taps: Tensor) -> Tensor:
    """The causal convolution and SiLU of `new` [batch, rows, channels], which then joins the ring `recent`."""
    count = taps.shape[0]
    rows = new.shape[1]
    new = new.to(recent.dtype)
    before = positions[:, None] + torch.arange(1 - count, 0, device=new.device)
    old = torch.where(before[:, :, None] >= 0, recent[slots[:, None], 0, before % count], 0.0)
    inputs = torch.cat((old, new), dim=1).float()
    row = torch.arange(rows, device=new.device)
    rings.write(recent, slots, positions, new[:, None])
    return F.silu(torch.stack([inputs[:, row + tap] * taps[tap] for tap in range(count)]).sum(0))


def _one_row(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    state = state * g.exp()
    state = state + k.mT * (beta * (v - (state * k.mT).sum(2, keepdim=True)))
    return (state * q.mT).sum(2, keepdim=True), state


def many_rows(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """All rows at once. Each d depends linearly on the earlier ones, so together they solve a triangular system.

    All but the state are [batch, heads, rows, size], where g and beta have size 1. Returns o and the new state.
    """

    def decay(log: Tensor) -> Tensor:
        return torch.where(log > _FORGOTTEN, log.float().exp(), 0.0)

    row = torch.arange(q.shape[2], device=q.device)
    # In float32 its differences would lose their digits. Not cumsum, which torch 2.11 fails to compile for a GPU.
    so_far = torch.where(row[:, None] >= row, g.double().mT, 0.0).sum(-1, keepdim=True)
    whole = g.double().sum(2, keepdim=True)
    since_start = decay(so_far)
    between = torch.where(row[:, None] >= row, decay(so_far - so_far.mT), 0.0)
    wanted = beta * (v - since_start * (k @ state))
    d = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ d
    return out, decay(whole) * state + (decay(whole - so_far) * k).mT @ d


def delta(
    projected: Tensor,
    recent: Tensor,
    state: Tensor,
    slots: Tensor,
    positions: Tensor,
    taps: Tensor,
    rate: Tensor,
    rate_bias: Tensor,
    norm: Tensor,
    eps: float,
    *,
    rule: Callable[..., tuple[Tensor, Tensor]] = many_rows,
) -> Tensor:
    """Move some sequences' states on by their new rows.

    projected       float32 [batch * rows, channels + heads * (value size + 2)]: q, k and v, which are the
                    convolution's channels; then the output gate z; then a and b, one of each a head
    recent          [slots, 1, taps, channels]: a ring of the convolution's inputs
    state           [slots, heads, key size, value size]
    taps            float32 [taps, channels], the oldest input's first
    rate, rate_bias float32 [heads]: g = -rate softplus(a + rate_bias), and beta = sigmoid(b)

    Returns float32 [batch * rows, heads * value size]. At position 0 a slot may hold anything, NaN included. What is
    stored rounds to its tensor's dtype, the state once a call; all else is float32.
    """
    batch = slots.shape[0]
    _, heads, key_size, value_size = state.shape
    channels = taps.shape[1]
    values = heads * value_size
    rows = projected.shape[0] // batch
    keys = (channels - values) // 2
    mixed, z, a, b = projected.view(batch, rows, -1).split((channels, values, heads, heads), dim=2)
    q, k, v = convolve(mixed, recent, slots, positions, taps).split((keys, keys, values), dim=2)

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(2, (-1, key_size))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS)
        return x.repeat_interleave(heads * key_size // keys, dim=2).transpose(1, 2)

    g = (-rate * F.softplus(a + rate_bias)).mT[..., None]
    beta = b.sigmoid().mT[..., None]
    old = torch.where(positions[:, None, None, None] > 0, state[slots].float(), 0.0)
    rule = _one_row if isinstance(rows, int) and rows == 1 else rule
    out, new = rule(unit(q) * key_size**-0.5, unit(k), v.unflatten(2, (heads, -1)).transpose(1, 2), g, beta, old)
    state.index_put_((slots,), new.to(state.dtype))
    return (normalise(out.transpose(1, 2), norm, None, eps).flatten(2) * F.silu(z)).flatten(0, 1)
