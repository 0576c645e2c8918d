"""A codec that streams, run on fixed inputs."""

import torch

from ...artifacts.manifest import Codec, Plan
from ...runtime.codecs.causal import CausalCodec, Span
from ...runtime.execution.executor import Executor
from ...runtime.execution.state import State
from .measures import Tensors


def codec_inputs(plan: Plan, spec: Codec) -> Tensors:
    """The codes go past every attention window. Each round of the quantiser has its own input, so a near tie is one."""
    generator = torch.Generator().manual_seed(0)
    frames = 2 * spec.max_chunk - 1
    codes = torch.randint(spec.codebook_size, (spec.window + frames + 1, spec.codebooks), generator=generator)
    if not spec.encodes:
        return {"codec.codes": codes}
    samples = frames * spec.hop
    if spec.pads_clips:
        samples -= 2 * spec.hop // 3
    inputs = {
        "codec.codes": codes,
        "codec.clip": 0.1 * torch.randn((spec.channels, samples), generator=generator),
    }
    for k in range(spec.codebooks):
        call = plan.routines[f"codec.quantize.{k}"][0]
        width = call.width or int(plan.programs[call.program].inputs["x"].shape[1])
        inputs[f"codec.x.{k}"] = torch.randn((frames, width), generator=generator)
    return inputs


def codec_outputs(executor: Executor, spec: Codec, inputs: Tensors) -> Tensors:
    """Compiled programs decode in pieces of every size, beside another stream if they can. Eager ones take chunks."""
    plan = executor.plan
    device = executor.device
    codes = inputs["codec.codes"]
    codec = CausalCodec(executor, spec, State(plan, 2, device), executor.graphs(executor.compiled))
    piece = 2 * spec.max_chunk - 1 if executor.compiled else len(codes)
    pieces = []
    for index, own in enumerate(codes.split(piece)):
        beside = [Span(0, 3 * index, codes[-3:])] if codec.mixes else []
        pieces.append(codec.decode_many([*beside, Span(1, index * piece, own)])[-1])
    outputs = {"codec.audio": torch.cat(pieces, dim=1).T.reshape(len(codes), -1)}
    if not spec.encodes or "codec.clip" not in inputs:  # the inputs may be those of another bundle
        return outputs
    embedding = codec.embed(inputs["codec.clip"])
    if embedding is not None:
        outputs["codec.embedding"] = embedding[None]
    rounds = [
        executor.routine(f"codec.quantize.{k}", State(plan, 1, device))(x=inputs[f"codec.x.{k}"].to(device, copy=True))
        for k in range(spec.codebooks)
    ]
    return outputs | {
        "codec.latents": torch.cat(list(codec.latents(inputs["codec.clip"]))).cpu(),
        "codec.chosen": torch.stack([values["code"] for values in rounds]).cpu(),
        "codec.residuals": torch.stack([values["x"] for values in rounds]).cpu(),
    }
