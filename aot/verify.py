"""A bundle checked on the machine that is to run it."""

import msgspec

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, VerificationError
from ..artifacts.manifest import Check
from ..runtime.execution.loader import choose_build, compiled_executor
from .checks.golden import Golden
from .eager import eager_model
from .matching import compare_stored, read_like
from .order import Device, Location


def verify(
    bundle: Location, device: Device | None = None, *, against: Location | None = None, codec: Location | None = None
) -> list[Check]:
    """Check every file's checksum, and replay the golden inputs here. Each result has `.passed`.

    With `against`, a checkpoint, the weights, the prompt and the outputs are also compared with that model's. Its
    codec is the bundle's own, unless `codec` names another.
    """
    if codec is not None and against is None:
        raise Error("--codec names the codec of the model given with --against. Give both, or neither.")
    opened = Bundle.open(bundle)
    opened.check_files()
    build, place = choose_build(opened, device)
    golden = Golden.read(opened)
    eager = None
    compared = []
    if against is not None:  # the eager model comes and goes first, so that the device never holds two
        prepared = read_like(opened, against, codec)
        compared = compare_stored(opened, prepared)
        eager = Golden.record(eager_model(prepared, place), golden.inputs)
    compiled = compiled_executor(opened, build, place)
    if eager:
        compared += [check for check in eager.replay(compiled) if not check.name.startswith(("sampler", "graph"))]
    renamed = [msgspec.structs.replace(check, name=f"{check.name} against the model") for check in compared]
    return golden.replay(compiled) + renamed


def describe(check: Check) -> str:
    found = "not finite" if check.error is None else f"{check.error:.3g}"
    return f"{check.name}: {check.measure} {found}, bound {check.bound}"


def require_passed(checks: list[Check], outcome: str) -> None:
    failed = [check for check in checks if not check.passed]
    if failed:
        found = "; ".join(map(describe, failed))
        raise VerificationError(f"The compiled programs disagree with the eager model ({found}). {outcome}")
