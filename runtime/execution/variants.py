"""The buckets and the sampling that a bundle was compiled for, and what to tell a request that none of them serves."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error
from ...artifacts.manifest import Build, Pins, spell_pins


@dataclass(frozen=True)
class Variants:
    batches: Sequence[int] = (1,)
    sampling: Sequence[Pins] = ({},)  # the most preferred first
    extend: str = "framekiln build BUNDLE -o BUNDLE"  # the command that adds to the bundle
    rebuild: str = "framekiln build MODEL -o BUNDLE"  # the one that makes it again, but for its context

    @classmethod
    def of(cls, bundle: Bundle, build: Build) -> "Variants":
        manifest = bundle.manifest
        plan = bundle.manifest.plan
        options = {
            "-o": "NEW_BUNDLE",
            "--device": build.target.device,
            "--dtype": plan.dtype,
            "--state-dtype": plan.decoder.recurrent,
            "--batch": ",".join(map(str, build.batches)),
            "--codec": plan.decoder.frames and (_findable(plan.codec.source, "CODEC") if plan.codec else "none"),
            "--quantize": plan.quantize,
            "--only": not plan.decoder.backbone and "frame",
        }
        words = [
            _findable(manifest.source, "MODEL"),
            *(str(word) for option in options.items() if option[1] for word in option),
        ]
        if build.sampling != [{}]:
            words += [word for pin in spell_pins(build.sampling[0]) for word in ("--pin", pin)]
            words += ["--pin", "none"] * ({} in build.sampling)
        rebuild = shlex.join(["framekiln", "build", *words, *["--random-weights"] * manifest.random_weights])
        return cls(build.batches, build.sampling, extend_command(bundle, build.target.device), rebuild)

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
        return Error(
            f"{what}, and this bundle takes 1 to {max(self.batches)}. "
            f"To add a larger bucket, run: {self.extend} --batch {rows}"
        )


def extend_command(bundle: Bundle, device: str) -> str:
    if not bundle.repository:
        return shlex.join(["framekiln", "build", bundle.name, "-o", bundle.name, "--device", device])
    name, _, revision = bundle.name.partition("@")
    output = name.partition("/")[2]
    fetch = f"hf download {name}{f' --revision {revision}' * bool(revision)} --local-dir {output}-hub"
    return f"{fetch} && framekiln build {output}-hub -o {output} --device {device}"


def _findable(source: str, placeholder: str) -> str:
    """A manifest keeps a hub id whole, and of a folder only the name."""
    return source if "/" in source else placeholder
