"""What is done to a clip before it is encoded, and to speech after it is decoded. Samples are float32 and mono."""

from collections.abc import Sequence

import numpy as np

LEVEL = 0.1  # the RMS that a quieter clip is raised to
_PEAK = 0.5  # of speech with no reference
_SILENT = 10 ** (-50 / 10)  # mean square
_TICKS = 100  # a second: silence is judged in these, and measured in them below
_EDGE = 0.1  # seconds of each fade and each pad


def raised(clip: np.ndarray) -> tuple[np.ndarray, float]:
    """The clip at LEVEL or above, and the RMS that it had."""
    level = float(np.sqrt(np.square(clip, dtype=np.float64).mean()))
    return clip * np.float32(LEVEL / level) if 0 < level < LEVEL else clip, level


def tight_clip(clip: np.ndarray, rate: int) -> np.ndarray:
    return _tightened(clip, rate, gap=20, lead=10, tail=20)


def tight_speech(speech: np.ndarray, rate: int) -> np.ndarray:
    return _tightened(speech, rate, gap=50, lead=10, tail=10)


def _tightened(samples: np.ndarray, rate: int, *, gap: int, lead: int, tail: int) -> np.ndarray:
    """Keep `gap` of a silence on each side of it, and `lead` and `tail` at the ends. All silence stays as it is.

    The result is rounded to 16 bits, as upstream's is.
    """
    tick = rate // _TICKS
    rounded = np.trunc((samples * 32768).clip(-32768, 32767)) / np.float32(32768)
    ticks = np.pad(rounded, (0, -len(rounded) % tick)).reshape(-1, tick)
    power = np.einsum("ij,ij->i", ticks, ticks) / tick
    kept = np.ones(len(power), bool)
    if len(power) >= gap:
        quiet_windows = np.convolve(power, np.ones(gap) / gap, "valid") <= _SILENT
        sounding = np.convolve(quiet_windows, np.ones(gap)) == 0
        kept = np.convolve(sounding, np.ones(2 * gap + 1))[gap:-gap] > 0
    kept_ticks = np.flatnonzero(kept)
    loud = np.flatnonzero(power[kept_ticks] >= _SILENT)
    if not len(loud):
        return samples
    kept_ticks = kept_ticks[max(0, loud[0] - lead) : loud[-1] + 1 + tail]
    padding = max(0, (kept_ticks[-1] + 1) * tick - len(samples))
    return ticks[kept_ticks].ravel()[: len(kept_ticks) * tick - padding]


def gain(speech: np.ndarray, level: float | None) -> float:
    """What brings speech back to the `level` of its reference, or without one to a fixed peak."""
    if level is not None:
        return min(1.0, level / LEVEL)
    peak = float(np.abs(speech).max())
    return _PEAK / peak if peak > 1e-6 else 1.0


def joined(chunks: Sequence[np.ndarray], rate: int, pauses: Sequence[float] = ()) -> np.ndarray:
    """With a fade out, a pause and a fade in at each joint. `pauses` are the further seconds after each chunk."""
    edge = int(_EDGE * rate)
    parts = []
    for index, chunk in enumerate(chunks):
        fade = min(edge, len(chunk))
        if index:
            further = round(pauses[index - 1] * rate) if pauses else 0
            parts.append(np.zeros(edge + further, np.float32))
        rise = fade if index else 0
        fall = fade if index < len(chunks) - 1 else 0
        parts.append(_faded(chunk, rise, fall))
    return np.concatenate(parts)


def framed(speech: np.ndarray, rate: int, *, first: bool = True) -> np.ndarray:
    """Faded and padded at both ends. Within a stream, the pad before a piece is that of the piece before it."""
    edge = int(_EDGE * rate)
    fade = min(edge, len(speech) // 2)
    return np.pad(_faded(speech, fade, fade), (edge if first else 0, edge))


def _faded(samples: np.ndarray, rise: int, fall: int) -> np.ndarray:
    samples = samples.copy()
    samples[:rise] *= np.linspace(0, 1, rise, dtype=np.float32)
    samples[len(samples) - fall :] *= np.linspace(1, 0, fall, dtype=np.float32)
    return samples
