"""A bundle's compiled programs checked against their eager definitions."""

import os
from collections.abc import Iterable

import torch

from ..artifacts.bundle import Bundle
from ..artifacts.errors import VerificationError
from ..artifacts.manifest import Check
from ..runtime.executor import Executor
from ..runtime.loader import compiled_executor
from .check_codec import check_codec
from .check_decoder import check_decoder, check_replay
from .eager import eager_executor


def verify(bundle: str | os.PathLike[str], device: str | torch.device | None = None) -> list[Check]:
    """Check every file's checksum, then compare the programs with eager ones here. Each result has `.passed`."""
    opened = Bundle.open(bundle)
    for name in opened.manifest.files:
        opened.file(name)
    return compare_with_eager(compiled_executor(opened, device), opened.manifest.batches)


def compare_with_eager(compiled: Executor, batches: Iterable[int]) -> list[Check]:
    eager, checks = eager_executor(compiled.plan, compiled.device, compiled.weight), []
    with compiled.active():
        for batch in batches:
            checks += check_decoder(compiled, eager, batch)
            if compiled.device.type == "cuda":
                checks.append(check_replay(compiled, batch))
        if codec := compiled.plan.codec:
            checks += check_codec(compiled, eager, codec)
    return checks


def require_passed(checks: list[Check], outcome: str) -> None:
    if failed := [check for check in checks if not check.passed]:
        found = "; ".join(
            f"{check.name}: {check.measure} {'not finite' if check.error is None else f'{check.error:.3g}'}, "
            f"bound {check.bound}"
            for check in failed
        )
        raise VerificationError(
            f"The compiled programs disagree with the eager ones ({found}). {outcome} "
            "If the dtype is float16, try bfloat16 or float32; otherwise please report this."
        )
