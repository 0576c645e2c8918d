"""What `bench` reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    steps: int  # frames or tokens generated
    rows: int  # prompt rows before them
    seconds: float  # how long each figure is repeated for


@dataclass(frozen=True)
class Timing:
    """One way of running the model. Times are medians, in ms; a step is a frame or a token."""

    mode: str
    step_ms: float
    real_time_factor: float | None  # a whole `speak`: prompt, frames and codec
    first_output_ms: float | None  # to the first audio for an encoded voice, or to the first token
    stages_ms: dict[str, float]
    peak_memory_mb: float
    resident_mb: float  # the weights and caches within it
    bandwidth_share: float  # weight bytes a step over step time, as a share of the measured bandwidth


@dataclass(frozen=True)
class MaskedTiming(Timing):
    """A step is one pass over all frames. A real-time factor counts the frames' own seconds, before any finishing."""

    batch_real_time_factors: dict[int, float]  # of that many requests at once: their time over all their audio
    idle_memory_mb: float  # what is still held after the last request


@dataclass(frozen=True)
class Report:
    family: str
    dtype: str
    hardware: str
    torch: str
    workload: Workload
    bandwidth_gb_s: float
    weights_mb_a_step: float
    floors_ms: dict[str, float]  # the weights' bytes over that bandwidth: of a step, and of its draws alone
    batches_ms: dict[str, float]  # the bundle's step with each larger bucket full, and with one guided request
    cold_start_s: float | None  # in a new process, from after `import torch` and CUDA start-up to the first output
    timings: list[Timing]
    batches_peak_mb: dict[str, float] = field(default_factory=dict)  # with each larger bucket full
    eager_batches_ms: dict[str, float] = field(default_factory=dict)  # of those that fit in memory, with no graph
    new_voice_ms: dict[str, float] = field(default_factory=dict)  # encoding a 10 s clip: the first, and later ones
