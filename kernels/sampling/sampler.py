"""Guidance, penalties, pad mask, temperature, top-k, top-p and the draw, with every setting per row: the definition.

`artifacts.controls` gives the layout of `controls` and `seen`. Equal scores rank by lower id.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...artifacts import controls as layout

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

    def last_rank(self, size: int) -> Tensor:
        return torch.where(self.top_k >= 1, self.top_k.clamp(max=size), size).long() - 1

    def exactly(self, ranked: Tensor) -> Tensor:
        """As a call, but top-k keeps exactly k, and top-p an id only if the mass before it is less than p."""
        ranks = torch.arange(ranked.shape[1], device=ranked.device)
        return self._nucleus(ranked, ranks <= self.last_rank(ranked.shape[1]), torch.lt)

    def __call__(self, ranked: Tensor) -> Tensor:
        """The weights of scores that are in descending order; 0 for those that are cut off."""
        return self._nucleus(ranked, ranked >= ranked.gather(1, self.last_rank(ranked.shape[1])), torch.le)

    def _nucleus(self, ranked: Tensor, in_top_k: Tensor, within: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        weights = torch.where(in_top_k, self.heat(ranked, ranked[:, :1]), 0.0)
        mass = weights.cumsum(-1)
        return torch.where(within(mass - weights, self.top_p * mass[:, -1:]) | (self.top_p >= 1), weights, 0.0)


def _by_rank(scores: Tensor, cut: Cut) -> Tensor:
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter(1, order, cut(ranked))


class Forms(NamedTuple):
    """Steps that a back end may spell its own way, without changing what they compute."""

    by_rank: Callable[[Tensor, Cut], Tensor] = _by_rank
    best: Callable[[Tensor], Tensor] = lambda scores: scores.argmax(-1)


PLAIN = Forms()


def _cuts_nothing(pinned: Mapping[str, float]) -> bool:
    return pinned.get("top_k") == 0 and pinned.get("top_p") == 1


def weigh(scores: Tensor, controls: Tensor, pinned: Mapping[str, float], forms: Forms = PLAIN) -> Tensor:
    """Unnormalised probabilities [batch, ids] after temperature, top-k and top-p."""
    cut = Cut(*_settings(controls, pinned)[:3])
    if _cuts_nothing(pinned):  # so nothing needs ranking
        return cut.heat(scores, scores.amax(-1, keepdim=True))
    return forms.by_rank(scores, cut)


def line_up(
    scores: Tensor, controls: Tensor, pinned: Mapping[str, float], forms: Forms = PLAIN
) -> tuple[Tensor, Tensor | None]:
    """The weights in the order that a draw goes through them, and their ids; None if that is id order in every row.

    A row that is RANKED, and has top-k or top-p, goes in order of score.
    """
    if controls.shape[1] <= layout.RANKED or _cuts_nothing(pinned):
        return weigh(scores, controls, pinned, forms), None
    cut = Cut(*_settings(controls, pinned)[:3])
    ranked, order = scores.sort(dim=-1, descending=True, stable=True)
    by_score = (controls[:, layout.RANKED, None] > 0) & ((cut.top_k >= 1) | (cut.top_p < 1))
    weights = torch.where(by_score, cut.exactly(ranked), torch.zeros_like(scores).scatter(1, order, cut(ranked)))
    return weights, torch.where(by_score, order, torch.arange(scores.shape[1], device=scores.device))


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
    """Draw one id a row: the first whose running mass, in the order of `line_up`, exceeds the row's draw.

    logits    float32 [batch, ids]
    controls  float32 [batch, COLUMNS], or with the column RANKED too
    seen      uint8 [slots, at least ids]
    pairs     int64 [batch, 2]
    tables    up to two of [at least ids, width]: each drawn id's row of each is returned too, as float32
    pinned    settings that are constants, in place of their columns
    """
    pinned = pinned or {}
    size = logits.shape[1]
    logits = guide(logits, controls, pairs)
    scores = penalise(logits, controls, seen.index_select(0, slots)[:, :size], pinned)
    code = forms.best(scores)
    draw = controls[:, layout.DRAW]
    if pinned.get("temperature") != 0:
        weights, ids = line_up(scores, controls, pinned, forms)
        mass = weights.cumsum(-1)
        beyond = (weights > 0) & (mass > draw[:, None] * mass[:, -1:])
        drawn = torch.where(beyond, torch.arange(size, device=logits.device), size).amin(-1)
        found = drawn if ids is None else ids.gather(1, drawn.clamp(max=size - 1)[:, None])[:, 0]
        code = torch.where((_settings(controls, pinned)[layout.TEMPERATURE][:, 0] > 0) & (drawn < size), found, code)
    code = torch.where(draw < 0, (-1 - draw).long(), code)
    broken = (_valid(logits, controls) & ~logits.isfinite()).any(-1)
    code = torch.where(broken, layout.NOT_FINITE, code)
    return code, *(table.index_select(0, code.clamp(0, len(table) - 1)).float() for table in tables)
