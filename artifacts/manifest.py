"""The records of manifest.json.

A *program* is compiled code with named inputs and outputs. A *routine* is a list of calls to programs: each input of
a call is either bound to a weight or a state tensor, or takes the latest value of its name from the routine's
arguments and earlier outputs. The *decoder* and the *codec* say which routines the runtime's loops run. All that is
the *plan*, which no machine changes. A *build* is the plan's programs compiled for one target.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from .decoder import Channel, Column, Decoder, Frames, Masked, Prompt, Stop, Tokens
from .program import (
    BATCH,
    Call,
    Count,
    Dimension,
    DType,
    Index,
    Pins,
    Program,
    Record,
    Rows,
    StateKind,
    StateSpec,
    TensorSpec,
)

# A recipe takes every record from here.
__all__ = [
    "BATCH", "FORMAT", "Artifact", "Build", "Call", "Channel", "Check", "Codec", "CodecKind", "Column", "Count",
    "DType", "Decoder", "Dimension", "Encoder", "File", "Frames", "Index", "Manifest", "Masked", "Merged", "Pins",
    "Plan", "Program", "Prompt", "Record", "Rows", "SpeakerEncoder", "StateKind", "StateSpec", "Stop", "Target",
    "TensorSpec", "Tokens", "form_name", "spell_pins",
]  # fmt: skip

FORMAT = 2
CodecKind = Literal["causal", "bidirectional"]


class Artifact(Record, frozen=True):
    """One compiled form of a program. `batch` is None where one form serves every bucket."""

    program: str
    batch: Count | None
    backend: str
    key: str
    file: str
    pinned: Pins = {}
    cache: str | None = None  # the file of what its back end compiled just in time
    sources: str = ""  # the digest of the code that it was compiled from

    @property
    def name(self) -> str:
        return form_name(self.program, self.batch, self.pinned)


def form_name(program: str, batch: int | None, pinned: Mapping[str, float]) -> str:
    """Such as `code.head (batch 1, temperature=0)`. No two forms have the same name."""
    details = [f"batch {batch}"] * (batch is not None) + spell_pins(pinned)
    return f"{program} ({', '.join(details)})" if details else program


def spell_pins(pins: Mapping[str, float]) -> list[str]:
    return [f"{name}={float(value)!r}".removesuffix(".0") for name, value in pins.items()]


class Encoder(Record, frozen=True):
    """A codec's encoder that the runtime runs itself: DAC's convolutions beside HuBERT. The rest is in the weights."""

    weights: dict[str, str]
    width: Count  # of its output
    sample_rate: Count  # this and the next three are HuBERT's
    strides: tuple[Count, ...]
    heads: Count
    eps: float
    dilations: tuple[Count, ...]  # of the residual units after HuBERT


class SpeakerEncoder(Record, frozen=True):
    """A log mel and an ECAPA-TDNN, which the runtime runs itself on a clip. Its layout is in the weights."""

    weights: dict[str, str]
    width: Count  # of an embedding
    fingerprint: str  # an embedding means something only to the model that was trained with this encoder


class Codec(Record, frozen=True):
    """Turns codes into audio and clips into codes. Its `kind` says by which routines.

    A `causal` codec streams, with state in the slots: `codec.lookup` then `codec.decode`, and `codec.encode` then one
    `codec.quantize.K` a codebook. A `bidirectional` one has `codec.decode` alone, and an `encoder`.
    """

    source: str
    fingerprint: str  # codes mean something only to the codec that made them
    sample_rate: Count
    channels: Count
    hop: Count
    codebooks: Count
    codebook_size: Count  # also the code that leaves a codebook out
    max_chunk: Count  # frames a call
    window: Index = 0  # causal: frames after which the longest attention window is full
    levels_clips: bool = False  # whether the model was trained on clips moved towards one loudness
    encoder: Encoder | None = None
    kind: CodecKind = "causal"
    reach: Index = 0  # bidirectional: frames on each side that a frame's samples depend on
    pads_clips: bool = False  # whether a clip's last, partial frame is encoded too
    dtype: DType = "float32"  # of its transformers' matrices and rings
    half_precision_db: float | None = None  # the signal-to-noise ratio against float32, if the build measured it
    encodes: bool = True  # whether it has its encoder, for which a model that takes no clips has no use
    longest_clip: Index = 0  # frames that its encoder takes; 0 for any number
    speaker_encoder: SpeakerEncoder | None = None  # the model's own, which gives each clip an embedding too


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

    def __str__(self) -> str:
        found = "not finite" if self.error is None else f"{self.error:.3g}"
        return f"{self.name}: {self.measure} {found}, bound {self.bound}"


class Merged(Record, frozen=True):
    """An adapter that the weights hold."""

    source: str
    weight: float
    sha256: str  # of the file of its tensors


class Plan(Record, frozen=True):
    """A model as a recipe describes it, before any back end is involved."""

    family: str
    dtype: DType
    decoder: Decoder
    prompt: Prompt | None
    defaults: dict[str, int | float | list[int]]
    programs: dict[str, Program]
    routines: dict[str, list[Call]]
    state: dict[str, StateSpec]
    codec: Codec | None = None
    quantize: Literal["int8"] | None = None
    unused: list[str] = []  # the checkpoint's tensors that the build passed over
    adapters: list[Merged] = []  # in the order of merging
    weights_file: str | None = None  # where the repository holds several

    def state_of(self, routine: str) -> dict[str, StateSpec]:
        """The state that a routine's calls are bound to, by name."""
        return {name: self.state[name] for call in self.routines.get(routine, ()) for name in call.state.values()}

    @property
    def encoder_routines(self) -> list[str]:
        """Those that only turn clips into codes."""
        return [name for name in self.routines if name.startswith(("codec.encode", "codec.quantize."))]

    def weights_of(self, routines: Iterable[str]) -> set[str]:
        """The names of the weights that these routines' calls are bound to."""
        bound = (weight for routine in routines for call in self.routines[routine] for weight in call.weights.values())
        return {weight if isinstance(weight, str) else weight.name for weight in bound}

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
    verification: list[Check] = []
    timings: dict[str, dict[str, float]] = {}  # if they were chosen by speed: each artifact's ms a call, by back end

    @property
    def checked(self) -> bool:
        """Whether these programs have passed their checks with these weights. A recorded figure is no check."""
        return any(check.bound is not None for check in self.verification)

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
