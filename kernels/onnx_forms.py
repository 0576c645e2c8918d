"""The definitions' steps spelt for ONNX and TensorRT, which have no in-place inputs and rank ties in any order."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import causal
from .attention.gated import attend_gated
from .attention.memory import recall
from .attention.packed import attend_packed
from .convolution import convolve
from .linear.matvec import ACTIVATIONS, matvec, normalised
from .linear.operands import Operands
from .ops import Ops
from .recurrent.delta import delta
from .sampling import sampler

_SHORT_CACHE = 256  # entries


class DeferredWrites:
    """Leaves a program's state alone, and notes what its caller must write into it. One serves one trace."""

    def __init__(self) -> None:
        self.noted: dict[Tensor, tuple[causal.Index, Tensor]] = {}

    def write(self, state: Tensor, index: causal.Index, new: Tensor) -> None:
        self.noted[state] = (index, new)

    def outputs(self) -> list[Tensor]:
        """Each state's new rows [n, size], then where they go [n] in a state viewed as rows of that size."""
        if not self.noted:
            return []
        state, ((slots, heads, entries), _) = next(iter(self.noted.items()))
        at = (slots * state.shape[1] + heads) * state.shape[2] + entries
        return [*(new.flatten(0, 2) for _, new in self.noted.values()), at.flatten()]


def portable_ops(writes: DeferredWrites, *, engine: bool = False) -> Ops:
    """`engine` picks TensorRT's forms. The recurrent operators write in place, so no such back end takes them."""
    return Ops(
        matvec=_matvec_rounding_bias if engine else matvec,
        matmul=_matvec_rounding_bias if engine else matvec,
        matmul_invariant=matvec,
        matmul_rows=_matvec_rounding_bias if engine else matvec,
        matmul_packed=matvec,
        attend=partial(_attend, writes, engine),
        attend_one=partial(_attend_in_engine if engine else _attend, writes, engine),
        attend_rows=partial(_attend, writes, engine),
        attend_ring=partial(causal.attend_ring, whole=partial(_attend, writes, engine)),
        attend_packed=attend_packed,
        sample=_sample,
        stored=causal.inlined,
        write=writes.write,
        delta_rows=delta,
        delta_one=delta,
        gated_one=attend_gated,
        recall_one=recall,
        convolve=convolve,
    )


def _attend(writes: DeferredWrites, engine: bool, *arguments: Any, **reach: Any) -> Tensor:
    mix = _mix_by_sums if engine else causal.mix
    forms = causal.Forms(gather=partial(_gather, writes), mix=mix, write=writes.write)
    return causal.attend(*arguments, **reach, forms=forms)


def _attend_in_engine(writes: DeferredWrites, engine: bool, qkv: Tensor, keys: Tensor, *rest: Any, span: int) -> Tensor:
    """An engine is prepared anew for each shape. So a short cache, such as a frame's, is read whole at every step."""
    capacity = keys.shape[2]
    return _attend(writes, engine, qkv, keys, *rest, span=capacity if capacity <= _SHORT_CACHE else span)


def _gather(writes: DeferredWrites, cache: Tensor, slots: Tensor, span: int) -> Tensor:
    """The cache's entries as they will be once the noted rows are written."""
    (_, _, entries), new = writes.noted[cache]
    old = causal.gather(cache, slots, span)
    new = new.float().transpose(1, 2)
    if isinstance(new.shape[2], int) and new.shape[2] == 1:
        # A step. What lies beyond it may be NaN, which fused attention would not keep out.
        held = torch.arange(span, device=old.device)[:, None]
        return torch.where(held < entries[:, None], old, new)
    return old.scatter(2, entries[:, None].expand(new.shape), new)


def _mix_by_sums(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """TensorRT-RTX 1.4 folds the caches' casts into a matrix product, and then misreads or refuses the other factor."""
    weights = torch.where(visible, (q[..., None, :] * k[..., None, :, :]).sum(-1), -torch.inf).softmax(-1)
    return (weights[..., None] * v[..., None, :, :]).sum(-2)


def _matvec_rounding_bias(operands: Operands) -> Tensor:
    """A bias and an activation after it stay in the model's dtype. In float32, TensorRT-RTX 1.4 makes NaN of them."""
    if operands.bias is None or operands.activation == "none":
        return matvec(operands)
    weight = operands.weight
    assert weight.format == "float" and operands.residual is None
    y = F.linear(normalised(operands).to(weight.dtype), weight.values, operands.bias)
    return ACTIVATIONS[operands.activation](y).float()


def _sample(logits: Tensor, controls: Tensor, seen: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    # All that TensorRT can do with bytes is to convert them.
    return sampler.sample(logits, controls, seen.float(), *rest, forms=sampler.Forms(_weigh_by_rank, _first_best))


def _weigh_by_rank(scores: Tensor, cut: sampler.Cut) -> Tensor:
    """Only the ranked values are used. Those above the last one kept stay, and of its equals the lowest ids do."""
    ranked = scores.topk(scores.shape[1]).values
    weights = cut(ranked)
    kept = (weights > 0).float().sum(-1, keepdim=True)
    last = ranked.gather(1, kept.long().clamp(min=1) - 1)
    above = scores > last
    equal = scores == last
    stays = above | (equal & (equal.float().cumsum(-1) + above.float().sum(-1, keepdim=True) <= kept))
    return torch.where(stays, cut.heat(scores, ranked[:, :1]), 0.0)


def _first_best(scores: Tensor) -> Tensor:
    ids = torch.arange(scores.shape[1], device=scores.device)
    return torch.where(scores == scores.amax(-1, keepdim=True), ids, len(ids) - 1).amin(-1)
