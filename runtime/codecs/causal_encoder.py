"""A causal codec's encoder: samples to codes, a chunk at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Codec
from ..execution.executor import Executor
from ..execution.state import State
from .calls import halving_chunks

_LONGEST = 64  # frames a call: the rings grow with it, and streams wait for a call to end


class CausalEncoder:
    """It loads its weights as it is made, and has one state, for one clip at a time."""

    def __init__(self, executor: Executor, spec: Codec) -> None:
        self._spec = spec
        self._device = executor.device
        self._chunk = _longest_chunk(executor, spec)
        rounds = [f"codec.quantize.{k}" for k in range(spec.codebooks)]
        executor.read_ahead(executor.plan.encoder_routines)
        state = State(executor.plan, 1, executor.device, self._chunk - spec.max_chunk)
        self._encode = executor.routine("codec.encode", state)
        self._rounds = [executor.routine(name, state) for name in rounds]

    def warm_up(self) -> None:
        """A GPU loads each kernel at its first launch, and its allocator keeps what the largest call took."""
        frames = self._chunk if self._device.type == "cuda" else 1
        list(self.encode(torch.zeros((self._spec.channels, frames * self._spec.hop))))

    def encode(self, waveform: Tensor) -> Iterator[Tensor]:
        """[channels, samples] -> codes [frames, codebooks] on the host, a chunk at a time."""
        for x in self.latents(waveform):
            columns = []
            for quantize in self._rounds:
                values = quantize(x=x)
                x = values["x"]
                columns.append(values["code"])
            yield torch.stack(columns, dim=1).cpu()

    def latents(self, waveform: Tensor) -> Iterator[Tensor]:
        """The output before the quantiser, [frames, width] a chunk. A partial frame is padded or dropped."""
        hop = self._spec.hop
        samples = waveform.shape[1]
        if self._spec.pads_clips:
            waveform = F.pad(waveform, (0, -samples % hop))
        waveform = waveform.to(self._device)
        slot = torch.zeros(1, dtype=torch.int64, device=self._device)
        for start, size in self._chunks(waveform.shape[1] // hop):
            interleaved = waveform[:, start * hop : (start + size) * hop].T.flatten().clone()
            position = torch.tensor([start], device=self._device)
            length = torch.tensor([samples - start * hop], device=self._device)
            yield self._encode(x=interleaved, slots=slot, positions=position, length=length)["x"]

    def _chunks(self, frames: int) -> Iterator[tuple[int, int]]:
        if self._chunk == self._spec.max_chunk:
            return halving_chunks(frames, self._chunk)
        return ((start, min(self._chunk, frames - start)) for start in range(0, frames, self._chunk))


def _longest_chunk(executor: Executor, spec: Codec) -> int:
    """As many frames as a mixed call takes, if the rings can be made that long. A GPU's call costs much the same."""
    plan = executor.plan
    more = min(executor.most_sequences("codec.encode"), _LONGEST) - spec.max_chunk
    for call in plan.routines["codec.encode"]:
        for key, name in call.state.items():
            ring = plan.state[name]
            program = plan.programs[call.program]
            entries = program.inputs[key].shape[2] if ring.per_frame else None
            if not isinstance(entries, str):
                return spec.max_chunk
            more = min(more, (program.dimensions[entries].most - int(ring.shape[2])) // ring.per_frame)
    return spec.max_chunk + max(0, more)
