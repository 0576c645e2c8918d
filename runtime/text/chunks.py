"""What the text front end gives a family: the chunks to speak, and the sentences in each."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from .scripts import letters, unwrapped

SPEAKER = re.compile(r"\[S\d+\]")  # whose turn it is, in a dialogue
MOST_LEADING = 4  # chunks that may pass a voice on before it settles
_LONG_GAP = re.compile(r"([\W_]{3})[\W_]{24,}([\W_]{2})")
_SHORTEST_VOICE = 30  # letters: about two seconds


class Boundary(IntEnum):
    """What ends a part of a text, from the weakest."""

    FORCED = 0  # a cut inside a sentence
    SENTENCE = 1
    ITEM = 2  # of a list, or a row of a table
    PARAGRAPH = 3
    HEADING = 4  # on either side of one


BLOCK_PAUSES = {Boundary.ITEM: 0.45, Boundary.PARAGRAPH: 0.7, Boundary.HEADING: 0.9}  # seconds


class Share(NamedTuple):
    """As much of one sentence as a chunk has."""

    sentence: str | None  # the whole of it as it was written, or None if it goes on in the next chunk
    letters: int  # a measure of how long this much of it takes to say


class Chunk(NamedTuple):
    text: str  # a slice of the text, after any normalising
    boundary: Boundary
    pause: float  # seconds of silence between it and a chunk that follows
    shares: Sequence[Share]
    speaker: str = ""  # the tag of a turn that began in an earlier chunk

    @property
    def said(self) -> str:
        """The text of its prompt. A ruler, a row of dots or the like is cut short, so that it takes no room."""
        text = _LONG_GAP.sub(r"\1 \2", unwrapped(self.text))
        return f"{self.speaker} {text}" if self.speaker else text

    @property
    def brief(self) -> bool:
        """Whether it is a title or the like, and too short to be the voice of a whole text."""
        return self.boundary >= Boundary.ITEM and letters(self.text) < _SHORTEST_VOICE
