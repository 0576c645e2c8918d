"""What one bundle could serve and another cannot. The manifests tell, so it holds for targets that are not here."""

from collections.abc import Iterable, Iterator

from ...artifacts.errors import unknown
from ...artifacts.manifest import Build, Manifest, Pins, Target, spell_pins
from ...artifacts.target import ANY_CPU, describe, series
from .results import Loss

LOSSES = ("bucket", "variant", "context", "target", "speaker", "cloning")


def check_allowed(given: str | Iterable[str]) -> set[str]:
    """The kinds of loss that a user named, one by one or with commas."""
    names = [given] if isinstance(given, str) else given
    kinds = {part.strip().lower() for name in names for part in str(name).split(",")}
    for kind in sorted(kinds - set(LOSSES)):
        raise unknown("kind of loss", kind, LOSSES)
    return kinds


def losses(before: Manifest, after: Manifest) -> list[Loss]:
    found = []
    old = before.plan.decoder
    new = after.plan.decoder
    if new.context < old.context:
        found.append(Loss("context", f"{old.context} rows became {new.context}"))
    found += [Loss("speaker", name) for name in old.speakers if name not in new.speakers]
    if before.plan.codec and after.plan.codec and before.plan.codec.encodes and not after.plan.codec.encodes:
        found.append(Loss("cloning", "the codec has no encoder"))
    for build in before.builds:
        heirs = _heirs(build, before, after)
        if heirs:
            of_each = [list(_lost_variants(build, heir)) for heir in heirs]
            found.extend(sorted(of_each, key=len)[0])
        else:
            found.append(Loss("target", _lost_target(build.target, after)))
    return list(dict.fromkeys(found))


def _heirs(build: Build, before: Manifest, after: Manifest) -> list[Build]:
    """The builds that run wherever this one did. Moving on to another torch loses nothing, but dropping one does."""
    ours = build.target
    known = {series(other.target.torch) for other in before.builds if _hardware(other.target) == _hardware(ours)}
    stale = known - {series(ours.torch)}
    return [heir for heir in after.builds if _covers(heir.target, ours) and series(heir.target.torch) not in stale]


def _hardware(target: Target) -> tuple[str | None, ...]:
    return target.device, target.system, target.machine, target.gpu_arch


def _covers(new: Target, old: Target) -> bool:
    if new == ANY_CPU:
        return old.device == "cpu"
    return _hardware(new) == _hardware(old) and set(new.cpu_features) <= set(old.cpu_features)


def _lost_target(target: Target, after: Manifest) -> str:
    for build in after.builds:
        added = sorted(set(build.target.cpu_features) - set(target.cpu_features))
        if added and _hardware(build.target) == _hardware(target):
            return f"{describe(target)}, without {', '.join(added)}"
    return describe(target)


def _lost_variants(old: Build, new: Build) -> Iterator[Loss]:
    """Those that are gone, unless a new one takes their requests: a bucket up to twice the size, or fewer pins."""
    place = old.target.gpu_arch or "cpu"
    added_sizes = set(new.batches) - set(old.batches)
    for size in old.batches:
        if size not in new.batches and not any(size < added <= 2 * size for added in added_sizes):
            yield Loss("bucket", f"batch {size} on {place}")
    added_pins = [pins for pins in new.sampling if pins not in old.sampling]
    for pins in old.sampling:
        if pins not in new.sampling and not any(added.items() <= pins.items() for added in added_pins):
            yield Loss("variant", f"{_spelt(pins)} on {place}")


def _spelt(pins: Pins) -> str:
    return ", ".join(spell_pins(pins)) or "any sampling"
