"""A request's settings: checked once, and turned into the sampler's controls and draws."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...artifacts import controls as layout
from ...artifacts.errors import Error, check_count
from ...artifacts.manifest import Decoder, Frames, Plan
from ..execution.variants import Variants
from ..settings.kinds import FramePartValues, FrameValues, SamplingValues, TokenValues
from ..settings.reading import asked_for, names_of, read
from ..settings.rules import check_frame_bounds
from . import counter
from .conditions import Condition
from .rule import StepRule
from .slots import Request
from .tapes import OpenTape

TOKEN_SETTINGS = names_of(TokenValues, text_only=False)
FRAME_PART_SETTINGS = names_of(FramePartValues, text_only=False)
FRAME_SETTINGS = names_of(FrameValues, text_only=False)
GUIDANCE = 1.5  # when a neutral prompt is given without a scale
_NEUTRAL_STOP = {name: layout.NEUTRAL[name.removeprefix("stop_")] for name in layout.STOP_SETTINGS}
_PENALTIES = ("repetition_penalty", "presence_penalty")
_ANY_SAMPLING = Variants()


def uniforms(seed: int, part: int, steps: int, channels: int) -> Tensor:
    """float32 [steps, channels] in [0, 1). Each is a pure function of (seed, part, step, channel).

    The generator is Philox keyed by (seed, part), where `part` tells a request's candidates and the chunks of a long
    text apart. Its raw output is the same in every numpy release, and 24 bits of it are exact in float32.
    """
    bits = np.random.Philox(key=seed + (part << 64)).random_raw(steps * channels) >> np.uint64(40)
    return torch.from_numpy(np.multiply(bits, 2**-24, dtype=np.float32).reshape(steps, channels))


@dataclass(frozen=True)
class Settings:
    """A stepwise request's settings, fitted to its model."""

    decoder: Decoder
    rule: StepRule
    values: TokenValues | FrameValues
    given: Mapping[str, object]  # what `values` was read from, with the prompt fields
    variants: Variants
    serving: frozenset[int]  # indices into `variants.sampling`
    seed: int
    controls: Tensor  # [channels, COLUMNS]
    max_steps: int
    stop_ids: frozenset[int]
    min_steps: int = 0
    depth: int = 1  # channels in use
    guided: bool = False
    attempt_id: int | None = None  # if the counter generator makes the draws
    asked: frozenset[str] = frozenset()  # the names of those that are no defaults

    @classmethod
    def check(
        cls,
        plan: Plan,
        settings: Mapping[str, object],
        valid: Sequence[str] | None = None,
        variants: Variants = _ANY_SAMPLING,
    ) -> "Settings":
        """Check what a caller gave. `valid` names the settings that may be given, if not the decoder's own.

        A setting of None means its default: the family's if a variant serves that, or else a variant's pinned value.
        """
        frames = plan.decoder.frames
        valid = valid or (FRAME_SETTINGS if frames else TOKEN_SETTINGS)
        lacking = _lacking(plan.decoder)
        asked = asked_for(plan.family, settings, [name for name in valid if name not in lacking])
        for pins in ({}, *variants.sampling):
            chosen = {**pins, **asked}
            checked = (
                cls._of_frames(plan, frames, chosen, variants) if frames else cls._of_tokens(plan, chosen, variants)
            )
            if checked.serving:
                return checked
        raise variants.unserved(asked)

    @classmethod
    def _of_tokens(cls, plan: Plan, chosen: Mapping[str, object], variants: Variants) -> "Settings":
        decoder = plan.decoder
        given = {**layout.NEUTRAL, **plan.defaults, **chosen}
        values = read(TokenValues, given)
        check_count("Each of stop_ids", max(values.stop_ids, default=0), 0, decoder.columns[0] - 1)
        attempt_id = counter.attempt_of(plan, values)
        rows = _code_controls(values, 1, 1)
        table = _controls(decoder, rows, [1.0])
        if decoder.ranks:
            table[0].append(0.0 if attempt_id is None else 1.0)
        return cls(
            decoder=decoder,
            rule=StepRule(decoder),
            values=values,
            given=given,
            variants=variants,
            serving=variants.serving(_by_name(layout.SETTINGS, rows)),
            seed=secrets.randbits(64) if values.seed is None else values.seed,
            controls=torch.tensor(table, dtype=torch.float32),
            max_steps=values.max_tokens,
            stop_ids=values.stop_ids,
            attempt_id=attempt_id,
        )

    @classmethod
    def _of_frames(cls, plan: Plan, frames: Frames, chosen: Mapping[str, object], variants: Variants) -> "Settings":
        decoder = plan.decoder
        rule = StepRule(decoder)
        # A default guidance is for texts, and so is their intake's to ask for.
        given = {**layout.NEUTRAL, **_NEUTRAL_STOP, **plan.defaults, "guidance": None, **chosen}
        values = read(FrameValues, given)
        codebooks = rule.codebooks
        n_vq = check_count("n_vq", values.n_vq or codebooks, 1, codebooks)
        if n_vq < codebooks and not rule.truncates:
            raise Error(f"{plan.family} was trained with all {codebooks} codebooks only. Leave out n_vq.")
        min_frames = values.min_frames if "min_frames" in chosen else min(values.min_frames, values.max_frames)
        check_frame_bounds(min_frames, values.max_frames)

        rows = _code_controls(values, n_vq, codebooks)
        if frames.predictor:
            _for_predictor(rows[1:], values, chosen)
        sampling = _by_name(layout.SETTINGS, rows[:n_vq])
        if frames.predictor:  # whose heads have no penalty pinned
            sampling |= {name: sampling[name][:1] for name in _PENALTIES}
        guidance = values.guidance
        if guidance is None:
            guidance = 1.0 if values.neutral is None else GUIDANCE
        scales = [guidance] * codebooks
        if frames.decides:
            decision = [values.stop_temperature, values.stop_top_k, values.stop_top_p]
            if "stop_temperature" not in chosen and not any(sampling["temperature"]):
                decision[layout.TEMPERATURE] = 0.0
            sampling |= _by_name(layout.STOP_SETTINGS, [decision])
            rows.insert(0, [*decision, 1.0, 0.0])  # it has no penalties
            scales.insert(0, 1.0)  # the conditional branch alone decides
        table = _controls(decoder, rows, scales)
        return cls(
            decoder=decoder,
            rule=rule,
            values=values,
            given=given,
            variants=variants,
            serving=variants.serving(sampling),
            seed=secrets.randbits(64) if values.seed is None else values.seed,
            controls=torch.tensor(table, dtype=torch.float32),
            max_steps=values.max_frames,
            stop_ids=frozenset([frames.stop.id]),
            min_steps=values.max_frames if decoder.suppress_stop else min_frames,
            depth=rule.first_code + n_vq,
            guided=guidance != 1,
            asked=frozenset(chosen),
        )

    @property
    def n_vq(self) -> int:
        return self.depth - self.rule.first_code

    def request(
        self,
        rows: Tensor,
        neutral: Tensor | None = None,
        *,
        tape: Tensor | OpenTape | None = None,
        condition: Condition | None = None,
        candidate: int = 0,
        chunk: int = 0,
    ) -> Request:
        """The request for prompt rows that fit the context. It ends at its limit or when the context is full."""
        branches = [rows] if neutral is None else [rows, neutral]
        steps = min(self.max_steps, self.decoder.context - max(map(len, branches)) + 1)
        if self.attempt_id is None:
            draws = uniforms(self.seed, (candidate << 32) + chunk, steps, len(self.decoder.channels))
        else:
            draws = counter.uniforms(self.attempt_id + candidate, self.seed, range(steps))[:, None]
        self.rule.force(draws, self.min_steps, self.depth)
        return Request(
            rows=self.rule.truncated(rows, self.depth),
            controls=self.controls,
            draws=draws,
            depth=self.depth,
            stop_ids=self.stop_ids,
            variants=self.serving,
            neutral=None if neutral is None else self.rule.truncated(neutral, self.depth),
            stop_channels=min(self.rule.stop_channels, self.depth),
            min_steps=self.min_steps,
            tape=tape,
            condition=condition,
        )


def _lacking(decoder: Decoder) -> set[str]:
    """The settings of a speech model that are for parts which this one does not have."""
    frames = decoder.frames
    parts = {
        layout.STOP_SETTINGS: frames and frames.decides,
        layout.PREDICTOR_SETTINGS: frames and frames.predictor,
        ("speaker",): decoder.speakers,
        ("conditioning",): decoder.conditioning and decoder.conditioning.size,
    }
    return {name for names, present in parts.items() if not present for name in names}


def _for_predictor(rows: list[list[float]], values: FrameValues, chosen: Mapping[str, object]) -> None:
    """Change a predictor's rows of settings: a single penalty is not for it, and its own settings go first.

    Its own defaults give way to a setting that was chosen for all codebooks.
    """
    for column, name in enumerate(layout.SETTINGS):
        own = f"predictor_{name}"
        value = None
        if name in _PENALTIES:
            value = None if isinstance(getattr(values, name), tuple) else layout.NEUTRAL[name]
        elif own in chosen or name not in chosen:
            value = getattr(values, own)
        if value is not None:
            for row in rows:
                row[column] = value


def _by_name(names: Sequence[str], rows: list[list[float]]) -> dict[str, tuple[float, ...]]:
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _code_controls(values: SamplingValues, used: int, total: int) -> list[list[float]]:
    """The sampling settings of each of `total` codebooks. A list may stop after the `used` ones."""
    columns = []
    for name in layout.SETTINGS:
        value = getattr(values, name)
        if not isinstance(value, tuple):
            columns.append([value] * total)
        elif len(value) in (used, total):
            columns.append([*value, *[value[-1]] * (total - len(value))])
        else:
            raise Error(f"{name} has {len(value)} values. Give one, or one for each of the {used} codebooks.")
    return [list(row) for row in zip(*columns, strict=True)]


def _controls(decoder: Decoder, rows: list[list[float]], scales: list[float]) -> list[list[float]]:
    """Each channel's whole row of controls, from its sampling settings and its guidance scale."""
    return [[*row, channel.limit, 0, scale] for row, channel, scale in zip(rows, decoder.channels, scales, strict=True)]
