"""What the scheduler asks of a decode loop, and of the sink that takes a request's output."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from ..codecs.protocol import Drawn, Span
from ..outputs import Piece, Result


class Run(Protocol):
    """One chunk of a request, in its slots. The rest of it is its loop's own business."""

    slots: Sequence[int]
    finish_reason: str | None

    @property
    def prompt_rows(self) -> int: ...

    @property
    def length(self) -> int:
        """The frames or tokens that it has given."""

    @property
    def remaining(self) -> int:
        """The most steps that it may still take."""


class DrawingRun(Run, Protocol):
    """A run whose frames can go to a codec from where they were drawn."""

    in_flight: int  # steps that have been launched and not collected

    def on_device(self, start: int, count: int) -> Drawn:
        """Its codes from frame `start` on, valid for as long as it has its slots."""


R = TypeVar("R", bound=Run)
R_co = TypeVar("R_co", bound=Run, covariant=True)
Collect = Callable[[], None]


class Loop(Protocol[R]):
    """A way to generate: step by step, or by filling in masked frames. It is called under the model's lock.

    The methods about prefill default to those of a loop that has none.
    """

    incremental: bool  # whether a run gives output as it steps, and not all at its end
    most_prefilling: int = 0  # runs that may wait for their prefill while anything streams; 0 if there is no prefill
    step_seconds: float = 0.01  # that a GPU has lately taken for a step

    @property
    def prefill_calls(self) -> int:
        """How many a round may make while anything streams."""
        return 1

    def check_width(self, slots: int) -> None:
        """Refuse a run that takes more slots than can step together."""
        return

    def prefill(self, runs: Sequence[R], prefilled: Iterable[R]) -> int:
        """Do one call's worth of the work before these runs' first steps, and whatever can be copied instead.

        It may copy from the `prefilled` runs. Returns how many of the first runs can now step.
        """
        return len(runs)

    def must_copy_now(self, prompt: Tensor, source: R) -> bool:
        """Whether `source` has this prompt, in a state that its first step will overwrite."""
        return False

    def batch(self, runs: Sequence[R]) -> list[R]:
        """The first run, and those after it that can step with it."""

    def launch(self, runs: Sequence[R], steps: int) -> Collect:
        """Start up to `steps` steps of a batch. What it returns waits for the device, and updates the runs."""


class Sink(Protocol):
    """Turns a job's runs into pieces and a result: audio, text or codes. All but `result` run under the model's lock.

    The defaults are those of a sink that needs no codec and gives no pieces.
    """

    def aim_for(self, steps: int) -> None:
        """Hear how many steps the next piece had best hold."""
        return

    def steps_due(self, chunk: int) -> int | None:
        """The steps that a chunk must still take for a stream's next piece, if a step can bring one."""
        return None

    def spans(self, chunk: int) -> list[Span]:
        """A chunk's codes that are now ready for the codec."""
        return []

    def receive(self, chunk: int, waveforms: list[Tensor]) -> None:
        """Take the audio of what `spans` last gave."""
        return

    def new_pieces(self) -> Sequence[Piece]:
        """What is next in order. The last piece of all has the finish reason."""
        return ()

    def result(self, pieces: Sequence[Piece]) -> Result:
        """The whole, of a job that has ended and gave these pieces."""
