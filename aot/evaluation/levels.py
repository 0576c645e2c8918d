"""Faults that show in the samples alone: silence and clipping."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.audio import Audio

_WINDOW = 0.02  # seconds
_QUIET = 10 ** (-50 / 20)  # RMS: -50 dBFS
_LONGEST_PAUSE = 2.0  # seconds
_FULL_SCALE = 0.999
_MOST_CLIPPED = 0.001  # of a channel's samples


def is_silent(audio: Audio) -> bool:
    """Whether there is nothing to hear at all. Whisper makes up words for such a clip."""
    return not _loud_windows(audio).any()


def has_silence(audio: Audio) -> bool:
    """Whether it is silent throughout, or anywhere for longer than a speaker pauses."""
    loud = _loud_windows(audio)
    edges = torch.cat((torch.tensor([-1]), loud.nonzero()[:, 0], torch.tensor([len(loud)])))
    longest = (int(edges.diff().max()) - 1) * _WINDOW
    return not loud.any() or longest >= _LONGEST_PAUSE


def is_clipped(audio: Audio) -> bool:
    clipped = (audio.waveform.abs() >= _FULL_SCALE).sum(1)
    return int(clipped.max()) > _MOST_CLIPPED * audio.waveform.shape[1]


def _loud_windows(audio: Audio) -> Tensor:
    """bool [windows]: whether any channel has sound. A constant offset is none."""
    size = max(2, round(_WINDOW * audio.sample_rate))
    if audio.waveform.shape[1] < size:
        return torch.zeros(0, dtype=torch.bool)
    return audio.waveform.unfold(1, size, size).std(2).amax(0) > _QUIET


def envelope(audio: Audio, points: int) -> list[float]:
    """The peak level, from 0 to 1, in each of `points` equal parts. The audio must have samples."""
    peaks = audio.waveform.abs().amax(0, keepdim=True).clamp(max=1)
    return F.adaptive_max_pool1d(peaks, points)[0].tolist()
