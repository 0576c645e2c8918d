"""The definitions' steps spelt for ONNX and TensorRT, which have no in-place inputs and rank ties in any order."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import attention, sampling
from .matvec import ACTIVATIONS, matvec, normalise
from .ops import Ops


class DeferredWrites:
    """Attention that leaves its caches alone, and notes what its caller must write into them. One serves one trace."""

    def __init__(self) -> None:
        self._writes: dict[Tensor, tuple[attention.Index, Tensor]] = {}

    def ops(self, *, whole_caches: bool = False, engine: bool = False) -> Ops:
        """With `whole_caches` a step ignores `span`, so its shapes never change. `engine` picks TensorRT's forms."""
        forms = attention.Forms(gather=self._gather, write=self._write)
        attend = partial(attention.attend, forms=forms._replace(mix=_mix_by_sums) if engine else forms)

        def attend_whole(qkv: Tensor, keys: Tensor, *rest: Any, span: int) -> Tensor:
            return attend(qkv, keys, *rest, span=keys.shape[2])

        product = _matvec_rounding_bias if engine else matvec
        return Ops(product, product, attend_whole if whole_caches else attend, attend, _sample)

    def outputs(self) -> list[Tensor]:
        """Each cache's new rows [n, size], then where they go [n] in a cache viewed as rows of that size."""
        if not self._writes:
            return []
        cache, ((slots, heads, entries), _) = next(iter(self._writes.items()))
        at = (slots * cache.shape[1] + heads) * cache.shape[2] + entries
        return [*(new.flatten(0, 2) for _, new in self._writes.values()), at.flatten()]

    def _write(self, cache: Tensor, index: attention.Index, new: Tensor) -> None:
        self._writes[cache] = (index, new)

    def _gather(self, cache: Tensor, slots: Tensor, span: int) -> Tensor:
        (_, _, entries), new = self._writes[cache]
        old, new = attention.gather(cache, slots, span), new.float().transpose(1, 2)
        if isinstance(new.shape[2], int) and new.shape[2] == 1:
            # A step. What lies beyond it may be NaN, which fused attention would not keep out.
            held, entry = torch.arange(span, device=old.device)[:, None], entries[:, None]
            return torch.where(held < entry, old, new)
        return old.scatter(2, entries[:, None].expand(new.shape), new)


def _mix_by_sums(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """TensorRT-RTX 1.4 folds the caches' casts into a matrix product, and then misreads or refuses the other factor."""
    weights = torch.where(visible, (q[..., None, :] * k[..., None, :, :]).sum(-1), -torch.inf).softmax(-1)
    return (weights[..., None] * v[..., None, :, :]).sum(-2)


def _matvec_rounding_bias(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    eps: float = 0.0,
    activation: str = "none",
    **rest: Any,
) -> Tensor:
    """A bias and an activation after it stay in the model's dtype. In float32, TensorRT-RTX 1.4 makes NaN of them."""
    if bias is None or activation == "none":
        return matvec(x, weight, bias, norm_weight, norm_bias, eps=eps, activation=activation, **rest)
    assert all(value is None for value in rest.values())
    if norm_weight is not None:
        x = normalise(x, norm_weight, norm_bias, eps)
    return ACTIVATIONS[activation](F.linear(x.to(weight.dtype), weight, bias)).float()


def _sample(logits: Tensor, controls: Tensor, seen: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    # All that TensorRT can do with bytes is to convert them.
    return sampling.sample(logits, controls, seen.float(), *rest, forms=sampling.Forms(_weigh_by_rank, _first_best))


def _weigh_by_rank(scores: Tensor, cut: sampling.Cut) -> Tensor:
    """Only the ranked values are used. Those above the last one kept stay, and of its equals the lowest ids do."""
    ranked = scores.topk(scores.shape[1]).values
    weights = cut(ranked)
    kept = (weights > 0).float().sum(-1, keepdim=True)
    last = ranked.gather(1, kept.long().clamp(min=1) - 1)
    above, equal = scores > last, scores == last
    stays = above | (equal & (equal.float().cumsum(-1) + above.float().sum(-1, keepdim=True) <= kept))
    return torch.where(stays, cut.heat(scores, ranked[:, :1]), 0.0)


def _first_best(scores: Tensor) -> Tensor:
    ids = torch.arange(scores.shape[1], device=scores.device)
    return torch.where(scores == scores.amax(-1, keepdim=True), ids, len(ids) - 1).amin(-1)
