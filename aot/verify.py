"""A bundle checked on the machine that is to run it."""

import gc
from typing import Any

import msgspec
import torch

from ..artifacts.bundle import Bundle, write_manifest
from ..artifacts.errors import Error, VerificationError
from ..artifacts.manifest import FORMAT, Build, Check, Plan
from ..recipes.families import Prepared
from ..runtime.execution.loader import choose_build, compiled_executor
from ..runtime.first_check import remember
from ..runtime.model import Model, load
from .checks.golden import Golden
from .eager import eager_model
from .matching import compare_stored, read_like
from .order import Adapters, Device, Location

_REQUEST = "request from text"
_TEXT = "Hello."
_STEPS = 2
_AMPLE_CONTEXT = 256  # rows that hold any family's prompt for that text


def verify(
    bundle: Location,
    device: Device | None = None,
    *,
    against: Location | None = None,
    codec: Location | None = None,
    adapter: Adapters | None = None,
    weights: Location | None = None,
    recipe: Location | None = None,
    expect: str | None = None,
    record: bool = False,
) -> list[Check]:
    """Check every file's checksum, replay the golden inputs here, and run one request. Each result has `.passed`.

    With `against`, a checkpoint, the weights, the prompt and the outputs are also compared with that model's, which
    takes the `adapter`, `weights` and `recipe` of `build`. Its codec is the bundle's own, unless `codec` names another.
    With `record`, programs that were unchecked and pass are marked as checked in the bundle's manifest.
    """
    parts: dict[str, Any] = {"codec": codec, "adapter": adapter or None, "weights": weights, "recipe": recipe}
    given = [name for name, value in parts.items() if value is not None]
    if given and against is None:
        raise Error(f"--{given[0]} names the {given[0]} of the model given with --against. Give both, or neither.")
    opened = Bundle.open(bundle, expect)
    if record and opened.repository:
        raise Error(f"--record writes into the bundle, and {opened.name} is on the hub. Download it to a folder first.")
    opened.check_files()
    build, place = choose_build(opened, device)
    own, compared = _replay(opened, build, place, None if against is None else read_like(opened, against, **parts))
    checks = own + compared
    if not build.checked:
        remember(opened, build, place, own)
        if not all(check.passed for check in own):  # it would not load for the request
            return checks
    if opened.manifest.plan.prompt is not None:
        gc.collect()  # so that the device never holds the weights twice
        checks.append(_check_request(bundle, opened, place))
    if record and not build.checked and all(check.passed for check in checks):
        _record(opened, build, own)
    return checks


def _record(opened: Bundle, build: Build, checks: list[Check]) -> None:
    """The manifest is read again, since another machine may have recorded its own target meanwhile."""
    manifest = Bundle.open(opened.root).manifest
    if manifest.files != opened.manifest.files:
        raise Error(f"{opened.name} was replaced while it was checked, so nothing is recorded. Run this again.")
    passed = msgspec.structs.replace(build, verification=checks + build.verification)
    builds = [passed if other == build else other for other in manifest.builds]
    write_manifest(opened.root, msgspec.structs.replace(manifest, format=FORMAT, builds=builds))


def _replay(
    opened: Bundle, build: Build, place: torch.device, prepared: Prepared | None
) -> tuple[list[Check], list[Check]]:
    """The checks against the golden results, and those against the `prepared` model."""
    golden = Golden.read(opened)
    eager = None
    compared = []
    if prepared is not None:  # the eager model comes and goes first, so that the device never holds two
        compared = compare_stored(opened, prepared)
        eager = Golden.record(eager_model(prepared, place), golden.inputs)
    compiled = compiled_executor(opened, build, place, checking=True)
    if eager:
        compared += [check for check in eager.replay(compiled) if not check.name.startswith(("sampler", "graph"))]
    renamed = [msgspec.structs.replace(check, name=f"{check.name} against the model") for check in compared]
    return golden.replay(compiled), renamed


def _check_request(bundle: Location, opened: Bundle, place: torch.device) -> Check:
    """Use the bundle as its users will. The golden inputs are ids, so they never reach the tokenizer or the prompt."""
    plan = opened.manifest.plan
    bound: float | None = 0.0
    try:
        model = load(bundle, place, slots=2, expect=opened.expected)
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


def require_passed(checks: list[Check], outcome: str) -> None:
    failed = [check for check in checks if not check.passed]
    if failed:
        found = "; ".join(map(str, failed))
        if all(check.name == _REQUEST for check in failed):
            raise VerificationError(f"The programs are sound, but a request fails here ({found}). {outcome}")
        raise VerificationError(f"The compiled programs disagree with the eager model ({found}). {outcome}")
