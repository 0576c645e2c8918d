"""Routines: programs bound to their weights and state, with every tensor checked against the signature.

Compiled code checks nothing itself. A wrong size reads out of bounds, and a wrong stride gives wrong results silently.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import BATCH, Call, Pins, Plan, Program, Rows
from .graphs import Graphs
from .precision import exact_products
from .variants import Variants

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
T = TypeVar("T")
_ALIGNMENT = 16
_CURE = "Load with fewer slots, or build with a smaller --context."


def too_many_slots(slots: int) -> Error:
    return Error(f"There is not enough memory for {slots} slots. {_CURE}")


class State:
    """The caches of `slots` sequences. They start uninitialised: attention ignores what it has not written."""

    def __init__(self, plan: Plan, slots: int, device: torch.device) -> None:
        self._plan = plan
        self.slots = slots
        self._device = device
        self.tensors: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            spec = self._plan.state[name]
            shape = torch.Size((self.slots, *map(int, spec.shape[1:])))
            if shape.numel() >= 2**31:
                raise Error(f"{self.slots} slots make the cache {name} too large for 32-bit indices. {_CURE}")
            try:
                self.tensors[name] = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=self._device)
            except RuntimeError as error:
                raise too_many_slots(self.slots) from error
        return self.tensors[name]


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
    `overlapping` names the compiled kernels that a graph may overlap.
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
    ) -> None:
        self.plan = plan
        self.device = device
        self.variants = variants
        self.compiled = compiled
        self._read = read
        self._runner = runner
        self._overlapping = overlapping
        self.loaded: dict[str, Tensor] = {}

    def weight(self, name: str) -> Tensor:
        if name not in self.loaded:
            self.loaded[name] = self._read(name)
        return self.loaded[name]

    def graphs(self, enabled: bool = True) -> Graphs:
        return Graphs(self.device, enabled, self._overlapping)

    def routine(self, name: str, state: State, batch: int = 1, pins: Pins | None = None) -> Routine:
        calls = []
        for call in self.plan.routines[name]:
            bound = {key: self.bound_weight(weight) for key, weight in call.weights.items()}
            bound |= {key: state[tensor] for key, tensor in call.state.items()}
            program = self.program(call.program)
            calls.append(_BoundCall(call, program, batch, self._runner(call.program, batch, pins or {}), bound))
        return Routine(calls)

    def program(self, name: str) -> Program:
        """Its signature as it runs here."""
        program = self.plan.programs[name]
        return program.narrowed() if self.compiled and self.device.type == "cpu" else program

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
