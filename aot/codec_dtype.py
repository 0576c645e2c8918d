"""`--codec-dtype`: what half precision costs on a codec's own weights, and whether a build takes it."""

import math
from dataclasses import replace
from typing import cast

import torch
from msgspec import structs

from ..artifacts.errors import Error
from ..artifacts.manifest import DType
from ..recipes.codecs.halving import can_halve, halved
from ..recipes.families import Prepared
from .backends.compiling import Progress
from .checks.causal_codec import codec_inputs, codec_outputs
from .checks.measures import Tensors
from .eager import eager_executor

AUTO = "auto"
LEAST_DB = 40.0
_TRIED: DType = "float16"  # it has three bits more than bfloat16, which is 18 dB
_EXACT_DB = 150.0  # stands for no difference at all


def presumed(prepared: Prepared, choice: str) -> Prepared:
    """The model with its codec in the dtype chosen, with nothing measured. `auto` presumes half precision."""
    if choice == "float32" or (choice == AUTO and not can_halve(prepared.plan)):
        return prepared
    if not can_halve(prepared.plan):
        what = "no codec" if prepared.plan.codec is None else "a codec that runs in float32 only"
        raise Error(f"This build of {prepared.source} has {what}, and so no use for --codec-dtype. Leave it out.")
    plan, weights = halved(prepared.plan, prepared.weights, _TRIED if choice == AUTO else cast(DType, choice))
    return replace(prepared, plan=plan, weights=weights)


def measured(prepared: Prepared, choice: str, device: torch.device, report: Progress) -> Prepared:
    """The model with its codec in the dtype chosen, and in the plan what half precision measured against float32."""
    half = presumed(prepared, choice)
    if half is prepared:
        if choice == AUTO and prepared.plan.codec:
            report("Keeping the codec in float32: it has no half-precision form")
        return prepared
    assert half.plan.codec is not None
    dtype = half.plan.codec.dtype
    ratio = _signal_to_noise(_outputs(half, device), _outputs(prepared, device))
    found = f"in {dtype} it {'overflows' if ratio is None else f'is within {ratio} dB of float32'}"
    if ratio is not None and ratio >= LEAST_DB:
        report(f"The codec runs in half precision: {found}")
        return _noted(half, ratio)
    if choice == AUTO:
        report(f"Keeping the codec in float32: {found}, and half precision needs {LEAST_DB:g} dB")
        return _noted(prepared, ratio)
    if ratio is None:
        raise Error(f"The codec cannot run as asked: {found}. Build with --codec-dtype bfloat16 or float32.")
    report(f"warning: the codec may sound worse: {found}, and --codec-dtype auto asks for {LEAST_DB:g} dB.")
    return _noted(half, ratio)


def _outputs(prepared: Prepared, device: torch.device) -> Tensors:
    plan = prepared.plan
    assert plan.codec is not None
    executor = eager_executor(plan, device, lambda name: prepared.weights[name].to(device))
    with executor.active():
        outputs = codec_outputs(executor, plan.codec, codec_inputs(plan, plan.codec))
    executor.loaded.clear()
    executor.empty_cache()
    return outputs


def _signal_to_noise(found: Tensors, exact: Tensors) -> float | None:
    """In dB, of the decoder's samples or the encoder's latents, whichever is worse. None if they are not finite."""
    ratios = [_EXACT_DB]
    for name in exact.keys() & {"codec.audio", "codec.latents"}:
        signal = exact[name].double().norm().item()
        noise = (found[name].double() - exact[name].double()).norm().item()
        if not math.isfinite(noise):
            return None
        if noise and signal:
            ratios.append(20 * math.log10(signal / noise))
    return math.floor(10 * min(ratios)) / 10


def _noted(prepared: Prepared, ratio: float | None) -> Prepared:
    assert prepared.plan.codec is not None
    codec = structs.replace(prepared.plan.codec, half_precision_db=ratio)
    return replace(prepared, plan=structs.replace(prepared.plan, codec=codec))
