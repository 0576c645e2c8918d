"""A change of speed that keeps the pitch."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
import numpy as np
import torch

from ...audio import Audio
from ...segments import moved

_SHORTEST_HURRIED = 0.32  # seconds; the tempo filter can make nothing at all of less, so silence is added


class Tempo:
    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._graph: Any = None
        self._samples = 0

    def feed(self, piece: Audio) -> Audio:
        samples = piece.waveform.numpy()
        rate = piece.sample_rate
        layout = "mono" if len(samples) == 1 else "stereo"
        if self._graph is None:
            self._graph = graph = av.filter.Graph()
            source = graph.add_abuffer(format="fltp", sample_rate=rate, layout=layout, time_base=Fraction(1, rate))
            tempos = [self._speed] if self._speed >= 0.5 else [self._speed**0.5] * 2  # a filter halves it at most
            steps = [graph.add("atempo", str(tempo)) for tempo in tempos]
            graph.link_nodes(source, *steps, graph.add("aformat", "sample_fmts=fltp"), graph.add("abuffersink"))
            graph.configure()
        if piece.finish_reason and self._speed > 1:
            missing = int(_SHORTEST_HURRIED * rate) - self._samples - samples.shape[1]
            samples = np.pad(samples, ((0, 0), (0, max(0, missing))))
        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
            frame.sample_rate = rate
            frame.pts = self._samples
            self._samples += frame.samples
            self._graph.push(frame)
        if piece.finish_reason:
            self._graph.push(None)
        parts = [samples[:, :0]]
        while True:
            try:
                parts.append(self._graph.pull().to_ndarray())
            except (BlockingIOError, EOFError):
                waveform = torch.from_numpy(np.concatenate(parts, 1))
                return replace(piece, waveform=waveform, segments=moved(piece.segments, speed=self._speed))
