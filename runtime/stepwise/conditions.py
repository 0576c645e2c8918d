"""A request's speaker and vector, from its settings to the tensors that the backbone reads in its slots."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Decoder
from ..execution.executor import Executor
from ..execution.state import State
from ..execution.transfers import upload
from ..families.speech import speaker_index


class Condition(NamedTuple):
    vector: Tensor  # float32 [size], on the host
    speaker: int = 0  # among the decoder's
    start: int = 0  # the position of its prefix

    @property
    def key(self) -> bytes:
        """Equal for conditions under which equal prompts leave equal state."""
        return self.vector.numpy().tobytes() + f"{self.speaker:08}{self.start:08}".encode()


def condition_of(
    decoder: Decoder, vector: Sequence[float] | Tensor | None, speaker: str | None, start: int = 0
) -> Condition | None:
    """By default the vector is zero, and the speaker is the first."""
    spec = decoder.conditioning
    if spec is None or (spec.of_voice and vector is None):
        return None
    if vector is not None and len(vector) != spec.size:
        raise Error(f"conditioning has {len(vector)} numbers, and this bundle takes {spec.size}. Give that many.")
    values = torch.as_tensor([0.0] * spec.size if vector is None else vector, dtype=torch.float32, device="cpu")
    return Condition(values, speaker_index(decoder, speaker) if spec.by_speaker and speaker is not None else 0, start)


def with_prefix(decoder: Decoder, rows: Tensor, condition: Condition | None) -> Tensor:
    """Prompt rows with places for the condition's prefix. Their ids are never embedded, so any will do."""
    if condition is None or decoder.conditioning is None or not decoder.conditioning.rows:
        return rows
    places = rows[:1].expand(decoder.conditioning.rows, -1)
    return torch.cat((rows[: condition.start], places, rows[condition.start :]))


class Conditions:
    """`tensors` are further arguments of the routines `prefill` and `backbone`. Most plans have none."""

    def __init__(self, executor: Executor, state: State) -> None:
        decoder = executor.plan.decoder
        spec = decoder.conditioning
        device = executor.device
        self.tensors: dict[str, Tensor] = {}
        if spec is None:
            return
        self._nowhere = decoder.context
        self._routine = executor.routine("conditioning", state)
        self._vector = torch.zeros((1, spec.size), dtype=torch.float32, device=device)
        self._speaker = torch.zeros(1, dtype=torch.int64, device=device)
        if spec.adds:
            self.tensors["added"] = state.allocate((state.slots, decoder.width), torch.float32).zero_()
        if spec.rows:
            self.tensors["prefix"] = state.allocate((state.slots, spec.rows, decoder.width), torch.float32).zero_()
            self.tensors["prefix_start"] = torch.full((state.slots,), self._nowhere, dtype=torch.int64, device=device)
        self._routine(conditioning=self._vector, speaker=self._speaker)  # so that no request waits for its first call

    def fill(self, slots: Sequence[int], condition: Condition | None) -> None:
        """Condition a request's slots, before any of its rows goes through the backbone."""
        if not self.tensors:
            return
        made: dict[str, Tensor] = {}
        if condition is not None:
            upload(condition.vector, self._vector[0])
            self._speaker.fill_(condition.speaker)
            made = self._routine(conditioning=self._vector, speaker=self._speaker)
        for slot in slots:
            for name, tensor in self.tensors.items():
                if name == "prefix_start":
                    tensor[slot].fill_(self._nowhere if condition is None else condition.start)
                elif made:
                    tensor[slot].copy_(made[name].view_as(tensor[slot]))
                else:
                    tensor[slot].zero_()
