"""Routines: programs bound to their weights and state, with every tensor checked against the signature.

Compiled code checks nothing itself. A wrong size reads out of bounds, and a wrong stride gives wrong results silently.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import BATCH, Call, Pins, Plan, Program, Rows
from .graphs import Graphs
from .precision import exact_products
from .state import State
from .variants import Variants
from .weights import WeightReader

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
T = TypeVar("T")
_ALIGNMENT = 16


class _BoundCall:
    def __init__(self, call: Call, program: Program, batch: int, runner: Runner, bound: dict[str, Tensor]) -> None:
        self._name = call.program
        self._width = call.width
        self._program = program
        self._runner = runner
        self._sizes = {BATCH: batch}
        for name, tensor in bound.items():
            self._check(name, tensor, self._sizes)
        self._inputs = [bound.get(name) for name in program.inputs]
        self._flowing = [(index, name) for index, name in enumerate(program.inputs) if name not in bound]

    def __call__(self, values: dict[str, Tensor]) -> None:
        if self._width is not None:
            values["x"] = values["x"].view(-1, self._width)
        inputs: list = self._inputs.copy()
        sizes = self._sizes.copy()
        for index, name in self._flowing:
            inputs[index] = self._check(name, values[name], sizes)
        values.update(zip(self._program.outputs, self._runner(inputs), strict=True))

    def _check(self, name: str, tensor: Tensor, sizes: dict[str, int]) -> Tensor:
        spec = self._program.inputs[name]
        fits = tensor.dtype == getattr(torch, spec.dtype) and tensor.dim() == len(spec.shape) and tensor.is_contiguous()
        for wanted, size in zip(spec.shape, tensor.shape, strict=False):
            if isinstance(wanted, int):
                fits &= size == wanted
            else:
                fits &= sizes.setdefault(wanted, size) == size
                fits &= wanted == BATCH or 1 <= size <= self._program.dimensions[wanted].most
        if not fits:
            raise Error(
                f"The program {self._name} takes {name} as contiguous {spec.dtype} {list(spec.shape)}, and was given "
                f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())}. Rebuild the bundle."
            )
        return tensor


class Routine:
    def __init__(self, calls: list[_BoundCall]) -> None:
        self._calls = calls

    def __call__(self, **values: Tensor) -> dict[str, Tensor]:
        """Run the calls in order. Returns the latest value of every name."""
        for call in self._calls:
            call(values)
        return values


class Executor:
    """A plan on a device. Its programs are compiled or eager, as `runner` has it and `compiled` says.

    `read` gives a weight by name, on the device. `runner` gives a program by name, for one of the `variants`.
    `overlapping` names the compiled kernels that a graph may overlap. `wide` names the programs that were compiled with
    their dimensions for GPUs only. `spans` are the lengths, in rising order, to which a step rounds up how far it
    reads its KV caches, if its programs want few shapes.
    """

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        read: Callable[[str], Tensor],
        runner: Callable[[str, int, Pins], Runner],
        variants: Variants,
        overlapping: Sequence[str] = (),
        *,
        compiled: bool = True,
        wide: Collection[str] = (),
        spans: Sequence[int] = (),
    ) -> None:
        self.plan = plan
        self.device = device
        self.variants = variants
        self.compiled = compiled
        self.spans = spans
        self._read = read
        self._runner = runner
        self._overlapping = overlapping
        self._wide = wide
        self.loaded: dict[str, Tensor] = {}

    def weight(self, name: str) -> Tensor:
        if name not in self.loaded:
            self.loaded[name] = self._read(name)
        return self.loaded[name]

    def read_ahead(self, routines: Iterable[str]) -> None:
        """Start to read the weights that these routines will be bound to."""
        if isinstance(self._read, WeightReader):
            self._read.read_ahead(self.plan.weights_of(routines) - self.loaded.keys())

    def unload(self, routines: Iterable[str]) -> None:
        """Forget these routines' weights. Their memory is free once nothing is bound to them."""
        for name in self.plan.weights_of(routines):
            self.loaded.pop(name, None)

    def graphs(self, enabled: bool = True) -> Graphs:
        return Graphs(self.device, enabled, self._overlapping)

    def routine(self, name: str, state: State, batch: int = 1, pins: Pins | None = None, *, start: int = 0) -> Routine:
        """Its calls from the index `start` on."""
        calls = []
        for call in self.plan.routines[name][start:]:
            bound = {key: self.bound_weight(weight) for key, weight in call.weights.items()}
            bound |= {key: state[tensor] for key, tensor in call.state.items()}
            program = self.program(call.program)
            calls.append(_BoundCall(call, program, batch, self._runner(call.program, batch, pins or {}), bound))
        return Routine(calls)

    def program(self, name: str) -> Program:
        """Its signature as it runs here."""
        program = self.plan.programs[name]
        return program.narrowed() if self.compiled and name not in self._wide else program

    def most_sequences(self, routine: str) -> int:
        """The sequences that a call of a routine takes. Eager programs would copy a cache for each, so take one."""
        programs = (self.program(name) for name in {call.program for call in self.plan.routines[routine]})
        places = ("slots", "positions")
        sizes = [(own, own.inputs[name].shape[0]) for own in programs for name in places if name in own.inputs]
        most = (program.dimensions[size].most if isinstance(size, str) else size for program, size in sizes)
        return min(most, default=1) if self.compiled else 1

    def bound_weight(self, weight: str | Rows) -> Tensor:
        if isinstance(weight, str):
            return self.weight(weight)
        rows = self.weight(weight.name)[weight.start : weight.stop]
        return rows.clone() if rows.data_ptr() % _ALIGNMENT else rows

    @contextmanager
    def active(self) -> Iterator[None]:
        """The conditions for running programs, whatever the host application has set: our GPU, and IEEE float32."""
        with torch.inference_mode(), self._current_device(), exact_products(self.device):
            yield

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` as if within `active()`, in a way that no interrupt can leave the thread in inference mode."""
        # `torch.inference_mode` wraps this guard in Python code, where an interrupt could fall.
        with torch._C._InferenceMode(True), self._current_device(), exact_products(self.device):
            return work()

    def empty_cache(self) -> None:
        """Give unused memory back to the driver. A CPU's large blocks go back to the system by themselves."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _current_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
