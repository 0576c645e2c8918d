"""The manifest's records of programs, of calls to them and of their tensors."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

BATCH = "batch"  # the dimension that a bucket fixes; every other named dimension is dynamic

Count = Annotated[int, Meta(ge=1, le=2**62)]
Index = Annotated[int, Meta(ge=0, le=2**62)]
DType = Literal["float32", "bfloat16", "float16", "int64", "int8", "uint8"]
Scalar = bool | int | float | str | None
StateKind = Literal["growing", "ring", "recurrent"]
Pins = dict[str, float]  # sampling settings that are constants in the code; the others are inputs


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Base of every record."""


class TensorSpec(Record, frozen=True):
    """A contiguous tensor. A dimension is a size or a name; equal names within one program have equal sizes."""

    dtype: DType
    shape: tuple[Count | str, ...]


class StateSpec(TensorSpec, frozen=True):
    """A tensor that a slot keeps between calls. Its first dimension counts slots.

    A `growing` one is a KV cache [slots, heads, entries, size] in which position p has entry p and no other. A `ring`
    keeps the latest positions, each overwriting the oldest. A `recurrent` one may change anywhere at every step.
    """

    kind: StateKind = "recurrent"
    per_frame: Index = 0  # the entries that a frame adds to a codec's ring, which lets the runtime size it otherwise


class Dimension(Record, frozen=True):
    """A dynamic dimension: the size that the code is tuned for, and the largest that it accepts."""

    typical: Count
    most: Count
    gpu_only: bool = False  # a CPU's code, and TensorRT's, takes the size 1 alone


class Program(Record, frozen=True):
    """An eager definition (`kind` and `config`) and its calling convention."""

    kind: str
    config: dict[str, Scalar | dict[str, float]]
    inputs: dict[str, TensorSpec]
    dimensions: dict[str, Dimension]
    outputs: tuple[str, ...]
    writes: tuple[str, ...] = ()  # inputs that change in place
    pinnable: tuple[str, ...] = ()  # the sampling settings that it reads
    results: tuple[TensorSpec, ...] = ()  # the outputs at the typical sizes and a batch of 1; format 1 has none

    def without_results(self) -> "Program":
        """All that decides its code. The results follow from the rest."""
        return structs.replace(self, results=())

    @property
    def batched(self) -> bool:
        return any(BATCH in spec.shape for spec in self.inputs.values())

    def form(self, batch: int | None, pins: Mapping[str, float]) -> tuple[int | None, Pins]:
        """What counts of a bucket and of pinned settings for this program's code."""
        return batch if self.batched else None, {name: pins[name] for name in self.pinnable if name in pins}

    def narrowed(self) -> "Program":
        """The program with the size 1 in place of each dimension that is for our GPU kernels only."""
        kept = {name: dimension for name, dimension in self.dimensions.items() if not dimension.gpu_only}
        if len(kept) == len(self.dimensions):
            return self
        fixed = self.dimensions.keys() - kept
        inputs = {
            name: TensorSpec(spec.dtype, tuple(1 if size in fixed else size for size in spec.shape))
            for name, spec in self.inputs.items()
        }
        return structs.replace(self, inputs=inputs, dimensions=kept)

    def pinned(self, pins: Mapping[str, float]) -> "Program":
        """The program with those of `pins` that it reads as constants. Its inputs stay the same."""
        constants = {name.removeprefix("stop_"): value for name, value in self.form(None, pins)[1].items()}
        return structs.replace(self, config=self.config | {"pinned": constants}) if constants else self


class Rows(Record, frozen=True):
    """A run of rows of a weight, so that tied heads and embeddings are stored once."""

    name: str
    start: Index
    stop: Count


class Call(Record, frozen=True):
    program: str
    weights: dict[str, str | Rows] = {}
    state: dict[str, str] = {}
    width: Count | None = None  # view the value `x` as rows of this width first


def from_format_1(plan: dict[str, Any]) -> None:
    """Give each state of a format 1 plan its kind, in place. That format's programs are a closed set."""
    for calls in plan["routines"].values():
        for call in calls:
            for key, name in call.get("state", {}).items():
                if key in ("keys", "values") and "span" in plan["programs"][call["program"]]["inputs"]:
                    plan["state"][name]["kind"] = "growing"
                elif key in ("keys", "values", "recent"):
                    plan["state"][name]["kind"] = "ring"
