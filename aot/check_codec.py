"""A compiled codec against the eager one."""

import torch

from ..artifacts.manifest import Check, Codec
from ..runtime.codec import CodecRunner
from ..runtime.executor import Executor, State
from .measures import BOUNDS, relative, worst


def check_codec(compiled: Executor, eager: Executor, spec: Codec) -> list[Check]:
    """Decoding goes past every attention window, in pieces of all sizes on the compiled side."""
    plan, device, generator = compiled.plan, compiled.device, torch.Generator().manual_seed(0)
    fast = CodecRunner(compiled, spec, State(plan, 2, device), compiled.graphs())
    plain = CodecRunner(eager, spec, State(plan, 2, device), eager.graphs(False))
    codes = torch.randint(spec.codebook_size, (spec.window + 2 * spec.max_chunk, spec.codebooks), generator=generator)
    uneven = 2 * spec.max_chunk - 1
    streamed = torch.cat([fast.decode(1, at, codes[at : at + uneven]) for at in range(0, len(codes), uneven)], dim=1)
    whole = plain.decode(0, 0, codes)
    audio = relative(*(waveform.T.reshape(len(codes), -1) for waveform in (streamed, whole)))

    clip = 0.1 * torch.randn((spec.channels, uneven * spec.hop), generator=generator)
    found, x = (torch.cat(list(runner.latents(clip))) for runner in (fast, plain))
    latents, agreed = relative(found, x), []
    for k in range(spec.codebooks):  # each round starts from the eager residual, so that a near tie costs one code
        got, wanted = (side.routine(f"codec.quantize.{k}", State(plan, 1, device))(x=x) for side in (compiled, eager))
        x = wanted["x"]
        agreed.append((got["code"] == wanted["code"]).cpu() & (relative(got["x"], x) <= BOUNDS["float32"]))
    return [
        worst("codec audio", [audio], BOUNDS["float32"]),
        worst("codec latents", [latents], BOUNDS["float32"]),
        Check("codec codes", "share that differ", 1 - torch.cat(agreed).double().mean().item(), 0.02),
    ]
