"""How many frames a text takes to say. OmniVoice needs that before it starts."""

import math
import unicodedata
from bisect import bisect_left

NATURAL = 50  # frames. A shorter estimate is stretched, since short speech is slower.
_PACE = ("Nice to meet you.", 25)  # a text and its frames, for speech with no reference
_CATEGORIES = {"M": 0.0, "P": 0.5, "S": 0.5, "Z": 0.2, "N": 3.5}
_TATWEEL = "\u0640"
_ALPHABET = 1.0
_ABJAD = 1.5
_ABUGIDA = 1.8
_KANA = 2.2
_HANGUL = 2.5
_SYLLABLE = 3.0
# A letter's weight, by the last code point of each run of Unicode blocks.
_SCRIPTS = (
    (0x058F, _ALPHABET),  # Latin to Armenian
    (0x08FF, _ABJAD),  # Hebrew, Arabic
    (0x0DFF, _ABUGIDA),  # Devanagari to Sinhala
    (0x0EFF, 1.5),  # Thai, Lao
    (0x109F, _ABUGIDA),  # Tibetan, Myanmar
    (0x10FF, _ALPHABET),
    (0x11FF, _HANGUL),
    (0x139F, _SYLLABLE),  # Ethiopic
    (0x177F, _ALPHABET),
    (0x17FF, _ABUGIDA),  # Khmer
    (0x18FF, _ALPHABET),
    (0x1C7F, _ABUGIDA),  # Limbu to Ol Chiki
    (0x1CBF, _ALPHABET),
    (0x1CFF, _ABUGIDA),
    (0x1EFF, _ALPHABET),
    (0x30FF, _KANA),
    (0x312F, _SYLLABLE),  # Bopomofo
    (0x318F, _HANGUL),
    (0xA4CF, _SYLLABLE),  # Han, Yi
    (0xA7FF, _ALPHABET),
    (0xA82F, _ABUGIDA),
    (0xA87F, _ALPHABET),
    (0xA95F, _ABUGIDA),
    (0xA97F, _HANGUL),
    (0xAAFF, _ABUGIDA),  # Javanese to Meetei Mayek
    (0xAB2F, _SYLLABLE),
    (0xABBF, _ALPHABET),
    (0xABFF, _ABUGIDA),
    (0xD7AF, _HANGUL),
    (0xFAFF, _SYLLABLE),
    (0xFDFF, _ABJAD),
    (0xFE6F, _ALPHABET),
    (0xFEFF, _ABJAD),
    (0x20000, _ALPHABET),
    (0x10FFFF, _SYLLABLE),  # rare Han
)
_ENDS = [end for end, _ in _SCRIPTS]


def weight(text: str) -> float:
    """How long a text is to say, where a Latin letter counts 1."""
    return sum(map(_weight, text))


def _weight(character: str) -> float:
    if character == _TATWEEL:
        return 0.0
    known = _CATEGORIES.get(unicodedata.category(character)[0])
    return _SCRIPTS[bisect_left(_ENDS, ord(character))][1] if known is None else known


def paced(text: str, reference: tuple[str, float] | None = None) -> float:
    """Frames at the pace of a reference, which is a transcript and its frames."""
    transcript, frames = reference or _PACE
    return weight(text) / ((weight(transcript) or 1.0) / frames)


def estimate(text: str, reference: tuple[str, float] | None = None, speed: float = 1.0) -> int:
    frames = paced(text, reference)
    if frames < NATURAL:
        frames = NATURAL * (frames / NATURAL) ** (1 / 3)
    return max(1, math.floor(frames / speed))
