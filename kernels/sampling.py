"""Guidance, penalties, pad mask, temperature, top-k, top-p and the draw, with every setting per row: the definition.

`artifacts.controls` gives the layout of `controls` and `seen`. Equal scores rank by lower id.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..artifacts import controls as layout

MIN_TEMPERATURE = 1e-30  # keeps the division finite; anything this cold is argmax in effect


def _settings(controls: Tensor, pinned: Mapping[str, float]) -> list[Tensor]:
    """One [batch, 1] tensor a setting, in column order."""
    columns = (controls[:, column, None] for column in range(len(layout.SETTINGS)))
    return [
        torch.full_like(given, pinned[name]) if name in pinned else given
        for name, given in zip(layout.SETTINGS, columns, strict=True)
    ]


def _valid(logits: Tensor, controls: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) < controls[:, layout.LIMIT, None]


def guide(logits: Tensor, controls: Tensor, pairs: Tensor) -> Tensor:
    """Classifier-free guidance. Both rows of a request get the same logits, and so go on to draw the same id."""
    conditional, neutral = (logits.index_select(0, rows) for rows in pairs.unbind(1))
    scale = controls[:, layout.GUIDANCE, None]
    return torch.where(scale == 1, conditional, neutral + scale * (conditional - neutral))


def penalise(logits: Tensor, controls: Tensor, seen: Tensor, pinned: Mapping[str, float]) -> Tensor:
    """Scores [batch, ids]: the logits after both penalties, with masked ids at -inf."""
    *_, repetition, presence = _settings(controls, pinned)
    scores = torch.where(seen > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits)
    scores = torch.where(seen == layout.GENERATED, scores - presence, scores)
    return torch.where(_valid(logits, controls), scores, -torch.inf)


class Cut(NamedTuple):
    """Top-k keeps every score as large as the k-th. Top-p then keeps an id if the mass before it is at most p."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor

    def heat(self, scores: Tensor, best: Tensor) -> Tensor:
        return ((scores - best) / self.temperature.clamp(min=MIN_TEMPERATURE)).exp()

    def __call__(self, ranked: Tensor) -> Tensor:
        """The weights of scores that are in descending order; 0 for those that are cut off."""
        size = ranked.shape[1]
        kth = ranked.gather(1, torch.where(self.top_k >= 1, self.top_k.clamp(max=size), size).long() - 1)
        weights = torch.where(ranked >= kth, self.heat(ranked, ranked[:, :1]), 0.0)
        mass = weights.cumsum(-1)
        return torch.where((mass - weights <= self.top_p * mass[:, -1:]) | (self.top_p >= 1), weights, 0.0)


def _by_rank(scores: Tensor, cut: Cut) -> Tensor:
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter(1, order, cut(ranked))


class Forms(NamedTuple):
    """Steps that a back end may spell its own way, without changing what they compute."""

    by_rank: Callable[[Tensor, Cut], Tensor] = _by_rank
    best: Callable[[Tensor], Tensor] = lambda scores: scores.argmax(-1)


PLAIN = Forms()


def weigh(scores: Tensor, controls: Tensor, pinned: Mapping[str, float], forms: Forms = PLAIN) -> Tensor:
    """Unnormalised probabilities [batch, ids] after temperature, top-k and top-p."""
    cut = Cut(*_settings(controls, pinned)[:3])
    if pinned.get("top_k") == 0 and pinned.get("top_p") == 1:  # nothing is cut off, so nothing needs ranking
        return cut.heat(scores, scores.amax(-1, keepdim=True))
    return forms.by_rank(scores, cut)


def sample(
    logits: Tensor,
    controls: Tensor,
    seen: Tensor,
    slots: Tensor,
    pairs: Tensor,
    tables: Sequence[Tensor] = (),
    pinned: Mapping[str, float] | None = None,
    *,
    forms: Forms = PLAIN,
) -> tuple[Tensor, ...]:
    """Draw one id a row: the first whose running mass, in id order, exceeds the row's draw.

    logits    float32 [batch, ids]
    controls  float32 [batch, COLUMNS]
    seen      uint8 [slots, at least ids]
    pairs     int64 [batch, 2]
    tables    up to two of [at least ids, width]: each drawn id's row of each is returned too, as float32
    pinned    settings that are constants, in place of their columns
    """
    pinned = pinned or {}
    size, logits = logits.shape[1], guide(logits, controls, pairs)
    scores = penalise(logits, controls, seen.index_select(0, slots)[:, :size], pinned)
    code = forms.best(scores)
    draw = controls[:, layout.DRAW]
    if pinned.get("temperature") != 0:
        weights = weigh(scores, controls, pinned, forms)
        mass = weights.cumsum(-1)
        beyond = (weights > 0) & (mass > draw[:, None] * mass[:, -1:])
        drawn = torch.where(beyond, torch.arange(size, device=logits.device), size).amin(-1)
        code = torch.where((_settings(controls, pinned)[layout.TEMPERATURE][:, 0] > 0) & (drawn < size), drawn, code)
    code = torch.where(draw < 0, (-1 - draw).long(), code)
    broken = (_valid(logits, controls) & ~logits.isfinite()).any(-1)
    code = torch.where(broken, layout.NOT_FINITE, code)
    return code, *(table.index_select(0, code.clamp(0, len(table) - 1)).float() for table in tables)
