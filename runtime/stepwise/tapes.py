"""The tape of a run whose text is still arriving."""

import sys
from collections.abc import Sequence


class OpenTape:
    """One thread adds to it while the scheduler's reads, so entries are only ever appended, and it closes last."""

    def __init__(self, entries: Sequence[list[int]]) -> None:
        self.entries = list(entries)  # the taped columns of each step's next row
        self.most_steps = sys.maxsize  # the limit for the whole text, once that is known
        self.closed = False

    def extend(self, entries: Sequence[list[int]]) -> None:
        """Take all the entries so far, of which the first are here already."""
        self.entries += entries[len(self.entries) :]

    def close(self, entries: Sequence[list[int]], most_steps: int) -> None:
        self.extend(entries)
        self.most_steps = most_steps
        self.closed = True
