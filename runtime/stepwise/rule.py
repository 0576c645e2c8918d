"""The frame rule: what a step's draws mean, when they end an utterance, and which row they lead to.

The plan states it, and nothing but this module reads it. A text model's rule is the simplest case: one channel, which
is the output and the next row, and which stops at the request's own ids.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...artifacts import controls as layout
from ...artifacts.manifest import Column, Decoder

_CONTINUE = 0  # the decision that is forced until an utterance may stop


class StepRule:
    """Channels from `first_code` on are the output. A channel before them only decides whether to stop."""

    def __init__(self, decoder: Decoder) -> None:
        frames = decoder.frames
        self.channels = len(decoder.channels)
        self.columns = decoder.generated_row
        self.first_code = 1 if frames and frames.decides else 0
        self.codebooks = self.channels - self.first_code
        self.stop_channels = frames.stop.channels if frames else 1
        self.unused_code = frames.unused_code if frames else 0
        self._pad_code = frames.pad_code if frames else 0
        self.truncates = bool(frames and frames.truncates)
        self.masks_stop = decoder.stop_is_extra_id
        self.taped = _places(self.columns, "tape")
        self.constant = _places(self.columns, "constant")
        self.drawn = _places(self.columns, "drawn")
        self._code_columns = {channel: place for place, channel in self.drawn.items() if channel >= self.first_code}
        self.code_ids = min(decoder.columns[place] for place in self._code_columns.values())  # with the pad code

    def depths(self) -> list[int]:
        """The numbers of channels to capture a graph for. A request runs the shortest that has its codebooks."""
        shorter = [n_vq for n_vq in (4, 8, 16, 32) if self.truncates and n_vq < self.codebooks]
        return [self.first_code + n_vq for n_vq in (*shorter, self.codebooks)]

    def frames(self, drawn: Sequence[Sequence[int]], depth: int) -> Tensor:
        """The codes [frames, n_vq] of some steps. Step t is frame t; a delay pattern would be undone here."""
        codes = [step[self.first_code : depth] for step in drawn]
        return torch.tensor(codes, dtype=torch.int64).view(-1, depth - self.first_code)

    def force(self, draws: Tensor, min_steps: int, depth: int) -> None:
        """In draws [steps, channels], make the first decisions continue, and leave out the channels past `depth`."""
        values = draws.numpy()
        values[:min_steps, : self.first_code] = layout.forced(_CONTINUE)
        values[:, depth:] = layout.forced(self.unused_code)

    def truncated(self, rows: Tensor, depth: int) -> Tensor:
        """A copy of prompt rows without the codes of the channels past `depth`."""
        copy = rows.numpy().copy()
        unused = [place for channel, place in self._code_columns.items() if channel >= depth]
        if unused:
            copy[:, unused] = self.unused_code
        return torch.from_numpy(copy)

    def has_codes(self, rows: Tensor) -> np.ndarray:
        """Which of a speech model's prompt rows are frames."""
        return rows.numpy()[:, self._code_columns[min(self._code_columns)]] < self._pad_code

    def mark_prompt(self, seen: Tensor, rows: Tensor) -> None:
        """Mark the codes of prompt rows in `seen` [channels, ids], for a penalty that counts them."""
        for channel, place in self._code_columns.items():
            seen[channel].scatter_(0, rows[:, place], layout.IN_PROMPT)

    def fed_back(self, codes: Tensor) -> Tensor:
        """Of `codes` [batch, channels], those of the next row's `drawn` columns. As a rule that takes no copy."""
        channels = list(self.drawn.values())
        if channels == list(range(channels[0], self.channels)):
            return codes[:, channels[0] :]
        return torch.stack([codes[:, channel] for channel in channels], dim=1)


def _places(columns: Sequence[Column], source: str) -> dict[int, int]:
    """The `value` of each column that has this source, by its place in the row."""
    return {place: column.value for place, column in enumerate(columns) if column.source == source}
