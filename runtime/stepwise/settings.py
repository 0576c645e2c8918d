"""A request's settings: checked once, and turned into the sampler's controls and draws."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...artifacts import controls as layout
from ...artifacts.errors import Error, check_count, check_number, unknown
from ...artifacts.manifest import Decoder, Plan
from ..execution.variants import Variants
from . import counter
from .slots import Request

_DRAWS = ("seed", *layout.SETTINGS)
TOKEN_SETTINGS = (*_DRAWS, "n", "max_tokens", "stop_ids", "rng", "attempt_id")
FRAME_PART_SETTINGS = (*_DRAWS, *layout.STOP_SETTINGS, "min_frames", "n_vq", "guidance")
FRAME_SETTINGS = (*FRAME_PART_SETTINGS, "n", "max_frames", "neutral", "mono")
GUIDANCE = 1.5  # when a neutral prompt is given without a scale
STOP = 1  # the decision of a frame's channel 0; 0 continues
_ANY_SAMPLING = Variants()


def uniforms(seed: int, part: int, steps: int, channels: int) -> Tensor:
    """float32 [steps, channels] in [0, 1). Each is a pure function of (seed, part, step, channel).

    The generator is Philox keyed by (seed, part), where `part` tells a request's candidates and the chunks of a long
    text apart. Its raw output is the same in every numpy release, and 24 bits of it are exact in float32.
    """
    bits = np.random.Philox(key=seed + (part << 64)).random_raw(steps * channels) >> np.uint64(40)
    return torch.from_numpy(bits.astype(np.float32) * np.float32(2**-24)).view(steps, channels)


@dataclass(frozen=True)
class Settings:
    decoder: Decoder
    seed: int
    controls: Tensor  # [channels, COLUMNS]
    max_steps: int
    min_steps: int
    depth: int  # channels in use
    stop_ids: frozenset[int]
    given: Mapping[str, Any]  # with the defaults, for the prompt builder
    variants: Variants
    serving: frozenset[int]  # indices into `variants.sampling`

    @classmethod
    def check(
        cls,
        plan: Plan,
        settings: Mapping[str, Any],
        valid: Sequence[str] | None = None,
        variants: Variants = _ANY_SAMPLING,
    ) -> "Settings":
        """A setting of None means its default. `valid` names those that may be given, if not the decoder's own.

        The defaults are the family's if a variant serves them, and otherwise a variant's own pinned values.
        """
        valid = valid or (FRAME_SETTINGS if plan.decoder.frames else TOKEN_SETTINGS)
        stray = [name for name in settings if name not in valid]
        if stray:
            raise unknown(f"setting for {plan.family}:", stray[0], valid)
        asked = {name: value for name, value in settings.items() if value is not None}
        for pins in ({}, *variants.sampling):
            checked = cls._check(plan, pins | asked, variants)
            if checked.serving:
                return checked
        raise variants.unserved(asked)

    @classmethod
    def _check(cls, plan: Plan, asked: Mapping[str, Any], variants: Variants) -> "Settings":
        decoder = plan.decoder
        channels = len(plan.decoder.channels)
        given: dict[str, Any] = {**layout.NEUTRAL, **plan.defaults, **asked}
        seed = check_count("seed", given["seed"], 0, 2**64 - 1) if "seed" in given else secrets.randbits(64)
        if decoder.frames is None:
            rows = _code_controls(given, 1, 1)
            steps = check_count("max_tokens", given["max_tokens"], 1)
            stop_ids = _stop_ids(decoder, given)
            serving = variants.serving(_by_name(layout.SETTINGS, rows))
            controls = _controls(decoder, rows, 1.0)
            counted = counter.is_chosen(plan, given)
            if decoder.ranks:
                controls = torch.cat((controls, torch.tensor([[float(counted)]])), dim=1)
            return cls(decoder, seed, controls, steps, 0, 1, stop_ids, given, variants, serving)

        n_vq = check_count("n_vq", given.get("n_vq", channels - 1), 1, channels - 1)
        if n_vq < channels - 1 and not decoder.frames.truncates:
            raise Error(f"{plan.family} was trained with all {channels - 1} codebooks only. Leave out n_vq.")
        rows = _code_controls(given, n_vq, channels - 1)
        if all(row[layout.TEMPERATURE] == 0 for row in rows[:n_vq]) and "stop_temperature" not in asked:
            given["stop_temperature"] = 0
        decision = [layout.check_setting(name, given[name]) for name in layout.STOP_SETTINGS]
        serving = variants.serving(_by_name(layout.SETTINGS, rows[:n_vq]) | _by_name(layout.STOP_SETTINGS, [decision]))
        steps = check_count("max_frames", given["max_frames"], 1)
        least = check_count("min_frames", given.get("min_frames", 0), 0)
        if least > steps:
            raise Error(f"min_frames ({least}) is more than max_frames ({steps}). Raise max_frames.")
        given["max_text_tokens"] = check_count("max_text_tokens", given["max_text_tokens"], 0)
        if given.get("mono", False) not in (True, False):
            raise Error(f"mono must be True or False, not {given['mono']!r}.")
        least = steps if decoder.suppress_stop else least
        given["guidance"] = check_number(
            "guidance", given.get("guidance", GUIDANCE if "neutral" in given else 1), 0, 100
        )
        controls = _controls(decoder, [[*decision, 1.0, 0.0], *rows], given["guidance"])  # no penalties
        return cls(decoder, seed, controls, steps, least, 1 + n_vq, frozenset([STOP]), given, variants, serving)

    @property
    def guided(self) -> bool:
        return self.given.get("guidance", 1) != 1

    def request(self, rows: Tensor, neutral: Tensor | None = None, *, candidate: int = 0, chunk: int = 0) -> Request:
        """The request for prompt rows that fit the context. It ends at its limit or when the context is full."""
        branches = [rows] if neutral is None else [rows, neutral]
        steps = min(self.max_steps, self.decoder.context - max(map(len, branches)) + 1)
        if self.given.get("rng") == counter.NAME:
            draws = counter.uniforms(int(self.given.get("attempt_id", 0)) + candidate, self.seed, range(steps))[:, None]
        else:
            draws = uniforms(self.seed, (candidate << 32) + chunk, steps, len(self.decoder.channels))
        branches = [branch.clone(memory_format=torch.contiguous_format) for branch in branches]
        frames = self.decoder.frames
        if frames:
            draws[: self.min_steps, 0] = layout.forced(0)
            draws[:, self.depth :] = layout.forced(frames.unused_code)
            for branch in branches:
                branch[:, self.depth :] = frames.unused_code
        return Request(branches[0], self.controls, draws, self.depth, self.stop_ids, self.serving, *branches[1:])


def _by_name(names: Sequence[str], rows: list[list[float]]) -> dict[str, tuple[float, ...]]:
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def _code_controls(given: Mapping[str, Any], used: int, total: int) -> list[list[float]]:
    """The sampling settings of each of `total` codebooks. A list may stop after the `used` ones."""
    columns = []
    for name in layout.SETTINGS:
        value = given[name].tolist() if hasattr(given[name], "tolist") else given[name]
        if not isinstance(value, list | tuple):
            columns.append([layout.check_setting(name, value)] * total)
        elif len(value) in (used, total):
            columns.append([layout.check_setting(name, item) for item in (*value, *[value[-1]] * (total - len(value)))])
        else:
            raise Error(f"{name} has {len(value)} values. Give one, or one for each of the {used} codebooks.")
    return [list(row) for row in zip(*columns, strict=True)]


def _controls(decoder: Decoder, rows: list[list[float]], guidance: float) -> Tensor:
    """Channel 0 is not guided: the conditional branch alone decides when to stop."""
    scales = [1.0] + [guidance] * (len(rows) - 1)
    table = [
        [*row, channel.limit, 0, scale] for row, channel, scale in zip(rows, decoder.channels, scales, strict=True)
    ]
    return torch.tensor(table, dtype=torch.float32)


def _stop_ids(decoder: Decoder, given: Mapping[str, Any]) -> frozenset[int]:
    value = given["stop_ids"].tolist() if hasattr(given["stop_ids"], "tolist") else given["stop_ids"]
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return frozenset(check_count("Each of stop_ids", item, 0, decoder.columns[0] - 1) for item in items)
