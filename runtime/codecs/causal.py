"""Codes to audio and back, a few frames at a time. Streaming and one-shot decoding are the same calls."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Codec
from ..execution.executor import Executor, Routine, State
from ..execution.graphs import Graphs
from .protocol import Span

_SIZE_STEP = 8  # between the sizes of mixed calls, beyond one stream's chunk


class CausalCodec:
    """A slot's stream has no state but rings indexed by position, so starting again at frame 0 resets it.

    Where the programs allow it, a call *mixes* frames of many streams, each frame a sequence of its own. A frame's
    samples then do not depend on what else is in the call. Otherwise a call takes a chunk of one stream.
    """

    def __init__(self, executor: Executor, spec: Codec, state: State, graphs: Graphs) -> None:
        self.spec = spec
        self.state = state
        self._executor = executor
        room = _most_sequences(executor)
        self.mixes = room > 1
        self._chunks = [1 << power for power in reversed(range(spec.max_chunk.bit_length()))]
        self._most = min(room, state.slots * spec.max_chunk) if self.mixes else spec.max_chunk
        sizes = sorted({*self._chunks, *range(self._most, spec.max_chunk, -_SIZE_STEP)}, reverse=True)
        # A row for each frame: its slot, its position and its codes.
        self._table = torch.zeros((sizes[0], 2 + spec.codebooks), dtype=torch.int64, device=executor.device)
        # The functions hold no reference to `self`, so dropping a model frees its memory without a collection.
        run = partial(_decode, executor.routine("codec.lookup", state), executor.routine("codec.decode", state))
        self._calls = {size: graphs.capture(partial(run, self._table[:size], self.mixes)) for size in sizes}

    def decode(self, slot: int, position: int, codes: Tensor) -> Tensor:
        """Continue a slot's stream at frame `position`: codes [frames, n] -> waveform [channels, frames * hop]."""
        return self.decode_many([Span(slot, position, codes)])[0]

    def decode_many(self, spans: Sequence[Span]) -> list[Tensor]:
        """A waveform for each span. Those of one slot must be in order."""
        spec = self.spec
        lengths = [len(span.codes) for span in spans]
        # With numpy, since each torch operation gives up the interpreter's lock, which a busy server is slow to return.
        table = np.full((sum(lengths), 2 + spec.codebooks), spec.codebook_size, np.int64)
        start = 0
        for (slot, position, codes), length in zip(spans, lengths, strict=True):
            rows = table[start : start + length]
            start = start + length
            rows[:, 0] = slot
            rows[:, 1] = range(position, position + length)
            rows[:, 2 : 2 + codes.shape[1]] = codes.numpy(force=True)
        samples = np.empty((len(table), spec.hop * spec.channels), np.float32)
        start = 0
        counts = (
            self._mixed(table[:, 0].tolist()) if self.mixes else (n for own in lengths for _, n in self._split(own))
        )
        for count in counts:
            size = min(size for size in self._calls if size >= count)
            # Spare frames repeat the last. They compute and store the same values.
            self._table[:size].copy_(torch.from_numpy(table[start + np.arange(size).clip(max=count - 1)]))
            torch.from_numpy(samples[start : start + count]).copy_(self._calls[size]().view(size, -1)[:count])
            start += count
        parts = np.split(samples, np.cumsum(lengths, dtype=int))[:-1]
        return [torch.from_numpy(part.reshape(-1, spec.channels).T.copy()) for part in parts]

    def silence(self, seconds: float, *, mono: object = False) -> Tensor:
        return torch.zeros(
            (1 if mono else self.spec.channels, round(seconds * self.spec.sample_rate)), dtype=torch.float32
        )

    def encode(self, waveform: Tensor) -> Iterator[Tensor]:
        """[channels, samples] -> codes [frames, codebooks], a chunk at a time."""
        for x in self.latents(waveform):
            columns = []
            for quantize in self._encoder[1]:
                values = quantize(x=x)
                x = values["x"]
                columns.append(values["code"])
            yield torch.stack(columns, dim=1).cpu()

    def latents(self, waveform: Tensor) -> Iterator[Tensor]:
        """The encoder's output before the quantiser, [frames, width] a chunk. A partial frame is padded or dropped."""
        device = self._executor.device
        hop = self.spec.hop
        samples = waveform.shape[1]
        if self.spec.pads_clips:
            waveform = F.pad(waveform, (0, -samples % hop))
        slot = torch.zeros(1, dtype=torch.int64, device=device)
        for start, size in self._split(waveform.shape[1] // hop):
            interleaved = waveform[:, start * hop : (start + size) * hop].T.flatten().to(device, copy=True)
            position = torch.tensor([start], device=device)
            length = torch.tensor([samples - start * hop], device=device)
            yield self._encoder[0](x=interleaved, slots=slot, positions=position, length=length)["x"]

    def load_encoder(self) -> None:
        list(self.encode(torch.zeros((self.spec.channels, self.spec.hop))))

    def unload_encoder(self) -> None:
        vars(self).pop("_encoder", None)

    @cached_property
    def _encoder(self) -> tuple[Routine, list[Routine]]:
        state = State(self._executor.plan, 1, self._executor.device)
        rounds = [self._executor.routine(f"codec.quantize.{k}", state) for k in range(self.spec.codebooks)]
        return self._executor.routine("codec.encode", state), rounds

    def _split(self, frames: int) -> Iterator[tuple[int, int]]:
        """Cover one stream's `frames` with chunks (start, size)."""
        start = 0
        for size in self._chunks:
            while frames - start >= size:
                yield start, size
                start += size

    def _mixed(self, slots: list[int]) -> Iterator[int]:
        """How many of these frames each call takes. A ring has room for no more than a chunk beyond its window."""
        taken = Counter[int]()
        count = 0
        for slot in slots:
            if count == self._most or taken[slot] == self.spec.max_chunk:
                yield count
                taken = Counter()
                count = 0
            taken[slot] += 1
            count += 1
        if count:
            yield count


def _most_sequences(executor: Executor) -> int:
    """Eager programs would copy a whole ring for each sequence, so they take one."""
    programs = (executor.program(call.program) for call in executor.plan.routines["codec.decode"])
    sizes = [(program, program.inputs["slots"].shape[0]) for program in programs if "slots" in program.inputs]
    most = (program.dimensions[size].most if isinstance(size, str) else size for program, size in sizes)
    return min(most, default=1) if executor.compiled else 1


def _decode(lookup: Routine, decode: Routine, table: Tensor, mixes: bool) -> Tensor:
    places = table if mixes else table[:1]
    slots, positions, codes = (
        part.clone(memory_format=torch.contiguous_format) for part in (places[:, 0], places[:, 1], table[:, 2:])
    )
    return decode(x=lookup(rows=codes)["x"], slots=slots, positions=positions)["x"]
