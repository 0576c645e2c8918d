"""The build: read the checkpoint, compile its programs, write the bundle, and check it before it takes its name."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .. import __version__
from ..artifacts import controls
from ..artifacts.atomic import new_folder
from ..artifacts.bundle import WEIGHTS, Bundle, check_replaceable, describe_file, write_manifest
from ..artifacts.errors import Error, check_count, unknown
from ..artifacts.keys import artifact_key
from ..artifacts.manifest import FORMAT, Artifact, Check, DType, File, Manifest, Plan, Target
from ..artifacts.store import Store
from ..artifacts.target import resolve_device, this_machine
from ..recipes.draft import Options
from ..recipes.families import Prepared, prepare
from ..runtime.executor import Executor
from ..runtime.loader import compiled_executor
from ..runtime.tokenizer import open_tokenizer
from . import inductor
from .check_decoder import check_quantisation
from .eager import eager_executor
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
    batch: int | Iterable[int] | None = None,
    context: int | None = None,
    pin: Mapping[str, float] | None = None,
    quantize: str | None = None,
    only: str | None = None,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Build `model`, a hub id or a folder, into the bundle `output`. On any failure `output` stays as it was.

    The device defaults to a GPU if there is one, and the dtype to bfloat16 on a GPU and float32 on a CPU.
    `progress` is called with a line of text at each step.
    """
    report, output = progress or (lambda _: None), Path(output)
    for what, value, valid in (
        ("back end", backend, inductor.NAME),
        ("quantize", quantize, "int8"),
        ("only", only, "frame"),
    ):
        if value not in (None, valid):
            raise unknown(what, value, [valid])
    place = resolve_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    sizes = batch if isinstance(batch, Iterable) else [] if batch is None else [batch]
    batches = tuple(sorted({check_count("Each batch size", size, 1, 64) for size in sizes}))
    options = Options(
        dtype=_dtype(dtype, place),
        context=None if context is None else check_count("context", context, 2),
        codec=None if codec is None else os.fspath(codec),
        pinned=_pins(pin or {}),
        quantize="int8" if quantize else None,
        only_frame=only is not None,
    )
    check_replaceable(output)
    target, toolchain = this_machine(place), inductor.toolchain(place)

    report(f"Reading {os.fspath(model)}" + (" with random weights" if random_weights else ""))
    read = partial(prepare, os.fspath(model), random_weights=random_weights)
    prepared = read(options)
    source, plan, batches = prepared.source, prepared.plan, batches or prepared.batches
    if plan.unused:
        report(f"Leaving out {len(plan.unused)} tensors: {', '.join(_summary(plan.unused))}")
    artifacts = _artifacts(plan, batches, target, toolchain)
    with new_folder(output) as root:
        files = _write_files(prepared, root)
        with ThreadPoolExecutor(1) as writer:
            written = writer.submit(_write_weights, prepared.weights, root)
            _compile(plan, artifacts, place, root, report)
        files[WEIGHTS] = written.result()
        files |= {artifact.file: describe_file(root / artifact.file) for artifact in artifacts}
        overlapping = inductor.overlapping(place)
        manifest = Manifest(
            FORMAT, __version__, source, random_weights, target, batches, plan, artifacts, files, overlapping
        )
        write_manifest(root, manifest)
        report("Checking the compiled programs against the eager ones")
        compiled = compiled_executor(Bundle.open(root), place)
        checks = compare_with_eager(compiled, batches)
        if options.quantize:
            report("Measuring what int8 changes")
            checks += _against_exact(compiled, read(replace(options, quantize=None, codec="none")), batches[0])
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


def _summary(names: list[str]) -> list[str]:
    """Tensor names, with the many of a numbered layer as one pattern."""
    return list(dict.fromkeys(re.sub(r"\.\d+\..*", ".*", name) for name in names))


def _write_files(prepared: Prepared, root: Path) -> dict[str, File]:
    for name, content in prepared.files.items():
        (root / name).write_bytes(content)
    prompt = prepared.plan.prompt
    if prompt and prompt.tokenizer_file:  # refuse a bad one now, not after compiling
        open_tokenizer(prompt, root / prompt.tokenizer_file, prepared.plan.decoder.columns[0])
    return {name: describe_file(root / name) for name in prepared.files}


def _write_weights(weights: dict[str, torch.Tensor], root: Path) -> File:
    """Empties `weights`: the check reads them back from the bundle, and memory need not hold them twice."""
    try:
        save_file(weights, root / WEIGHTS)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    weights.clear()
    (root / WEIGHTS).chmod(root.stat().st_mode & 0o666)  # the library makes it readable by its owner alone
    return describe_file(root / WEIGHTS)


def _against_exact(compiled: Executor, exact: Prepared, batch: int) -> list[Check]:
    eager = eager_executor(exact.plan, compiled.device, lambda name: exact.weights.pop(name).to(compiled.device))
    with compiled.active():
        return check_quantisation(compiled, eager, batch)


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
