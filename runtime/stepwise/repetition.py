"""Exact loops: a model that repeats itself to the letter will never stop."""

from collections.abc import Sequence
from typing import NamedTuple

EVERY = 16  # a run is looked at when its own length is a multiple of this, so its end never depends on other requests


class LoopRule(NamedTuple):
    """A loop is `copies` of one block. A block shorter than any of `periods` is found through a multiple of it."""

    periods: range
    copies: int

    def end(self, drawn: Sequence[object], after: int) -> int | None:
        """The first length beyond `after` at which the steps so far end in a loop."""
        ends = range(after - after % EVERY + EVERY, len(drawn) + 1, EVERY)
        return next((end for end in ends if self.period(drawn, end)), None)

    def period(self, drawn: Sequence[object], end: int) -> int | None:
        """The shortest period of a loop in which the first `end` steps end."""
        for period in self.periods:
            start = end - self.copies * period
            if start < 0:
                break
            if drawn[end - 1] == drawn[end - 1 - period] and drawn[start : end - period] == drawn[start + period : end]:
                return period
        return None


FRAMES = LoopRule(range(25, 51), 3)  # 6 s at least
TOKENS = LoopRule(range(128, 257), 8)
