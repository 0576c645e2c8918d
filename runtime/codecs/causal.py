"""Codes to audio and back, a few frames at a time. Streaming and one-shot decoding are the same calls."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...artifacts.manifest import Codec
from ..execution.executor import Executor, Routine
from ..execution.graphs import Graphs, buckets
from ..execution.state import State
from ..execution.transfers import download
from .calls import Portion, mixed_calls, single_calls, tabulate
from .causal_encoder import CausalEncoder
from .primed import PrimedStates
from .protocol import Span, Waveforms
from .short_rings import short_rings
from .speaker import speaker_embedding

_SIZE_STEP = 8  # frames, at least, between the sizes of mixed calls


class CausalCodec:
    """A slot's stream has no state but rings indexed by position, so starting again at frame 0 resets it.

    Where the programs allow it, a call *mixes* frames of many streams, each frame a sequence of its own. A frame's
    samples then do not depend on what else is in the call. Otherwise a call takes a chunk of one stream.

    On a GPU it decodes on a CUDA stream of its own, beside the decoder's steps, so `graphs` must be no one else's.
    """

    def __init__(self, executor: Executor, spec: Codec, state: State, graphs: Graphs) -> None:
        self.spec = spec
        self.state = state
        self._executor = executor
        self._encoder: CausalEncoder | None = None
        room = executor.most_sequences("codec.decode")
        self.mixes = room > 1
        self.background = executor.device.type == "cuda"
        chunks = [1 << power for power in range(spec.max_chunk.bit_length())]
        self._most = min(room, state.slots * spec.max_chunk) if self.mixes else spec.max_chunk
        sizes = sorted({*chunks, *buckets(self._most, _SIZE_STEP, 4)}, reverse=True)
        # A row for each frame: its slot, its position and its codes.
        table = torch.zeros((sizes[0], 2 + spec.codebooks), dtype=torch.int64, device=executor.device)
        self._tables = {size: table[:size] for size in sizes}
        # The functions hold no reference to `self`, so dropping a model frees its memory without a collection.
        self._decode = partial(_decode, executor.routine("codec.lookup", state), spec.channels, self.mixes)
        run = partial(self._decode, executor.routine("codec.decode", state))
        self._calls = {size: graphs.capture(partial(run, self._tables[size])) for size in sizes}
        self._shortens = executor.compiled and not (self.background or self.mixes) and bool(state.tensors)
        self._primed = PrimedStates([state[name] for name in executor.plan.state_of("codec.decode")])
        if self.background:
            self._stream = torch.cuda.Stream(executor.device, priority=-1)  # a listener waits for what it makes
            weakref.finalize(self, self._stream.synchronize).atexit = False  # before its memory goes to others

    def decode(self, slot: int, position: int, codes: Tensor) -> Tensor:
        """Continue a slot's stream at frame `position`: codes [frames, n] -> waveform [channels, frames * hop]."""
        return self.decode_many([Span(slot, position, codes)])[0]

    def decode_many(self, spans: Sequence[Span]) -> list[Tensor]:
        return self.launch(spans)()

    def launch(self, spans: Sequence[Span]) -> Waveforms:
        calls, tables = self._arrange([self._prime(span) if span.primes else span for span in spans])
        with self._beside_steps():
            samples = [download(self._call(rows)) for rows in tables]
        return partial(_waveforms, self.spec, len(spans), calls, samples)

    def encode(self, waveform: Tensor) -> Iterator[Tensor]:
        return self._loaded_encoder().encode(waveform)

    def latents(self, waveform: Tensor) -> Iterator[Tensor]:
        return self._loaded_encoder().latents(waveform)

    def embed(self, waveform: Tensor) -> Tensor | None:
        return speaker_embedding(self._executor, self.spec, waveform)

    def load_encoder(self) -> None:
        self._loaded_encoder().warm_up()
        self.embed(torch.zeros((1, self.spec.sample_rate)))

    def unload_encoder(self) -> None:
        self._encoder = None

    def _loaded_encoder(self) -> CausalEncoder:
        if self._encoder is None:
            self._encoder = CausalEncoder(self._executor, self.spec)
        return self._encoder

    def _beside_steps(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self.background else nullcontext()

    def _arrange(self, spans: Sequence[Span]) -> tuple[list[list[Portion]], Sequence[Tensor]]:
        """The calls that decode these spans, and each one's rows, which are ready on the codec's stream."""
        spec = self.spec
        calls = mixed_calls(spans, spec.max_chunk, self._most) if self.mixes else single_calls(spans, spec.max_chunk)
        counts = [sum(portion.frames for portion in call) for call in calls]
        sizes = [min(size for size in self._calls if size >= count) for count in counts]
        table = tabulate(spans, calls, sizes, spec, self._executor.device)
        if self.background:
            self._stream.wait_stream(torch.cuda.current_stream())
            table.record_stream(self._stream)
        return calls, table.split(sizes)

    def _prime(self, clip: Span) -> Span:
        """Bring a slot's stream to the end of a clip. Returns a span with nothing left to decode."""
        assert isinstance(clip.codes, Tensor)
        with self._beside_steps():
            restored = self._primed.restore(clip.codes, clip.slot)
        if not restored:
            _, tables = self._arrange([clip])
            with self._beside_steps():
                for rows in tables:
                    self._call(rows)
                self._primed.keep(clip.codes, clip.slot)
        return Span(clip.slot, len(clip.codes), clip.codes[:0])

    def _call(self, rows: Tensor) -> Tensor:
        """The samples [channels, frames * hop] of a table's rows, valid until the next call."""
        if not self._shortens:
            self._tables[len(rows)].copy_(rows)
            return self._calls[len(rows)]()
        slot, position = rows[0, :2].tolist()
        rings = short_rings(self._executor.plan, self.state, slot, position, len(rows))
        rows[:, 0] = 0
        return self._decode(self._executor.routine("codec.decode", rings), rows)


def _decode(lookup: Routine, channels: int, mixes: bool, decode: Routine, table: Tensor) -> Tensor:
    places = table if mixes else table[:1]
    slots, positions, codes = (
        part.clone(memory_format=torch.contiguous_format) for part in (places[:, 0], places[:, 1], table[:, 2:])
    )
    interleaved = decode(x=lookup(rows=codes)["x"], slots=slots, positions=positions)["x"]
    return interleaved.view(-1, channels).T.contiguous()


def _waveforms(
    spec: Codec, spans: int, calls: Sequence[Sequence[Portion]], samples: Sequence[Callable[[], np.ndarray]]
) -> list[Tensor]:
    """Each span's samples, gathered from its calls into memory of its own."""
    parts = [[np.empty((spec.channels, 0), np.float32)] for _ in range(spans)]
    for call, wait in zip(calls, samples, strict=True):
        values = wait()
        start = 0
        for portion in call:
            stop = start + portion.frames * spec.hop
            parts[portion.span].append(values[:, start:stop])
            start = stop
    return [torch.from_numpy(np.concatenate(own, axis=1)) for own in parts]
