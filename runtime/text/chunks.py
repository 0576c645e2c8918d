"""What the text front end gives a family: the chunks to speak, and the sentences in each."""

from collections.abc import Sequence
from typing import NamedTuple


class Share(NamedTuple):
    """As much of one sentence as a chunk has."""

    sentence: str | None  # the whole of it as it was written, or None if it goes on in the next chunk
    letters: int  # a measure of how long this much of it takes to say


class Chunk(NamedTuple):
    text: str
    pause: float  # seconds of silence between it and a chunk that follows
    shares: Sequence[Share]
