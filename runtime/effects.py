"""What is done to speech after the codec: another speed at the same pitch, and a set loudness."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from .audio import Audio
from .segments import Segment, moved

_FLUSH = 0.5  # seconds of silence that push the end of the speech through the tempo filter
# ITU-R BS.1770: the two filters of K-weighting, as they are at 48 kHz, and how blocks are gated.
_METER_RATE = 48000
_K_WEIGHTING = (
    ("aresample", str(_METER_RATE)),
    ("biquad", "b0=1.53512485958697:b1=-2.69169618940638:b2=1.19839281085285:a0=1:a1=-1.69065929318241:a2=0.73248077"),
    ("biquad", "b0=1:b1=-2:b2=1:a0=1:a1=-1.99004745483398:a2=0.99007225036621"),
)
_OFFSET = -0.691  # dB
_ABSOLUTE_GATE = 10 ** ((-70 - _OFFSET) / 10)
_RELATIVE_GATE = 0.1
_CEILING = 10 ** (-1.5 / 20)  # leaves room for the overshoot of lossy formats
_LIMITER = ("alimiter", f"limit={_CEILING}:level=0:latency=1")
_MOST_PASSES = 4  # of the limiter, which takes back some of each gain


class Effects(NamedTuple):
    """As a request asks for them."""

    speed: float = 1.0
    loudness: float | None = None

    @property
    def any(self) -> bool:
        return self.speed != 1 or self.loudness is not None


class EffectChain:
    """Applies effects to the pieces of one stream. The samples do not depend on how it is divided into pieces."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._tempo: _Filters | None = None
        self._taken = 0  # samples
        self._given = 0
        self._ahead: list[Segment] = []  # that end in what the tempo filter still holds
        self._held: list[Audio] = []  # until their chunk can be measured

    def apply(self, piece: Audio) -> list[Audio]:
        """What is ready, which may be nothing yet."""
        pieces = [piece] if self._effects.loudness is None else self._levelled(piece, self._effects.loudness)
        if self._effects.speed != 1:
            pieces = [self._paced(piece) for piece in pieces]
        return [piece for piece in pieces if piece.seconds or piece.segments or piece.finish_reason]

    def _levelled(self, piece: Audio, target: float) -> list[Audio]:
        self._held.append(piece)
        if not (piece.segments or piece.finish_reason):
            return []
        samples = np.concatenate([held.waveform.numpy() for held in self._held], axis=1)
        self._held = []
        return [replace(piece, waveform=torch.from_numpy(at_loudness(samples, piece.sample_rate, target)))]

    def _paced(self, piece: Audio) -> Audio:
        speed = self._effects.speed
        rate = piece.sample_rate
        samples = piece.waveform.numpy()
        if self._tempo is None:
            tempos = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2  # beyond that, one filter skips samples
            self._tempo = _Filters([("atempo", str(tempo)) for tempo in tempos], rate, len(samples))
        self._taken += samples.shape[1]
        self._ahead += moved(piece.segments, speed=speed)
        if piece.finish_reason:
            padded = np.pad(samples, ((0, 0), (0, int(_FLUSH * rate))))
            paced = self._tempo.feed(padded, last=True)[:, : max(0, round(self._taken / speed) - self._given)]
        else:
            paced = self._tempo.feed(samples)
        self._given += paced.shape[1]
        now = self._given / rate
        count = len(self._ahead) if piece.finish_reason else sum(segment.end <= now for segment in self._ahead)
        ended = tuple(Segment(own.text, min(own.start, now), min(own.end, now)) for own in self._ahead[:count])
        del self._ahead[:count]
        return replace(piece, waveform=torch.from_numpy(paced), segments=ended)


def loudness(samples: np.ndarray, rate: int) -> float | None:
    """The integrated loudness of [channels, samples] in LUFS, or None of silence."""
    weighted = _Filters(_K_WEIGHTING, rate, len(samples)).feed(samples, last=True)
    power = np.square(weighted, dtype=np.float64).sum(0)
    if not len(power):
        return None
    step = _METER_RATE // 10
    if len(power) < 4 * step:  # too short for a block
        blocks = power.mean(keepdims=True)
    else:
        blocks = np.convolve(power[: len(power) // step * step].reshape(-1, step).mean(1), np.full(4, 0.25), "valid")
    blocks = blocks[blocks > _ABSOLUTE_GATE]
    if not len(blocks):
        return None
    return _OFFSET + 10 * float(np.log10(blocks[blocks > _RELATIVE_GATE * blocks.mean()].mean()))


def at_loudness(samples: np.ndarray, rate: int, target: float) -> np.ndarray:
    """[channels, samples] at `target` LUFS, with any peak that would clip held down by a limiter."""
    result = samples
    gain = 1.0
    for _ in range(_MOST_PASSES):
        measured = loudness(result, rate)
        if measured is None or abs(measured - target) < 0.05:
            break
        gain *= 10 ** ((target - measured) / 20)
        result = samples * np.float32(gain)
        if np.abs(result).max() <= _CEILING:
            break
        padded = np.pad(result, ((0, 0), (0, rate // 10)))
        result = _Filters([_LIMITER], rate, len(samples)).feed(padded, last=True)[:, : samples.shape[1]]
    return result


class _Filters:
    """FFmpeg's filters in a row, each a name and its options, for float32 [channels, samples]."""

    def __init__(self, filters: Sequence[tuple[str, str]], rate: int, channels: int) -> None:
        import av

        self._rate = rate
        self._layout = "mono" if channels == 1 else "stereo"
        self._graph = av.filter.Graph()
        with suppress(AttributeError):  # older releases of PyAV have no say in it
            self._graph.threads = 1  # or each request starts a thread for every core
        source = self._graph.add_abuffer(
            format="fltp", sample_rate=rate, layout=self._layout, time_base=Fraction(1, rate)
        )
        steps = [self._graph.add(*step) for step in (*filters, ("aformat", "sample_fmts=fltp"))]
        self._graph.link_nodes(source, *steps, self._graph.add("abuffersink"))
        self._graph.configure()
        self._samples = 0

    def feed(self, samples: np.ndarray, *, last: bool = False) -> np.ndarray:
        import av

        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._layout)
            frame.sample_rate = self._rate
            frame.pts = self._samples
            self._samples += frame.samples
            self._graph.push(frame)
        if last:
            self._graph.push(None)
        return np.concatenate([samples[:, :0], *self._output()], axis=1)

    def _output(self) -> Iterator[np.ndarray]:
        with suppress(BlockingIOError, EOFError):
            while True:
                yield self._graph.pull().to_ndarray()
