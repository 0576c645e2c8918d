"""The frame part alone, for a caller who runs a backbone of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ..execution.executor import Executor
from ..scheduling.driver import Driver
from ..scheduling.requests import not_finite
from .engine import Engine, Run
from .intake.rows import check_length, check_rows
from .settings import FRAME_PART_SETTINGS, Settings


def open_frame_sampler(
    executor: Executor, driver: Driver, settings: Mapping[str, object], *, graphs: bool
) -> "FrameSampler":
    plan = executor.plan
    variants = executor.variants
    if plan.decoder.masked:
        raise Error(f"{plan.family} fills all frames at once and has no frame part. Use generate or speak.")
    if plan.decoder.frames is None:
        raise Error(f"This bundle is a text model ({plan.family}) and has no frames. Use generate.")
    checked = Settings.check(plan, settings, FRAME_PART_SETTINGS, variants)
    engine = driver.run(lambda: Engine(executor, executor.graphs(graphs), variants, max(variants.batches), None))
    return FrameSampler(engine, checked, driver)


class FrameSampler:
    """Made by `Model.frame_sampler`. It keeps each row's step count and penalty history until `reset`."""

    def __init__(self, engine: Engine, settings: Settings, driver: Driver) -> None:
        self._engine = engine
        self._driver = driver
        self._stop_ids = settings.stop_ids  # its runs have none, since a row goes on after its stop
        self._settings = replace(settings, max_steps=settings.decoder.context, stop_ids=frozenset())
        if settings.decoder.suppress_stop:
            self._settings = replace(self._settings, min_steps=settings.decoder.context)
        self._branches = 2 if settings.guided else 1
        self._prompts: list[Tensor] | None = None
        self._runs: list[Run] = []

    def reset(self, prompts: Sequence[Tensor] | None = None) -> None:
        """Start new utterances. `prompts`, each row's prompt rows, are for a family whose penalty counts them."""
        decoder = self._settings.decoder
        checked = None if prompts is None else [check_rows(decoder, rows) for rows in prompts]
        for rows in checked or []:
            check_length(self._settings, rows)
        self._prompts = checked
        self._runs = []

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The backbone's output after its final norm, [batch, width] -> codes [batch, n_vq] and bool stop [batch].

        Where `stop` is set, the utterance has ended and that row's codes mean nothing. With guidance, `hidden` has
        the conditional rows and then as many neutral ones, and the results have half its rows.
        """
        count = self._check(hidden)
        self._driver.run(partial(self._step, hidden, count))
        if any(run.finish_reason == "error" for run in self._runs):
            raise not_finite()
        drawn = [run.drawn[-1] for run in self._runs]
        first = self._runs[0]  # the rows share their settings and their step count
        request = replace(first.request, stop_ids=self._stop_ids)
        stops = [request.stops(len(first.drawn) - 1, own) for own in drawn]
        codes = self._settings.rule.frames(drawn, self._settings.depth)
        return codes.to(hidden.device), torch.tensor(stops, device=hidden.device)

    def _step(self, hidden: Tensor, count: int) -> None:
        self._runs = self._runs or [self._admit(row, count) for row in range(count)]
        self._engine.slots.hidden[: len(hidden)].copy_(hidden.detach())
        self._engine.advance(self._runs, 1)

    def _check(self, hidden: Tensor) -> int:
        """Return the number of utterances."""
        width = self._settings.decoder.width
        most = self._engine.capacity
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point() or hidden.shape[1:] != (width,):
            raise Error(f"hidden must be a float tensor [batch, {width}]: the last position, after the final norm.")
        if not len(hidden):
            raise Error("hidden has no rows. Give one for each utterance.")
        if len(hidden) > most:
            raise self._engine.variants.too_few_rows(f"hidden has {len(hidden)} rows", len(hidden))
        count, odd = divmod(len(hidden), self._branches)
        if odd:
            raise Error("With guidance, hidden needs a neutral row for each conditional one, after them.")
        if count != len(self._runs or self._prompts or range(count)):
            raise Error(f"The batch changed to {count} rows within an utterance. Call reset() first.")
        if any(run.finish_reason for run in self._runs):
            raise Error("This utterance has failed or filled the bundle's context. Call reset() first.")
        return count

    def _admit(self, row: int, count: int) -> Run:
        decoder = self._settings.decoder
        assert decoder.frames is not None
        rows = self._prompts[row] if self._prompts else torch.full((1, len(decoder.columns)), decoder.frames.pad_code)
        request = self._settings.request(*[rows] * self._branches, candidate=row)
        return self._engine.admit(range(row, count * self._branches, count), request)
