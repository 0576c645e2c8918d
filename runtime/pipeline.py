"""Which loop and which prompts run a plan."""

from typing import Generic, NamedTuple, cast

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from ..artifacts.manifest import Frames, Masked, Plan
from .execution.executor import Executor
from .execution.graphs import Graphs
from .execution.state import State
from .families.builders import find_builder
from .families.omnivoice.intake import BUILDER, OmniVoiceIntake
from .families.protocol import Prompts
from .masked.engine import MaskedEngine
from .masked.loop import MaskedLoop
from .scheduling.metrics import Metrics
from .scheduling.protocols import Loop, R, Run
from .stepwise.engine import Engine
from .stepwise.intake.prompts import Intake
from .stepwise.loop import StepwiseLoop

_PREFILL_CHUNK = 512


class Pipeline(NamedTuple, Generic[R]):
    """A loop, and the prompts that make its kind of run. A bundle of the frame part alone has no prompts."""

    loop: Loop[R]
    prompts: Prompts[R] | None
    state: State


def check_options(plan: Plan, prefill_chunk: int | None, low_memory: bool) -> None:
    """Refuse an option of `load` that this plan's loop does not have."""
    if low_memory not in (True, False, None):
        raise Error(f"low_memory must be True or False, not {low_memory!r}.")
    if plan.decoder.masked and prefill_chunk is not None:
        raise Error(f"{plan.family} has no prefill. Leave out prefill_chunk.")
    if low_memory and not plan.decoder.masked:
        raise Error(f"{plan.family} has no low-memory mode. Its memory is caches: load it with fewer slots.")


def check_prompts(plan: Plan) -> None:
    """Refuse a plan whose prompts nothing here can lay out."""
    if plan.prompt is None:
        return
    match plan.decoder.rule:
        case Frames():
            find_builder(plan.prompt.builder)
        case Masked() if plan.prompt.builder != BUILDER:
            raise Error(f"A masked model's prompts must be {BUILDER}'s, not {plan.prompt.builder}. Upgrade framekiln.")


def open_pipeline(
    bundle: Bundle, executor: Executor, graphs: Graphs, slots: int, prefill_chunk: int | None, metrics: Metrics
) -> Pipeline[Run]:
    """Captures the loop's graphs, so call it within `executor.active()`.

    The kind of run is forgotten here. That is sound, since a loop only ever gets the runs of its own prompts.
    """
    plan = executor.plan
    variants = executor.variants
    if plan.decoder.masked:
        assert plan.prompt is not None
        omnivoice = OmniVoiceIntake(bundle, plan.prompt, variants)
        masked = MaskedEngine(executor, graphs, max(variants.batches), slots)
        return cast("Pipeline[Run]", Pipeline(MaskedLoop(masked, metrics), omnivoice, masked.state))
    chunk = _PREFILL_CHUNK if prefill_chunk is None else check_count("prefill_chunk", prefill_chunk, 1)
    intake = None if plan.prompt is None else Intake(bundle, plan.prompt, variants, slots)
    engine = Engine(executor, graphs, variants, slots, chunk if plan.decoder.backbone else None)
    return cast("Pipeline[Run]", Pipeline(StepwiseLoop(engine, metrics), intake, engine.state))
