"""A plan under construction: recipes add weights, state and calls to it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, cast

import torch
from msgspec import structs
from torch import Tensor, nn

from ..artifacts.errors import Error, unknown
from ..artifacts.manifest import (
    Call,
    Codec,
    Decoder,
    Dimension,
    DType,
    Plan,
    Program,
    Prompt,
    Rows,
    StateSpec,
    TensorSpec,
)
from ..kernels.linear.operands import quantise
from .programs import Definition, kind_of, trace
from .programs.tracing import spec_of

SLOTS = {"slots": Dimension(typical=2, most=4096)}
COUNT = {"count": Dimension(typical=256, most=2**17)}


def floats(*shape: int | str) -> TensorSpec:
    return TensorSpec("float32", shape)


def ids(*shape: int | str) -> TensorSpec:
    return TensorSpec("int64", shape)


@dataclass(frozen=True)
class Options:
    """The build options that a recipe sees."""

    dtype: DType = "float32"
    context: int | None = None
    codec: str | None = None
    quantize: Literal["int8"] | None = None
    only_frame: bool = False
    state_dtype: DType | None = None
    quantize_heads: bool = True  # whether `quantize` covers a frame's heads; a rebind does as its bundle did
    adapters: tuple[tuple[str, float], ...] = ()  # to merge into the checkpoint, each with its weight
    weights: str | None = None  # the file of weights, where a repository holds several
    recipe: str | None = None  # a Python file, in place of the model type's recipe
    traced: tuple[Program, ...] = field(default=(), compare=False, repr=False)  # a bundle's, which need no new trial
    tabulate_qkv: bool = True  # whether the first local layer looks up its q, k and v; a rebind does as its bundle did
    limits: list[int] = field(default_factory=list, init=False, compare=False, repr=False)  # that the recipe has named

    def context_within(self, longest: int, usual: int = 2048) -> int:
        """The context to build a model of `longest` positions with. The plan records that limit."""
        self.limits.append(longest)
        if self.context is not None and self.context > longest:
            raise Error(
                f"--context {self.context} is more than this model's {longest} positions. Choose a smaller one."
            )
        return self.context or min(usual, longest)


class Draft:
    """What a recipe has added so far. `state` takes a `TensorSpec`, or a `StateSpec` to say its kind outright."""

    def __init__(self, options: Options) -> None:
        self.options = replace(options)  # with no limits of an earlier recipe
        self.dtype: torch.dtype = getattr(torch, options.dtype)
        self.weights: dict[str, Tensor] = {}
        self.state: dict[str, TensorSpec] = {}
        self.programs: dict[str, Program] = {}
        self.routines: dict[str, list[Call]] = {}
        self.files: dict[str, bytes] = {}
        self.unused: list[str] = []
        self.notes: list[str] = []  # for the user, on what was passed over in other checkpoints than the model's
        self.superseded: set[str] = set()  # weights that are dropped unless some call still binds them
        self.batches: tuple[int, ...] = (1,)  # unless the user names others
        self._replacements: dict[str, Iterator[nn.Module]] = {}
        self._parts: set[str] = set()  # that a replacement was looked for
        self._planned = False
        self._numbers: Counter[str] = Counter()

    def replace(self, part: str, modules: nn.Module | Iterable[nn.Module]) -> None:
        """Have the recipe that runs next use these modules for a part: one for each of its layers, or its heads."""
        if part in self._replacements or part in self._parts or self._planned:
            raise Error(f"It is too late to replace {part}. Do so once, before calling the recipe that builds it.")
        several = isinstance(modules, Iterable) and not isinstance(modules, nn.Sequential)
        self._replacements[part] = iter(cast(Iterable[nn.Module], modules if several else [modules]))

    def replacements(self, part: str) -> Iterator[nn.Module] | None:
        """The modules that are to be a part, if it is replaced."""
        self._parts.add(part)
        return self._replacements.get(part)

    def replacement(self, part: str) -> nn.Module | None:
        """The next of them."""
        modules = self.replacements(part)
        module = None if modules is None else next(modules, None)
        if modules is not None and module is None:
            raise Error(f"The recipe replaces {part} with too few modules. Give one for each that the model has.")
        return module

    def numbered(self, name: str) -> str:
        """A new scope for the weights of one of several parts of this name: `NAME.0`, then `NAME.1`."""
        self._numbers[name] += 1
        return f"{name}.{self._numbers[name] - 1}"

    def add_weights(
        self, scope: str, tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None
    ) -> dict[str, str]:
        """Store tensors, cast to `dtype` if it is given, and return the name that each now has."""
        for name, tensor in tensors.items():
            self.weights[f"{scope}.{name}"] = tensor.to(dtype or tensor.dtype, copy=True).contiguous()
        return {name: f"{scope}.{name}" for name in tensors}

    def add_layer(self, scope: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """`add_weights` in the model's dtype, with the matrices quantised if the build asks for that."""
        names: dict[str, str] = {}
        for name, tensor in tensors.items():
            if self.options.quantize and tensor.dim() == 2:
                names |= self.add_weights(scope, quantise(tensor, self.dtype).tensors(name))
            else:
                names |= self.add_weights(scope, {name: tensor}, self.dtype)
        return names

    def quantised_head(self, scope: str, head: str | Rows) -> Mapping[str, str | Rows]:
        """The weights of a frame's head: as they are, or a copy in int8 if the build asks for that."""
        if not (self.options.quantize and self.options.quantize_heads):
            return {"head": head}
        self.superseded.add(head if isinstance(head, str) else head.name)
        return self.add_layer(f"{scope}.{self.options.quantize}", {"head": self.weight(head)})

    def weight(self, bound: str | Rows) -> Tensor:
        return self.weights[bound] if isinstance(bound, str) else self.weights[bound.name][bound.start : bound.stop]

    def add_cache(self, scope: str, dtype: DType, heads: int, capacity: int, size: int) -> dict[str, str]:
        """Declare a layer's keys and values, and return their names. The block that writes them decides their kind."""
        names = {name: f"{scope}.{name}" for name in ("keys", "values")}
        self.state.update(dict.fromkeys(names.values(), TensorSpec(dtype, ("slots", heads, capacity, size))))
        return names

    def call(
        self,
        name: str,
        definition: Definition,
        inputs: Mapping[str, TensorSpec],
        weights: Mapping[str, str | Rows],
        *,
        state: Mapping[str, str] | None = None,
        dimensions: Mapping[str, Dimension] | None = None,
        width: int | None = None,
        pinnable: tuple[str, ...] = (),
    ) -> Call:
        """A call of `definition`. Calls with the same signature share one program, named after the first of them.

        Weights and state enter the signature at their own sizes, unless `inputs` gives them dynamic ones. A new program
        is run on meta tensors, and refused if it fails or leaves an input unread.
        """
        state = state or {}
        absent = [bound for bound in state.values() if bound not in self.state]
        absent += [bound for bound in weights.values() if isinstance(bound, str) and bound not in self.weights]
        if absent:
            raise Error(f"The call of {name} binds {absent[0]!r}, which the draft lacks. Add it first.")
        signature = (
            {key: TensorSpec(self.state[bound].dtype, self.state[bound].shape) for key, bound in state.items()}
            | {key: spec_of(self.weight(bound)) for key, bound in weights.items()}
            | dict(inputs)
        )
        program = Program(
            kind=kind_of(definition),
            config=asdict(definition),
            inputs=signature,
            dimensions=dict(dimensions or {}),
            outputs=definition.outputs,
            writes=definition.writes,
            pinnable=pinnable,
        )
        self._note_state_kinds(definition, program, state)
        return Call(self._intern(name, program), dict(weights), dict(state), width)

    def plan(
        self,
        family: str,
        decoder: Decoder,
        prompt: Prompt | None,
        defaults: dict[str, int | float | list[int]],
        codec: Codec | None = None,
    ) -> Plan:
        """The result. It shares the draft's programs, routines and state, so a recipe may go on adding to them."""
        options = self.options
        self._check_replacements()
        for name, spec in self.state.items():
            if not isinstance(spec, StateSpec):
                self.state[name] = StateSpec(spec.dtype, spec.shape)
        return Plan(
            family,
            options.dtype,
            structs.replace(decoder, most_context=min(options.limits, default=0)),
            prompt,
            defaults,
            self.programs,
            self.routines,
            cast(dict[str, StateSpec], self.state),
            codec,
            options.quantize,
            self.unused,
        )

    def _check_replacements(self) -> None:
        self._planned = True
        for part, modules in self._replacements.items():
            if part not in self._parts:
                raise unknown("part to replace in this build:", part, self._parts)
            if next(modules, None) is not None:
                raise Error(f"The recipe replaces {part} with too many modules. Give one for each that the model has.")

    def _note_state_kinds(self, definition: Definition, program: Program, state: Mapping[str, str]) -> None:
        for key, name in state.items():
            kind = definition.state_kind(key, program.inputs) if key in program.writes else None
            spec = self.state[name]
            if kind is None:
                continue
            if isinstance(spec, StateSpec) and spec.kind != kind:
                raise Error(
                    f"The state {name} is {spec.kind}, and {program.kind} takes it as {kind}. Give each its own."
                )
            if not isinstance(spec, StateSpec):
                self.state[name] = StateSpec(spec.dtype, spec.shape, kind)

    def _intern(self, name: str, program: Program) -> str:
        """The name of this program, which is checked and added if it is new."""
        for known, other in self.programs.items():
            if other.without_results() == program:
                return known
        results = self._results(name, program)
        unique = name
        count = 1
        while unique in self.programs:
            count += 1
            unique = f"{name}{count}"
        self.programs[unique] = structs.replace(program, results=results)
        return unique

    def _results(self, name: str, program: Program) -> tuple[TensorSpec, ...]:
        """A trial on meta tensors imports dynamo, which takes seconds that a rebind need not spend."""
        for other in self.options.traced:
            if other.results and other.without_results() == program:
                return other.results
        traced = trace(program)
        if traced.unread:
            raise Error(
                f"The program {name} ({program.kind}) never reads {', '.join(traced.unread)}, so the model would run "
                "wrongly. Correct the names in the recipe, or give it a Definition that uses them."
            )
        return traced.results
