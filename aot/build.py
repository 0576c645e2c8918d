"""The build: read the checkpoint, compile its programs, write the bundle, and check it before it takes its name."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import cast

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .. import __version__
from ..artifacts import controls
from ..artifacts.atomic import new_folder
from ..artifacts.bundle import WEIGHTS, Bundle, check_replaceable, list_files, write_manifest
from ..artifacts.errors import Error, check_count, unknown
from ..artifacts.keys import artifact_key
from ..artifacts.manifest import FORMAT, Artifact, DType, Manifest, Plan, Target
from ..artifacts.store import Store
from ..artifacts.target import resolve_device, this_machine
from ..recipes.draft import Options
from ..recipes.families import Prepared, prepare
from ..runtime.tokenizer import open_tokenizer
from . import inductor
from .pool import compile_all
from .verify import compare_with_eager, require_passed
from .worker import Job

Progress = Callable[[str], None]
_DTYPES = ("float32", "bfloat16", "float16")


def build(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    codec: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str = inductor.NAME,
    batch: int | Iterable[int] = 1,
    context: int | None = None,
    pin: Mapping[str, float] | None = None,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Build `model`, a hub id or a folder, into the bundle `output`. On any failure `output` stays as it was.

    The device defaults to a GPU if there is one, and the dtype to bfloat16 on a GPU and float32 on a CPU.
    `progress` is called with a line of text at each step.
    """
    report, output = progress or (lambda _: None), Path(output)
    if backend != inductor.NAME:
        raise unknown("back end", backend, [inductor.NAME])
    place = resolve_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    sizes = batch if isinstance(batch, Iterable) else [batch]
    batches = tuple(sorted({check_count("Each batch size", size, 1, 64) for size in sizes})) or (1,)
    options = Options(
        dtype=_dtype(dtype, place),
        context=None if context is None else check_count("context", context, 2),
        codec=None if codec is None else os.fspath(codec),
        pinned=_pins(pin or {}),
    )
    check_replaceable(output)
    target, toolchain = this_machine(place), inductor.toolchain(place)

    report(f"Reading {os.fspath(model)}" + (" with random weights" if random_weights else ""))
    prepared = prepare(os.fspath(model), options, random_weights=random_weights)
    source, plan = prepared.source, prepared.plan
    artifacts = _artifacts(plan, batches, target, toolchain)
    with new_folder(output) as root:
        _write_data(prepared, root)
        del prepared  # the check reads the weights back from the bundle
        _compile(plan, artifacts, place, root, report)
        files = list_files(root)
        manifest = Manifest(FORMAT, __version__, source, random_weights, target, batches, plan, artifacts, files)
        write_manifest(root, manifest)
        report("Checking the compiled programs against the eager ones")
        checks = compare_with_eager(Bundle.open(root), place)
        require_passed(checks, "No bundle was written.")
        write_manifest(root, msgspec.structs.replace(manifest, verification=checks))
        check_replaceable(output)  # minutes have passed
    return output


def _dtype(dtype: str | torch.dtype | None, device: torch.device) -> DType:
    name = str(dtype or ("bfloat16" if device.type == "cuda" else "float32")).removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    return cast(DType, name)


def _pins(pin: Mapping[str, float]) -> dict[str, float]:
    valid = (*controls.SETTINGS, *controls.STOP_SETTINGS)
    if stray := [name for name in pin if name not in valid]:
        raise unknown("setting to pin:", stray[0], valid)
    return {name: controls.check_setting(name, value) for name, value in pin.items()}


def _artifacts(plan: Plan, batches: tuple[int, ...], target: Target, toolchain: dict[str, str]) -> list[Artifact]:
    artifacts = []
    for name, program in plan.programs.items():
        for batch in batches if program.batched else (None,):
            key = artifact_key(program, batch, target, toolchain)
            artifacts.append(Artifact(name, batch, inductor.NAME, key, f"programs/{name}-{key[:16]}{inductor.SUFFIX}"))
    return artifacts


def _write_data(prepared: Prepared, root: Path) -> None:
    for name, content in prepared.files.items():
        (root / name).write_bytes(content)
    if file := prepared.plan.prompt.tokenizer_file:
        open_tokenizer(prepared.plan, root / file)  # refuse a bad one now, not after compiling
    try:
        save_file(prepared.weights, root / WEIGHTS)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    (root / WEIGHTS).chmod(root.stat().st_mode & 0o666)  # the library makes it readable by its owner alone


def _compile(plan: Plan, artifacts: list[Artifact], device: torch.device, root: Path, report: Progress) -> None:
    """Put every artifact's file under `root`, from the store or by compiling."""
    store, missing = Store.default(), {}
    (root / "programs").mkdir()
    for artifact in artifacts:
        if stored := store.get(artifact.key):
            shutil.copyfile(stored, root / artifact.file)
        else:
            missing[artifact.program + (f" (batch {artifact.batch})" if artifact.batch else "")] = artifact
    report(f"Compiling {len(missing)} programs; {len(artifacts) - len(missing)} more are in the store")
    jobs = {
        name: Job(plan.programs[artifact.program], artifact.batch, str(device), str(root / artifact.file))
        for name, artifact in missing.items()
    }
    started = time.monotonic()
    with closing(compile_all(jobs, device.type)) as finished:
        for count, name in enumerate(finished, start=1):
            report(f"Compiled {count}/{len(jobs)}: {name}, after {time.monotonic() - started:.0f} s")
            try:
                store.put(missing[name].key, root / missing[name].file)
            except Error as error:
                report(f"Not kept for later builds. {error} FRAMEKILN_CACHE chooses the folder.")
