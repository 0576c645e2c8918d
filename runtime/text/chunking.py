"""A text cut into chunks of a budget, each a slice of it: whole sentences where they fit, and else parts of one."""

from collections.abc import Iterator
from itertools import pairwise

from .chunks import Boundary, Chunk
from .cuts import Count, cuts_to_fit
from .reading import Reading
from .scripts import speakable_groups, worth_saying


def pause_after(chunk: str) -> float:
    """Seconds of silence after a chunk that ends a sentence, by MOSS-TTS-Nano's rule."""
    return 0.40 if len(chunk.split()) <= 4 else 0.24


def split_text(reading: Reading, count: Count, budget: int) -> list[Chunk]:
    """Chunks of about `budget` at most. A text that needs no cut, or a budget of 0, gives the text untouched."""
    texts = [text.strip() for text in _packed(reading, count, budget)] if budget else []
    return reading.chunks(texts if len(texts) > 1 else [reading.text], pause_after)


def _packed(reading: Reading, count: Count, budget: int) -> Iterator[str]:
    """No chunk crosses the end of a block, or has marks alone."""
    chunk = ""
    closed = False
    for sentence in reading.sentences:
        spoken = sentence.spoken
        if chunk and not closed and count((chunk + spoken).strip()) <= budget:
            chunk += spoken
        else:
            if chunk and not closed and not worth_saying(chunk) and count(spoken.strip()) > budget:
                spoken = chunk + spoken  # it is to be cut anyway, so a fragment need not stand alone
            elif chunk:
                yield chunk
            *parts, chunk = _parts(spoken, count, budget)
            yield from parts
        closed = sentence.boundary >= Boundary.ITEM
    yield chunk


def _parts(sentence: str, count: Count, budget: int) -> list[str]:
    cuts = pairwise([0, *cuts_to_fit(sentence, count, budget)])
    return ["".join(group) for group in speakable_groups(sentence[start:end] for start, end in cuts)]
