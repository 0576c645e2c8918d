"""The buckets and the sampling that a bundle was compiled for, and what to tell a request that none of them serves."""

import math
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error
from ...artifacts.manifest import Build, Manifest, Pins, Plan, spell_pins

# What a build refuses to go beyond.
MOST_BATCH = 512
MOST_CONTEXT = 2**20
MOST_STATE = 2**30 - 1  # elements of one slot's part of a state tensor

DEFAULT_BACKEND = "inductor"
_NEW = "NEW_BUNDLE"


@dataclass(frozen=True)
class Variants:
    batches: Sequence[int] = (1,)
    sampling: Sequence[Pins] = ({},)  # the most preferred first
    extend: str = "framekiln build BUNDLE -o BUNDLE"  # the command that adds to the bundle
    rebuild: str = "framekiln build MODEL -o BUNDLE"  # the one that makes it again, but for its context
    additions: Sequence[str] = ()  # those that then add the sampling that one command has no room for
    most_context: int = 0  # that it can be made again with; 0 if the bundle does not say

    @classmethod
    def of(cls, bundle: Bundle, build: Build, device: str | None = None) -> "Variants":
        """`device` is where the build runs, if that matters: a machine's GPUs may be of several kinds."""
        device = device or build.target.device
        first, *others = [_pin_options(pins) for pins in build.sampling if pins] or [[]]
        if first and {} in build.sampling:
            first += ["--pin", "none"]
        return cls(
            batches=build.batches,
            sampling=build.sampling,
            extend=extend_command(bundle, device),
            rebuild=_build_command(*_rebuild_options(bundle.manifest, build, device), *first),
            additions=[_build_command(_NEW, "-o", _NEW, "--device", device, *pins) for pins in others],
            most_context=_most_context(bundle.manifest.plan),
        )

    def serving(self, values: Mapping[str, Collection[float]]) -> frozenset[int]:
        """The indices into `sampling` that suit a request whose settings take these values."""
        return frozenset(
            index
            for index, pins in enumerate(self.sampling)
            if all(value == pins[name] for name in pins for value in values.get(name, ()))
        )

    def unserved(self, asked: Collection[str]) -> Error:
        """The refusal of a request that gave these settings."""
        pinned = " or ".join(
            " and ".join(pin.replace("=", " pinned to ") for pin in spell_pins(pins) if pin.partition("=")[0] in asked)
            for pins in self.sampling
        )
        return Error(
            f"This bundle has {pinned}. To add a variant that takes any settings, run: {self.extend} --pin none"
        )

    def too_few_rows(self, what: str, rows: int) -> Error:
        """The refusal of something that takes more rows than the largest bucket has."""
        refusal = f"{what}, and this bundle takes 1 to {max(self.batches)}."
        if rows > MOST_BATCH:
            return Error(f"{refusal} No bundle takes more than {MOST_BATCH}, so pass fewer at a time.")
        return Error(f"{refusal} To add a larger bucket, run: {self.extend} --batch {rows}")

    def too_long(self, refusal: str, rows: int) -> Error:
        """The error for `rows` that the context cannot hold. `refusal` ends with a cure, and no full stop.

        The command for a larger context follows only if the model is known to have one that holds them.
        """
        if rows > self.most_context:
            return Error(f"{refusal}.")
        context = min(1 << rows.bit_length(), self.most_context)
        commands = [f"{self.rebuild} --context {context}", *self.additions]
        return Error(f"{refusal}, or run: {' && '.join(commands)}")


def extend_command(bundle: Bundle, device: str) -> str:
    """The command that adds programs for `device` to a bundle, or to a copy where it cannot be replaced."""
    if not bundle.repository:
        folder = bundle.root.resolve()
        stays = os.path.ismount(folder) or _working_folder().is_relative_to(folder)
        output = f"{folder}-extended" if stays else bundle.name
        return _build_command(bundle.name, "-o", output, "--device", device)
    name, _, revision = bundle.name.partition("@")
    output = name.partition("/")[2]
    fetch = f"hf download {name} --revision {revision}" if revision else f"hf download {name}"
    return f"{fetch} --local-dir {output}-hub && {_build_command(f'{output}-hub', '-o', output, '--device', device)}"


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:  # it has been deleted, which need not stop a bundle from loading
        return Path()


def _build_command(*words: str) -> str:
    return shlex.join(["framekiln", "build", *words])


def _rebuild_options(manifest: Manifest, build: Build, device: str) -> list[str]:
    """The model, and every option that it was built with but the context and the pins."""
    plan = manifest.plan
    options = {
        "-o": _NEW,
        "--device": device,
        "--backend": _backend(build),
        "--dtype": plan.dtype,
        "--state-dtype": plan.decoder.recurrent,
        "--batch": ",".join(map(str, build.batches)),
        "--codec": _codec(manifest),
        "--codec-dtype": _codec_dtype(plan, build),
        "--quantize": plan.quantize,
        "--only": None if plan.decoder.backbone else "frame",
    }
    words = [_findable(manifest.source, "MODEL")]
    for option, value in options.items():
        if value:
            words += [option, value]
    if manifest.random_weights:
        words.append("--random-weights")
    return words


def _backend(build: Build) -> str | None:
    """None for the default, which also compiles the programs that another back end does not take."""
    if build.timings:
        return "auto"
    return next((name for name in build.backends if name != DEFAULT_BACKEND), None)


def _codec(manifest: Manifest) -> str | None:
    plan = manifest.plan
    if plan.decoder.frames is None:
        return None
    if plan.codec is None:
        return "none"
    may_carry = plan.decoder.masked or plan.decoder.frames.predictor  # its codec, in its own checkpoint
    if may_carry and plan.codec.source == manifest.source:
        return None
    return _findable(plan.codec.source, "CODEC")


def _codec_dtype(plan: Plan, build: Build) -> str | None:
    """None where a build would not consider another."""
    exact = plan.dtype == "float32" or build.target.device == "cpu"
    return None if plan.codec is None or (exact and plan.codec.dtype == "float32") else plan.codec.dtype


def _pin_options(pins: Pins) -> list[str]:
    return [word for pin in spell_pins(pins) for word in ("--pin", pin)]


def _most_context(plan: Plan) -> int:
    """The model's limit, or a lower one at which its state is sure to fit, were all of it to grow with the context."""
    sizes = [math.prod(size for size in spec.shape if isinstance(size, int)) for spec in plan.state.values()]
    fitting = MOST_STATE * plan.decoder.context // max(sizes, default=1)
    return min(plan.decoder.most_context, MOST_CONTEXT, fitting)


def _findable(source: str, placeholder: str) -> str:
    """A manifest keeps a hub id whole, and of a folder only the name."""
    return source if "/" in source else placeholder
