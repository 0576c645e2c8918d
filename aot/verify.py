"""A bundle checked on the machine that is to run it."""

import gc

import msgspec
import torch

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, VerificationError
from ..artifacts.manifest import Build, Check, Plan
from ..runtime.execution.loader import choose_build, compiled_executor
from ..runtime.model import Model, load
from .checks.golden import Golden
from .eager import eager_model
from .matching import compare_stored, read_like
from .order import Device, Location

_REQUEST = "request from text"
_TEXT = "Hello."
_STEPS = 2
_AMPLE_CONTEXT = 256  # rows that hold any family's prompt for that text


def verify(
    bundle: Location, device: Device | None = None, *, against: Location | None = None, codec: Location | None = None
) -> list[Check]:
    """Check every file's checksum, replay the golden inputs here, and run one request. Each result has `.passed`.

    With `against`, a checkpoint, the weights, the prompt and the outputs are also compared with that model's. Its
    codec is the bundle's own, unless `codec` names another.
    """
    if codec is not None and against is None:
        raise Error("--codec names the codec of the model given with --against. Give both, or neither.")
    opened = Bundle.open(bundle)
    opened.check_files()
    build, place = choose_build(opened, device)
    checks = _replay(opened, build, place, against, codec)
    if opened.manifest.plan.prompt is not None:
        gc.collect()  # so that the device never holds the weights twice
        checks.append(_check_request(bundle, opened.manifest.plan, place))
    return checks


def _replay(
    opened: Bundle, build: Build, place: torch.device, against: Location | None, codec: Location | None
) -> list[Check]:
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


def _check_request(bundle: Location, plan: Plan, place: torch.device) -> Check:
    """Use the bundle as its users will. The golden inputs are ids, so they never reach the tokenizer or the prompt."""
    bound: float | None = 0.0
    try:
        model = load(bundle, place, slots=2)
        if plan.decoder.context < _AMPLE_CONTEXT:  # such a bundle may be meant for prompt rows only
            bound = None
        _run_request(model, plan)
    except Error as error:
        return Check(_REQUEST, f"failures ({error})", 1.0, bound)
    except Exception as error:  # such as from a library whose interface has changed
        return Check(_REQUEST, f"failures ({error!r})", 1.0, 0.0)
    return Check(_REQUEST, "failures", 0.0, 0.0)


def _run_request(model: Model, plan: Plan) -> None:
    """It gives no sampling settings, since a bundle may have them pinned."""
    if not plan.decoder.frames:
        model.generate(_TEXT, seed=0, max_tokens=_STEPS)
        return
    settings = {"seed": 0, "min_frames": _STEPS, "max_frames": _STEPS}
    if plan.decoder.masked:
        settings |= {"steps": _STEPS, "postprocess": False}
    if plan.codec is None:
        model.generate(_TEXT, **settings)
        return
    (audio,) = model.speak(_TEXT, None, None, n=1, **settings)
    if not audio.waveform.numel() or not audio.waveform.isfinite().all():
        raise Error("The audio is empty or not finite.")


def describe(check: Check) -> str:
    found = "not finite" if check.error is None else f"{check.error:.3g}"
    return f"{check.name}: {check.measure} {found}, bound {check.bound}"


def require_passed(checks: list[Check], outcome: str) -> None:
    failed = [check for check in checks if not check.passed]
    if failed:
        found = "; ".join(map(describe, failed))
        if all(check.name == _REQUEST for check in failed):
            raise VerificationError(f"The programs are sound, but a request fails here ({found}). {outcome}")
        raise VerificationError(f"The compiled programs disagree with the eager model ({found}). {outcome}")
