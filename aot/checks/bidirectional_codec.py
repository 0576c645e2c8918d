"""A codec that looks both ways, run on fixed inputs."""

import torch

from ...artifacts.manifest import Codec, Plan
from ...runtime.codecs.bidirectional import BidirectionalCodec
from ...runtime.execution.executor import Executor
from .measures import Tensors


def codec_inputs(plan: Plan, spec: Codec) -> Tensors:
    """The codes take two windows, the second of which does not fill its bucket."""
    generator = torch.Generator().manual_seed(0)
    frames = 15
    assert spec.encoder is not None
    inputs = {
        "codec.codes": torch.randint(spec.codebook_size, (spec.max_chunk + 3, spec.codebooks), generator=generator),
        "codec.clip": 0.1 * torch.randn((spec.channels, frames * spec.hop), generator=generator),
    }
    rounds = range(spec.codebooks)
    return inputs | {f"codec.x.{k}": torch.randn((frames, spec.encoder.width), generator=generator) for k in rounds}


def codec_outputs(executor: Executor, spec: Codec, inputs: Tensors) -> Tensors:
    codec = BidirectionalCodec(executor, spec, executor.graphs(executor.compiled))
    codes = inputs["codec.codes"]
    with codec.encoder() as encoder:
        rounds = [encoder.quantize(k, inputs[f"codec.x.{k}"].to(executor.device)) for k in range(spec.codebooks)]
        chosen, residuals = (torch.stack(part).cpu() for part in zip(*rounds, strict=True))
        latents = encoder.latents(inputs["codec.clip"][0]).cpu()
    audio = codec.decode(codes).view(len(codes), -1)
    return {"codec.audio": audio, "codec.latents": latents, "codec.chosen": chosen, "codec.residuals": residuals}
