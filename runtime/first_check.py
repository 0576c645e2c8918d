"""Programs that have never run are held to their bundle's golden results at their first load, before they serve.

That happens in a process of its own. A kernel that faults spoils its process's CUDA context for good, and the checks'
code and memory then stay out of the one that serves. The result is kept in the store, since a bundle may be read-only.
"""

import hashlib
import logging
import subprocess

import msgspec
import torch

from .. import __version__
from ..artifacts.bundle import GOLDEN, WEIGHTS, Bundle
from ..artifacts.errors import Error, VerificationError
from ..artifacts.keys import Facts, artifact_key
from ..artifacts.manifest import Build, Check, Manifest
from ..artifacts.store import Store
from ..artifacts.target import describe, identify
from .processes import last_words, module_command

_LOGGER = logging.getLogger("framekiln")
_UNSTORED: dict[str, list[Check]] = {}  # results that the store would not take, by their keys


class Question(msgspec.Struct):
    """What the checking process reads. It answers with the checks, or with the message of an `Error`."""

    root: str
    manifest: Manifest
    build: Build
    device: str


def require_checked(bundle: Bundle, build: Build, device: torch.device) -> None:
    """Refuse an unchecked build, unless it passes its checks on this device now, or has on its like before."""
    if build.checked:
        return
    checks = _recall(bundle, build, device)
    if checks is None:
        _LOGGER.warning("Checking the programs of %s, which have not run on %s before.", bundle.name, identify(device))
        checks = _check_apart(bundle, build, device)
        remember(bundle, build, device, checks)
    failed = [str(check) for check in checks if not check.passed]
    if failed:
        raise VerificationError(
            f"The programs of {bundle.name} for {describe(build.target)} failed their first check here "
            f"({'; '.join(failed)}), so it does not load. Build it on this machine, and please report this. "
            "`framekiln verify` runs the checks again."
        )


def remember(bundle: Bundle, build: Build, device: torch.device, checks: list[Check]) -> None:
    """Keep what the checks of an unchecked build found, in place of any earlier result."""
    facts = _facts(bundle, build, device)
    key = artifact_key(facts)
    store = Store.default()
    try:
        store.remove(key)
        store.put("(first check)", facts, msgspec.json.encode(checks))
        _UNSTORED.pop(key, None)
    except Error as error:
        _UNSTORED[key] = checks
        _LOGGER.warning(
            "The result is not kept, so each start will check again. %s FRAMEKILN_CACHE chooses the folder, and "
            "`framekiln verify --record` keeps it in the bundle.",
            error,
        )


def _recall(bundle: Bundle, build: Build, device: torch.device) -> list[Check] | None:
    key = artifact_key(_facts(bundle, build, device))
    if key in _UNSTORED:
        return _UNSTORED[key]
    content = Store.default().get(key)
    return None if content is None else msgspec.json.decode(content, type=list[Check])


def _facts(bundle: Bundle, build: Build, device: torch.device) -> Facts:
    """All that a result rests on. The bundle's other builds and its path are no part of it."""
    files = [bundle.manifest.files.get(name) for name in _files(build)]
    digest = hashlib.sha256(msgspec.json.encode((bundle.manifest.plan, build, files))).hexdigest()
    return {"bundle": digest, "device": identify(device), "torch": str(torch.__version__), "framekiln": __version__}


def _files(build: Build) -> list[str]:
    return [WEIGHTS, GOLDEN, *sorted(build.files)]


def _check_apart(bundle: Bundle, build: Build, device: torch.device) -> list[Check]:
    """Refuses if the checks cannot be run to their end, which is not remembered: the GPU may only have been full."""
    for name in _files(build):
        bundle.file(name, quick=True)  # fetches it from the hub
    question = msgspec.json.encode(Question(str(bundle.root), bundle.manifest, build, str(device)))
    command, environment = module_command("aot.checks.first_load")
    answer: list[Check] | str
    try:
        done = subprocess.run(command, input=question, capture_output=True, env=environment)
        if done.returncode:
            answer = last_words(done.stderr, done.returncode)
        else:
            answer = msgspec.json.decode(done.stdout, type=list[Check] | str)
    except (OSError, msgspec.DecodeError) as error:
        answer = f"cannot run {command[0]!r} as Python: {error}"
    if isinstance(answer, str):
        raise Error(
            f"The programs of {bundle.name} have never run, and their first check did not finish "
            f"({answer.rstrip('.')}), so it does not load. `framekiln verify` runs the checks by itself."
        )
    return answer
