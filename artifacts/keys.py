"""An artifact's key: a hash of everything that changes its code, and of nothing else."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from .manifest import Artifact, Build, Plan, Program, Target, spell_pins

Facts = dict[str, str]


def key_facts(
    program: Program, batch: int | None, pinned: Mapping[str, float], target: Target, toolchain: Mapping[str, str]
) -> Facts:
    """What a key is the hash of, under names that can tell a user why two keys differ."""
    # Inputs are passed by position, so their order counts.
    shapes = ([(name, spec.shape) for name, spec in program.inputs.items()], program.dimensions)
    return {
        "definition": f"{program.kind} {_digest((program.config, program.outputs, program.writes))[:32]}",
        "shapes": _digest(shapes)[:32],
        "dtypes": _digest([spec.dtype for spec in program.inputs.values()])[:32],
        "batch": str(batch or "any"),
        "pinned": ", ".join(sorted(spell_pins(pinned))) or "nothing",
        **{
            name.replace("_", " "): value if isinstance(value, str) else " ".join(value)
            for name, value in msgspec.structs.asdict(target).items()
            if value
        },
        **toolchain,
    }


def facts_of(plan: Plan, build: Build, artifact: Artifact) -> Facts:
    toolchain = build.toolchains[artifact.backend] | {"sources": artifact.sources}
    return key_facts(plan.programs[artifact.program], artifact.batch, artifact.pinned, build.target, toolchain)


def artifact_key(facts: Facts) -> str:
    return _digest(facts)


def differences(old: Facts, new: Facts) -> list[str]:
    """A phrase for each fact that differs. Hashes and long lists would say nothing, so they are only named."""
    phrases = []
    for name in old | new:
        before = old.get(name, "none")
        after = new.get(name, "none")
        if before != after:
            phrases.append(f"{name} {before} -> {after}" if max(len(before), len(after)) < 32 else name)
    return phrases


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
