"""Codes to audio and back, a few frames at a time. Streaming and one-shot decoding are the same calls."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..artifacts.manifest import Codec
from .executor import Executor, Routine, State
from .graphs import Graphs


class CodecRunner:
    """A slot's stream has no state but its attention rings, so starting again at frame 0 is all the reset it needs."""

    def __init__(self, executor: Executor, spec: Codec, state: State, graphs: Graphs) -> None:
        self.spec, self.state, self._executor = spec, state, executor
        self._lookup, self._decode = executor.routine("codec.lookup", state), executor.routine("codec.decode", state)
        self._slot, self._position = (torch.zeros(1, dtype=torch.int64, device=executor.device) for _ in range(2))
        self._codes = torch.zeros((spec.max_chunk, spec.codebooks), dtype=torch.int64, device=executor.device)
        sizes = [1 << power for power in reversed(range(spec.max_chunk.bit_length()))]
        # The functions hold no reference to `self`, so dropping a model frees its memory without a collection.
        run = partial(_decode_chunk, self._lookup, self._decode, self._slot, self._position)
        self._chunks = {size: graphs.capture(partial(run, self._codes[:size])) for size in sizes}

    def decode(self, slot: int, position: int, codes: Tensor) -> Tensor:
        """Continue a slot's stream at frame `position`: codes [frames, n] -> waveform [channels, frames * hop]."""
        codes = F.pad(codes, (0, self.spec.codebooks - codes.shape[1]), value=self.spec.codebook_size)
        pieces = [torch.empty(0, dtype=torch.float32)]
        self._slot.fill_(slot)
        for start, size in self._split(len(codes)):
            self._position.fill_(position + start)
            self._codes[:size].copy_(codes[start : start + size])
            pieces.append(self._chunks[size]().cpu().flatten())
        return torch.cat(pieces).view(-1, self.spec.channels).T.contiguous()

    def silence(self, seconds: float, *, mono: object = False) -> Tensor:
        return torch.zeros(
            (1 if mono else self.spec.channels, round(seconds * self.spec.sample_rate)), dtype=torch.float32
        )

    def encode(self, waveform: Tensor) -> Iterator[Tensor]:
        """[channels, samples] -> codes [whole frames, codebooks], a chunk at a time."""
        for x in self.latents(waveform):
            columns = []
            for quantize in self._encoder[1]:
                values = quantize(x=x)
                x = values["x"]
                columns.append(values["code"])
            yield torch.stack(columns, dim=1).cpu()

    def latents(self, waveform: Tensor) -> Iterator[Tensor]:
        """The encoder's output before the quantiser, [frames, width] a chunk."""
        device, hop = self._executor.device, self.spec.hop
        slot = torch.zeros(1, dtype=torch.int64, device=device)
        for start, size in self._split(waveform.shape[1] // hop):
            interleaved = waveform[:, start * hop : (start + size) * hop].T.flatten().to(device, copy=True)
            yield self._encoder[0](x=interleaved, slots=slot, positions=torch.tensor([start], device=device))["x"]

    @cached_property
    def _encoder(self) -> tuple[Routine, list[Routine]]:
        state = State(self._executor.plan, 1, self._executor.device)
        rounds = [self._executor.routine(f"codec.quantize.{k}", state) for k in range(self.spec.codebooks)]
        return self._executor.routine("codec.encode", state), rounds

    def _split(self, frames: int) -> Iterator[tuple[int, int]]:
        """Cover `frames` with chunks (start, size) of the sizes that were captured."""
        start = 0
        for size in self._chunks:
            while frames - start >= size:
                yield start, size
                start += size


def _decode_chunk(lookup: Routine, decode: Routine, slot: Tensor, position: Tensor, codes: Tensor) -> Tensor:
    return decode(x=lookup(rows=codes)["x"], slots=slot, positions=position)["x"]
