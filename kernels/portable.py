"""The definitions' steps spelt for ONNX, which has no in-place inputs, and for runtimes that rank ties in any order."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import attention, sampling
from .matvec import matvec
from .ops import Ops


class DeferredWrites:
    """Attention that leaves its caches alone, and notes what its caller must write into them. One serves one trace."""

    def __init__(self) -> None:
        self._writes: dict[Tensor, tuple[attention.Index, Tensor]] = {}

    def ops(self, *, whole_caches: bool = False) -> Ops:
        """With `whole_caches` a step ignores `span`, so that its shapes never change."""
        attend = partial(attention.attend, forms=attention.Forms(gather=self._gather, write=self._write))

        def attend_whole(qkv: Tensor, keys: Tensor, *rest: Any, span: int) -> Tensor:
            return attend(qkv, keys, *rest, span=keys.shape[2])

        return Ops(matvec, matvec, attend_whole if whole_caches else attend, attend, _sample)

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
