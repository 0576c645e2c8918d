"""The masked loop: pack some requests end to end, take a few steps on the device, and read their codes back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...artifacts.controls import NOT_FINITE, STEP, Controls
from ...artifacts.errors import Error
from ...artifacts.manifest import Decoder
from ..execution.executor import Executor, Routine
from ..execution.graphs import Graphs, buckets
from ..execution.state import State

BURST = 8  # the most steps between looks at the device's output
_SATURATING_ROWS = 8192  # a GPU gains nothing from a larger pass
_ROWS_A_REQUEST = 1024  # of a 15 s chunk with its voice, roughly
# Only the GPU's kernel skips other sequences' keys. Elsewhere a larger pass costs more than it saves.
_DENSE_ROWS = 512

Values = dict[str, Tensor]


@dataclass(frozen=True)
class Request:
    """One block of frames to fill. All tensors are on the host."""

    rows: Tensor  # int64 [prompt rows, 1 + codebooks]
    codes: Tensor  # int64 [frames, codebooks], with the mask id in the cells to fill
    quotas: Sequence[int]  # the cells that each step fills
    controls: Controls
    key: int  # of its noise: 64 bits
    ending: str = "stop"  # its finish reason, unless it fails

    @property
    def lengths(self) -> list[int]:
        """The rows of its conditional sequence, and with guidance those of the frames alone."""
        conditional = len(self.rows) + len(self.codes)
        return [conditional, len(self.codes)] if self.controls.guidance != 0 else [conditional]


@dataclass(eq=False)
class Run:
    """A request under way. Its state is on the host between bursts, so that it can go on in any company."""

    request: Request
    slots: Sequence[int] = ()
    codes: Tensor = field(init=False)
    taken: int = 0  # steps
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.codes = self.request.codes

    @property
    def prompt_rows(self) -> int:
        return len(self.request.rows)

    @property
    def length(self) -> int:
        return len(self.codes)

    @property
    def remaining(self) -> int:
        return len(self.request.quotas) - self.taken

    def collect(self, codes: Tensor, steps: int) -> None:
        self.codes = codes
        self.taken += steps
        if (codes == NOT_FINITE).any():
            self.finish_reason = "error"
        elif not self.remaining:
            self.finish_reason = self.request.ending


class Sequences(NamedTuple):
    """The rows of a pass. Spare rows are one more sequence."""

    rows: Tensor  # [rows + 1, 1 + codebooks]; the last is no part of the pass, and spare frames point at it
    sequences: Tensor  # [rows]
    starts: Tensor


class Cells(NamedTuple):
    """The frames of a pass, as `kernels.sampling.unmasking` takes them. Spare frames have no mask in them."""

    codes: Tensor
    sources: Tensor  # [frames, 2]: each one's conditional and unconditional row
    owners: Tensor
    controls: Tensor
    counters: Tensor
    quotas: Tensor  # [frames, BURST]: of the steps to come


def pack(decoder: Decoder, runs: Sequence[Run], rows: int, frames: int, spare: int) -> tuple[Sequences, Cells]:
    """Lay runs out on the host, in so many `rows` and `frames`. The row `spare` is beyond those of the pass."""
    assert decoder.frames is not None
    table = np.zeros((rows + 1, len(decoder.columns)), np.int64)
    codes = np.zeros((frames, table.shape[1] - 1), np.int64)
    quotas = np.zeros((frames, BURST), np.int64)
    sources = np.full((frames, 2), spare, np.int64)
    owners = np.full(frames, -1, np.int64)
    controls = np.zeros((frames, len(Controls._fields)), np.float32)
    counters = np.zeros((frames, 3), np.int64)
    starts = [0]
    first = 0
    for owner, run in enumerate(runs):
        request = run.request
        own = slice(first, first + run.length)
        index = np.arange(run.length)
        table[starts[-1] : starts[-1] + len(request.rows)] = request.rows.numpy()
        for branch, length in enumerate(request.lengths):
            starts.append(starts[-1] + length)
            targets = table[starts[-1] - run.length : starts[-1]]
            targets[:, 0] = decoder.frames.slot_id
            targets[:, 1:] = run.codes.numpy()
            sources[own, branch:] = (starts[-1] - run.length + index)[:, None]
        coming = request.quotas[run.taken : run.taken + BURST]
        codes[own] = run.codes.numpy()
        owners[own] = owner
        controls[own] = request.controls
        counters[own, :2] = divmod(request.key, 2**32)[::-1]
        counters[own, 2] = run.taken * STEP + index
        quotas[own, : len(coming)] = coming
        first = own.stop
    starts.append(rows)
    sequences = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return (
        Sequences(*map(torch.from_numpy, (table, sequences, np.array(starts)))),
        Cells(*map(torch.from_numpy, (codes, sources, owners, controls, counters, quotas))),
    )


def _pass(routine: Routine, packed: Sequences, hidden: Tensor) -> None:
    count = len(packed.sequences)
    hidden[:count] = routine(rows=packed.rows[:count], sequences=packed.sequences, starts=packed.starts)["x"]


def _fill(routines: Sequence[Routine], rows: Tensor, hidden: Tensor, cells: Cells) -> Values:
    """Fill this step's cells, write them into both sequences, and move on to the next step."""
    values = cells._asdict() | {"x": hidden, "quota": cells.quotas[:, 0].contiguous()}
    for routine in routines:
        values = routine(**values)
    cells.codes.copy_(values["filled"])
    rows[:, 1:].index_put_((cells.sources,), cells.codes[:, None])
    cells.quotas.copy_(cells.quotas.roll(-1, 1))
    cells.counters[:, 2].add_(STEP)
    return values


def _quietly(stage: Callable[[], object]) -> Values:
    """A graph would keep what its function returns, and the logits of every bucket add up."""
    stage()
    return {}


class Step(NamedTuple):
    """A step of packed runs is `backbone()` and then `fill()`, which without graphs gives all that it computed."""

    backbone: Callable[[], object]
    fill: Callable[[], Values]
    codes: Tensor
    rows: int


class Burst(NamedTuple):
    """Steps that were launched together, and are yet to be read back."""

    runs: Sequence[Run]
    steps: int
    rows: int  # of each pass
    codes: Tensor  # on the device, valid until the next launch
    values: Values  # what the last `fill` gave


class MaskedEngine:
    """Not thread-safe: its owner holds a lock, and calls it within `executor.active()`.

    With graphs, the rows and the frames of a pass each take the smallest bucket that fits. Without, sizes are exact,
    and nothing is held between calls.
    """

    def __init__(self, executor: Executor, graphs: Graphs, batch: int, slots: int) -> None:
        self.decoder = executor.plan.decoder
        self._device = executor.device
        self._graphed = graphs.enabled
        self.state = State(executor.plan, slots, self._device)
        self.capacity = min(slots, batch)
        self.burst = BURST if self._device.type == "cuda" else 1  # on a CPU, looking costs nothing
        sparse = executor.compiled and self._device.type == "cuda"
        self._shared_rows = min(_SATURATING_ROWS, self.capacity * _ROWS_A_REQUEST) if sparse else _DENSE_ROWS
        self._pass = executor.routine("masked.pass", self.state)
        fill = executor.routine("masked.fill", self.state)
        redraw = executor.routine("masked.redraw", self.state)
        self._fills = {False: [fill], True: [fill, redraw]}
        if self._graphed:
            try:
                self._capture(graphs)
            except torch.OutOfMemoryError as error:
                raise Error(f"{self._device} has too little memory for the buckets. Load with low_memory.") from error

    def batches(self, runs: Sequence[Run]) -> Iterator[list[Run]]:
        """The runs in order, in groups that can step together. One alone always can."""
        batch: list[Run] = []
        for run in runs:
            rows, frames = _sizes([*batch, run])
            if batch and (len(batch) == self.capacity or max(rows, 2 * frames) > self._shared_rows):
                yield batch
                batch = []
            batch.append(run)
        yield batch

    def advance(self, runs: Sequence[Run], steps: int = BURST) -> Values:
        """`launch` and `collect` in one go. Returns what the last `fill` gave."""
        burst = self.launch(runs, steps)
        self.collect(burst)
        return burst.values

    def launch(self, runs: Sequence[Run], steps: int = BURST) -> Burst:
        """Start up to `steps` steps of one of `batches`. Nothing waits for the device."""
        steps = min(steps, BURST, *(run.remaining for run in runs))
        step = self.load(runs)
        for _ in range(steps):
            step.backbone()
            values = step.fill()
        return Burst(runs, steps, step.rows, step.codes, values)

    def collect(self, burst: Burst) -> None:
        """Wait for a burst, and give each run its codes."""
        lengths = [run.length for run in burst.runs]
        for run, codes in zip(burst.runs, burst.codes[: sum(lengths)].cpu().split(lengths), strict=True):
            run.collect(codes, burst.steps)

    def load(self, runs: Sequence[Run]) -> Step:
        """Put runs on the device, ready for their next steps."""
        rows, frames = _sizes(runs)
        draws = any(run.request.controls.class_temperature for run in runs)
        if not self._graphed:
            packed, cells = pack(self.decoder, runs, rows, frames, rows)
            packed, cells, hidden = self._on_device(packed, cells)
            fill = partial(_fill, self._fills[draws], packed.rows, hidden, cells)
            return Step(partial(_pass, self._pass, packed, hidden), fill, cells.codes, rows)
        rows = min(size for size in self._passes if size >= rows)
        frames = min(size for size, _ in self._selections if size >= frames)
        packed, cells = pack(self.decoder, runs, rows, frames, max(self._passes))
        for target, source in zip((*self._packed, *self._cells), (*packed, *cells), strict=True):
            target[: len(source)].copy_(source, non_blocking=True)
        return Step(self._passes[rows], self._selections[frames, draws], self._cells.codes, rows)

    def _on_device(self, packed: Sequences, cells: Cells) -> tuple[Sequences, Cells, Tensor]:
        """With room for the hidden states."""
        hidden = torch.zeros((len(packed.rows), self.decoder.width), dtype=torch.float32, device=self._device)
        moved = ([tensor.to(self._device, copy=True) for tensor in part] for part in (packed, cells))
        return Sequences(*next(moved)), Cells(*next(moved)), hidden

    def _capture(self, graphs: Graphs) -> None:
        """The largest buckets go first, so that the rest fit their memory."""
        most = max(self._shared_rows, 2 * self.decoder.context)
        packed, cells = pack(self.decoder, [], most, most // 2, most)
        packed = packed._replace(starts=torch.zeros(2 * self.capacity + 2, dtype=torch.int64))
        packed, cells, hidden = self._on_device(packed, cells)
        self._packed = packed
        self._cells = cells
        self._passes = {
            size: graphs.capture(partial(_pass, self._pass, packed._replace(sequences=packed.sequences[:size]), hidden))
            for size in reversed(buckets(most, 64, 8))
        }
        self._selections = {}
        for size in reversed(buckets(most // 2, 64, 2)):
            for draws in (True, False):
                fill = partial(_fill, self._fills[draws], packed.rows, hidden, Cells(*(part[:size] for part in cells)))
                self._selections[size, draws] = graphs.capture(partial(_quietly, fill))


def _sizes(runs: Sequence[Run]) -> tuple[int, int]:
    """Their rows and their frames."""
    return sum(sum(run.request.lengths) for run in runs), sum(run.length for run in runs)
