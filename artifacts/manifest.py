"""The records of manifest.json.

A *program* is compiled code with named inputs and outputs. A *routine* is a list of calls to programs: each input of
a call is either bound to a weight or a state tensor, or takes the latest value of its name from the routine's
arguments and earlier outputs. The *decoder* and the *codec* say which routines the runtime's loops run. All that is
the *plan*, which no machine changes. A *build* is the plan's programs compiled for one target.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

FORMAT = 1
BATCH = "batch"  # the dimension that a bucket fixes; every other named dimension is dynamic

Count = Annotated[int, Meta(ge=1, le=2**62)]
Index = Annotated[int, Meta(ge=0, le=2**62)]
DType = Literal["float32", "bfloat16", "float16", "int64", "int8", "uint8"]
Scalar = bool | int | float | str | None
Pins = dict[str, float]  # sampling settings that are constants in the code; the others are inputs


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Base of every record."""


class TensorSpec(Record, frozen=True):
    """A contiguous tensor. A dimension is a size or a name; equal names within one program have equal sizes."""

    dtype: DType
    shape: tuple[Count | str, ...]


class Dimension(Record, frozen=True):
    """A dynamic dimension: the size that the code is tuned for, and the largest that it accepts."""

    typical: Count
    most: Count
    gpu_only: bool = False  # a CPU's code takes the size 1 alone


class Program(Record, frozen=True):
    """An eager definition (`kind` and `config`) and its calling convention."""

    kind: str
    config: dict[str, Scalar | dict[str, float]]
    inputs: dict[str, TensorSpec]
    dimensions: dict[str, Dimension]
    outputs: tuple[str, ...]
    writes: tuple[str, ...] = ()  # inputs that change in place
    pinnable: tuple[str, ...] = ()  # the sampling settings that it reads

    @property
    def batched(self) -> bool:
        return any(BATCH in spec.shape for spec in self.inputs.values())

    def form(self, batch: int | None, pins: Mapping[str, float]) -> tuple[int | None, Pins]:
        """What counts of a bucket and of pinned settings for this program's code."""
        return batch if self.batched else None, {name: pins[name] for name in self.pinnable if name in pins}

    def narrowed(self) -> "Program":
        """The program as a CPU runs it: with the size 1 in place of each dimension that is for GPUs only."""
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
        own = {name.removeprefix("stop_"): value for name, value in self.form(None, pins)[1].items()}
        return structs.replace(self, config=self.config | {"pinned": own}) if own else self


class Artifact(Record, frozen=True):
    """One compiled form of a program. `batch` is None where one form serves every bucket."""

    program: str
    batch: Count | None
    backend: str
    key: str
    file: str
    pinned: Pins = {}
    cache: str | None = None  # the file of what its back end compiled just in time

    @property
    def name(self) -> str:
        return form_name(self.program, self.batch, self.pinned)


def form_name(program: str, batch: int | None, pinned: Mapping[str, float]) -> str:
    """Such as `code.head (batch 1, temperature=0)`. No two forms have the same name."""
    details = [f"batch {batch}"] * (batch is not None) + spell_pins(pinned)
    return f"{program} ({', '.join(details)})" if details else program


def spell_pins(pins: Mapping[str, float]) -> list[str]:
    return [f"{name}={float(value)!r}".removesuffix(".0") for name, value in pins.items()]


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


class Channel(Record, frozen=True):
    """One draw of a step. Its routine takes the previous channel's values, or `x` at first, and gives `code`."""

    routine: str
    size: Count  # logits
    limit: Count  # valid ids among them
    position: Index = 0  # in the local transformer


class Frames(Record, frozen=True):
    """What makes a decoder's steps audio frames. Channel 0 decides (0 continues, 1 stops); the others are codes."""

    slot_id: Index  # the text column of a generated row
    pad_code: Index  # the code columns of a text row; real codes are below it
    unused_code: Index  # embeds to nothing, and so leaves a codebook out
    truncates: bool  # whether the model may be run with fewer codebooks


class Masked(Record, frozen=True):
    """What makes a decoder fill in masked frames, by the routines `masked.pass`, `masked.fill` and `masked.redraw`."""

    mask_id: Count  # real codes are below it
    frame_rate: Count


class Decoder(Record, frozen=True):
    """The decode loop. Unless it is `masked`, it runs the routines `prefill`, `backbone` and one for each channel."""

    context: Count
    columns: tuple[Count, ...]  # for each column of a prompt row, the number of valid ids
    channels: tuple[Channel, ...]
    seen_width: Count
    width: Count  # of the hidden state
    frames: Frames | None = None  # None: the steps are text tokens
    penalise_prompt: bool = False
    suppress_stop: bool = False
    backbone: bool = True  # False: the channels alone, for a caller that has its own
    masked: Masked | None = None  # such a decoder has no channels
    recurrent: DType | None = None  # if steps overwrite their state, the dtype of its recurrence
    window: Index = 0  # rows after which a state of fixed size has begun to drop some
    ranks: bool = False  # whether `controls` has the column RANKED


class Encoder(Record, frozen=True):
    """A codec's encoder that the runtime runs itself: DAC's convolutions beside HuBERT. The rest is in the weights."""

    weights: dict[str, str]
    width: Count  # of its output
    sample_rate: Count  # this and the next three are HuBERT's
    strides: tuple[Count, ...]
    heads: Count
    eps: float
    dilations: tuple[Count, ...]  # of the residual units after HuBERT


class Codec(Record, frozen=True):
    """Runs the routines `codec.lookup` and `codec.decode`, or `codec.encode` and one `codec.quantize.K` a codebook."""

    source: str
    fingerprint: str  # codes mean something only to the codec that made them
    sample_rate: Count
    channels: Count
    hop: Count
    codebooks: Count
    codebook_size: Count  # also the code that leaves a codebook out
    max_chunk: Count  # frames a call: the attention rings have room for no more
    window: Count  # frames after which the longest attention window is full
    levels_clips: bool = False  # whether the model was trained on clips moved towards one loudness
    encoder: Encoder | None = None  # with one, `codec.decode` is all, and looks `window` frames each way


class Prompt(Record, frozen=True):
    """How text becomes prompt rows."""

    builder: str
    tokenizer: Literal["sentencepiece", "tokenizers", "stand-in"]
    tokenizer_file: str | None = None
    ids: dict[str, Index] = {}
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}


class Target(Record, frozen=True):
    """What the native code was made for."""

    device: Literal["cpu", "cuda"]
    system: str
    machine: str
    torch: str
    cpu_features: tuple[str, ...]
    gpu_arch: str | None = None
    cuda: str | None = None  # the toolkit that torch was built with
    driver: str | None = None  # the oldest CUDA version that the driver may stop at


class File(Record, frozen=True):
    size: Index
    sha256: str
    header_sha256: str | None = None  # of a safetensors file, up to its first tensor


class Check(Record, frozen=True):
    """One finding of verification. It passes when `error` is at most `bound`.

    An error of None was not finite. A bound of None marks a figure that is only recorded.
    """

    name: str
    measure: str
    error: float | None
    bound: float | None

    @property
    def passed(self) -> bool:
        return self.error is not None and (self.bound is None or self.error <= self.bound)


class Plan(Record, frozen=True):
    """A model as a recipe describes it, before any back end is involved."""

    family: str
    dtype: DType
    decoder: Decoder
    prompt: Prompt | None
    defaults: dict[str, int | float | list[int]]
    programs: dict[str, Program]
    routines: dict[str, list[Call]]
    state: dict[str, TensorSpec]  # the first dimension of each counts slots
    codec: Codec | None = None
    quantize: Literal["int8"] | None = None
    unused: list[str] = []  # the checkpoint's tensors that the build passed over

    def forms(self, batches: Sequence[int], sampling: Sequence[Pins]) -> Iterator[tuple[str, int | None, Pins]]:
        """Each (program, batch, pinned) that these variants need compiled, once."""
        for name, program in self.programs.items():
            forms = [program.form(batch, pins) for batch in batches for pins in sampling]
            yield from ((name, *form) for index, form in enumerate(forms) if form not in forms[:index])


class Build(Record, frozen=True):
    """The programs for one target. It has a *variant* for each of `batches` with each of `sampling`."""

    target: Target
    batches: tuple[Count, ...]
    sampling: list[Pins]  # the runtime takes the first that a request matches
    backends: dict[str, str]  # the version of each that running needs
    toolchains: dict[str, dict[str, str]]  # for each back end, what else went into its keys
    artifacts: list[Artifact]
    overlapping: tuple[str, ...] = ()  # kernels that wait for the previous one themselves; see runtime.overlap
    verification: list[Check] = []  # empty if these programs have not yet run with these weights
    timings: dict[str, dict[str, float]] = {}  # if they were chosen by speed: each artifact's ms a call, by back end

    @property
    def files(self) -> set[str]:
        return {name for artifact in self.artifacts for name in (artifact.file, artifact.cache) if name is not None}


class Manifest(Record, frozen=True):
    format: int
    framekiln: str
    source: str
    random_weights: bool
    plan: Plan
    builds: list[Build]
    files: dict[str, File]

    @property
    def program_files(self) -> set[str]:
        return {name for build in self.builds for name in build.files}
