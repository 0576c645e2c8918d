"""When each sentence of some speech is said."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .text.chunks import Share

_TICKS = 50  # a second: pauses are looked for in these
_PAUSE = 7  # ticks, which is longer than the closure of a consonant
_SAMPLES_A_TICK = 48  # enough to tell sound from silence
_REACH = 0.4  # how far a sentence's end may be from its estimate, as a share of the shorter of its two sides
_DRIFT = 0.15  # what lying that far off costs, in mean levels


@dataclass(frozen=True)
class Segment:
    """A sentence as it was written, and the seconds at which it starts and ends."""

    text: str
    start: float
    end: float


def moved(segments: Iterable[Segment], *, by: float = 0.0, speed: float = 1.0) -> tuple[Segment, ...]:
    """The segments of audio that is played at `speed`, and starts `by` seconds later."""
    return tuple(Segment(segment.text, by + segment.start / speed, by + segment.end / speed) for segment in segments)


class Timeline:
    """Follows a text's audio chunk by chunk. A chunk's ends are exact, and those of sentences within it estimated."""

    def __init__(self, sample_rate: int) -> None:
        self._rate = sample_rate
        self._samples = 0
        self._start: int | None = None  # of a sentence that an earlier chunk began

    def skip(self, samples: int) -> None:
        """Pass over a pause."""
        self._samples += samples

    def add(self, shares: Sequence[Share], waveforms: Sequence[Tensor]) -> tuple[Segment, ...]:
        """The sentences that end in the next chunk, whose audio is these [channels, samples] in order."""
        origin = self._samples
        segments = []
        for share, end in zip(shares, self._ends(shares, waveforms), strict=False):
            if self._start is None:
                self._start = self._samples
            self._samples = origin + end
            if share.sentence is not None:
                segments.append(Segment(share.sentence, self._start / self._rate, self._samples / self._rate))
                self._start = None
        return tuple(segments)

    def _ends(self, shares: Sequence[Share], waveforms: Sequence[Tensor]) -> list[int]:
        """The sample at which each share ends: the quietest moment near where its letters would have it."""
        total = sum(waveform.shape[1] for waveform in waveforms)
        tick = max(1, self._rate // _TICKS)
        if len(shares) < 2 or total < _PAUSE * tick:
            return [total * count // len(shares) for count in range(1, len(shares) + 1)]
        levels = _levels(waveforms, tick)
        letters = sum(share.letters for share in shares)
        ends = []
        start = 0
        for share in shares[:-1]:
            expected = start + (len(levels) - start) * share.letters // max(1, letters)
            reach = int(_REACH * min(expected - start, len(levels) - expected))
            start = expected
            if reach:
                near = np.arange(expected - reach, expected + reach + 1)
                start = int(near[np.argmin(levels[near] + _DRIFT * np.abs(near - expected) / reach)])
            letters -= share.letters
            ends.append(start * tick)
        return [*ends, total]


def _levels(waveforms: Sequence[Tensor], tick: int) -> np.ndarray:
    """[ticks]: the level over a pause's length around each tick, where the mean is 1."""
    samples = np.concatenate([waveform.numpy()[0] for waveform in waveforms])
    ticks = samples[: len(samples) // tick * tick].reshape(-1, tick)
    levels = np.abs(ticks[:, :: max(1, tick // _SAMPLES_A_TICK)]).mean(1)
    return np.convolve(levels, np.ones(_PAUSE) / _PAUSE, "same") / (levels.mean() or 1.0)
