"""Codes to audio by a decoder that looks both ways, in windows that overlap by as far as it can see."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Codec
from ..execution.executor import Executor, Routine
from ..execution.graphs import Graphs, buckets
from ..execution.precision import exact_convolutions
from ..execution.state import State
from .higgs_encoder import HiggsEncoder
from .protocol import Span, Waveforms, windows
from .speaker import speaker_embedding


class BidirectionalCodec:
    """A window is padded to a bucket even without graphs: convolution libraries plan anew for each length."""

    mixes = False
    background = False

    def __init__(self, executor: Executor, spec: Codec, graphs: Graphs) -> None:
        self.spec = spec
        self._executor = executor
        device = executor.device
        self.state = State(executor.plan, 1, device)
        self._codes = torch.zeros((spec.max_chunk, spec.codebooks), dtype=torch.int64, device=device)
        self._length = torch.zeros(1, dtype=torch.int64, device=device)
        run = partial(_decode, executor.routine("codec.decode", self.state), self._length)
        sizes = reversed(buckets(spec.max_chunk, 32, 4))
        with exact_convolutions(device):
            self._windows = {size: graphs.capture(partial(run, self._codes[:size])) for size in sizes}

    def decode(self, codes: Tensor) -> Tensor:
        """The first codebooks' codes [frames, n] -> samples [frames * hop] on the host."""
        spec = self.spec
        codes = F.pad(codes, (0, spec.codebooks - codes.shape[1]), value=spec.codebook_size)
        pieces = [torch.empty(0, dtype=torch.float32)]
        for frames, kept in windows(spec, len(codes)):
            window = codes[frames]
            self._codes[: len(window)].copy_(window)
            self._length.fill_(len(window))
            with exact_convolutions(self._executor.device):
                samples = self._windows[min(size for size in self._windows if size >= len(window))]()
            pieces.append(samples[kept].cpu())
        return torch.cat(pieces)

    def decode_many(self, spans: Sequence[Span]) -> list[Tensor]:
        return [self.decode(cast(Tensor, span.codes))[None] for span in spans]  # a masked loop's are on the host

    def launch(self, spans: Sequence[Span]) -> Waveforms:
        return self.decode_many(spans).copy

    def encode(self, waveform: Tensor) -> Iterator[Tensor]:
        with self.encoder() as encoder:
            codes = encoder.encode(waveform[0])
        del encoder  # which holds the weights, for as long as this generator lives
        yield codes

    def embed(self, waveform: Tensor) -> Tensor | None:
        return speaker_embedding(self._executor, self.spec, waveform)

    @contextmanager
    def encoder(self) -> Iterator[HiggsEncoder]:
        """Its weights load on first use, and stay until `unload_encoder`."""
        assert self.spec.encoder is not None
        weights = {name: self._executor.weight(stored) for name, stored in self.spec.encoder.weights.items()}
        with exact_convolutions(self._executor.device):
            yield HiggsEncoder(self.spec, self.spec.encoder, weights)

    def load_encoder(self) -> None:
        if self.spec.encoder is not None:
            list(self.encode(torch.zeros((1, self.spec.sample_rate))))

    def unload_encoder(self) -> None:
        for stored in self.spec.encoder.weights.values() if self.spec.encoder else ():
            self._executor.loaded.pop(stored, None)


def _decode(routine: Routine, length: Tensor, codes: Tensor) -> Tensor:
    return routine(rows=codes, length=length)["x"]
