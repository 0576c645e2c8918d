"""Speech that went wrong by chance, and trying it again with another seed."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import NamedTuple

from ..audio import Audio
from ..text.scripts import letters

RETRIES = 2
_LETTERS_A_SECOND = 14
_SHORTEST = 1 / 8  # of the usual length, below which the text cannot have been said
_SEED_STEP = 0x9E3779B97F4A7C15  # far from the seeds that people give to the next text


class Take(NamedTuple):
    """The attempt that was kept."""

    audio: Audio
    tries: int
    fault: str | None  # what every one of them did wrong


def best_take(
    first: Audio, text: str, settings: Mapping[str, object], retries: int, speak: Callable[[int | None], Audio]
) -> Take:
    """`first`, or else the first sound attempt that `speak(seed)` gives, or else the one of the likeliest length."""
    seed = settings.get("seed")
    usual = letters(text) / _LETTERS_A_SECOND / _number(settings, "speed", 1)
    if _number(settings, "temperature", 1) == 0:  # another seed would change nothing
        retries = 0
    attempts = [first]
    while _fault(attempts[-1], text, usual, settings):
        if len(attempts) > retries:
            best = min(attempts, key=lambda audio: (not audio.seconds, abs(audio.seconds - usual)))
            return Take(best, len(attempts), _fault(best, text, usual, settings))
        attempts.append(speak((seed + len(attempts) * _SEED_STEP) % 2**64 if isinstance(seed, int) else None))
    return Take(attempts[-1], len(attempts), None)


def _fault(audio: Audio, text: str, usual: float, settings: Mapping[str, object]) -> str | None:
    """A length that the caller asked for is no fault, nor is a cut at a limit in which the text could not be said."""
    limit = _number(settings, "max_frames", float("inf"))
    asked = settings.get("frames") or settings.get("duration") or limit == settings.get("min_frames")
    if audio.finish_reason == "repetition":
        return "fell into a loop"
    if audio.finish_reason == "length":
        return None if asked or limit < letters(text) else "ran away"
    return "stopped at once" if audio.seconds < _SHORTEST * usual and not asked else None


def _number(settings: Mapping[str, object], name: str, default: float) -> float:
    value = settings.get(name)
    return float(value) if isinstance(value, Real) else default
