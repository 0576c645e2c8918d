"""The MOSS audio tokenizer: windowed causal transformers around a residual quantiser.

Everything between two transformers is linear (an output projection, patch reshapes, an input projection), so it is
folded into one matrix, and the runtime only ever views rows at a new width. Stages of one width then share a
compiled block, and one compiled projection serves all the joints.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Call, Codec
from ..checkpoint import Checkpoint
from ..draft import Draft, floats
from ..layers import Depth, Positive, Size, check_heads, layer_norm, pairs_to_halves, rope_frequencies
from ..programs import Quantize, WindowBlock
from ..stacks import embedding
from .calls import LONGEST_RING, TOKENS, WIDEST, Window, fingerprint, project, window_blocks
from .needs import Needs

MODEL_TYPES = ("moss-audio-tokenizer", "speech_tokenizer")


class _Patch(msgspec.Struct, tag_field="module_type", tag="PatchedPretransform"):
    patch_size: Size


class _Stage(msgspec.Struct, tag_field="module_type", tag="Transformer"):
    input_dimension: Size
    d_model: Size
    output_dimension: Size
    num_heads: Size
    num_layers: Depth
    dim_feedforward: Size
    causal: bool
    layer_scale: float  # only an initial value, but without one a stage has no scale tensors
    norm: Literal["layer_norm"]
    positional_embedding: Literal["rope"]
    gating: Literal["none"]
    max_period: Positive = 10000.0
    context_duration: Positive | None = None


class _Quantizer(msgspec.Struct):
    input_dim: Size
    rvq_dim: Size
    output_dim: Size
    codebook_dim: Size
    codebook_size: Size
    num_quantizers: Size
    quantizer_type: Literal["rlfq"] = "rlfq"


class _Config(msgspec.Struct):
    sampling_rate: Size
    downsample_rate: Size
    encoder_kwargs: list[_Patch | _Stage]
    decoder_kwargs: list[_Patch | _Stage]
    quantizer_kwargs: _Quantizer
    causal_transformer_context_duration: Positive = 10.0
    number_channels: Size = 1
    enable_channel_interleave: bool = True

    @property
    def max_chunk(self) -> int:
        """Frames a call. A deep codec's call costs much the same at any length, so it takes more at once."""
        layers = sum(stage.num_layers for stage in self.decoder_kwargs if isinstance(stage, _Stage))
        return 16 if layers > 24 else 8


@dataclass
class _Joint:
    """The linear steps since the last transformer. `group` rows of `width` go in together."""

    width: int
    group: int = 1
    steps: list[Callable[[Tensor], Tensor]] = field(default_factory=list)

    def patch(self, size: int, *, merge: bool) -> None:
        """Merging maps [T, n] to [T / size, n * size] with the sub-step as the fast index; splitting undoes it."""
        if merge:
            self.group *= size
            self.steps.append(lambda x: x.unflatten(1, (-1, size)).transpose(2, 3).flatten(2))
        else:
            self.steps.append(lambda x: x.unflatten(2, (-1, size)).transpose(2, 3).flatten(1, 2))

    def project(self, weight: Tensor | None) -> None:
        if weight is not None:
            self.steps.append(lambda x: x @ weight.double().T)

    def matrix(self) -> Tensor:
        """The steps as one [out, group * width] matrix, found by passing the identity through them."""
        x = torch.eye(self.group * self.width, dtype=torch.float64).unflatten(1, (self.group, self.width))
        for step in self.steps:
            x = step(x)
        return x.flatten(1).T


def add_codec(checkpoint: Checkpoint, draft: Draft, needs: Needs) -> Codec:
    config = checkpoint.read_config(_Config)
    quantizer = config.quantizer_kwargs
    codebooks = needs.codebooks
    frame_rate = config.sampling_rate / config.downsample_rate
    needs.check(checkpoint, quantizer.num_quantizers, quantizer.codebook_size, frame_rate)
    if config.number_channels > 1 and not config.enable_channel_interleave:
        raise checkpoint.unsupported("the channels must be interleaved")
    values = config.downsample_rate * config.number_channels  # in a frame of the interleaved stream
    digest = _add_quantizer(checkpoint, draft, quantizer, codebooks)
    windows = (
        _add_side(checkpoint, draft, config, "encoder", (values, 1), (1, quantizer.input_dim)),
        _add_side(checkpoint, draft, config, "decoder", (1, quantizer.output_dim), (values, 1)),
    )
    unused = "|".join(str(k) for k in range(codebooks, quantizer.num_quantizers))
    checkpoint.finish(rf"quantizer\.quantizers\.({unused})\..*")
    return Codec(
        source=checkpoint.label,
        fingerprint=digest,
        sample_rate=config.sampling_rate,
        channels=config.number_channels,
        hop=config.downsample_rate,
        codebooks=codebooks,
        codebook_size=needs.codebook_size,
        max_chunk=config.max_chunk,
        window=max(windows),
    )


def _add_side(
    checkpoint: Checkpoint,
    draft: Draft,
    config: _Config,
    side: Literal["encoder", "decoder"],
    start: tuple[int, int],
    end: tuple[int, int],
) -> int:
    """Add the routine that takes a frame from `start` to `end` (tokens, width). Returns its window in frames."""
    encoding = side == "encoder"
    tokens = Fraction(start[0])
    width = Fraction(start[1])
    joint = _Joint(start[1])
    longest = 1
    calls: list[Call] = []
    for index, module in enumerate(config.encoder_kwargs if encoding else config.decoder_kwargs):
        prefix = f"{side}.{index}"
        if isinstance(module, _Patch):
            factor = Fraction(module.patch_size) if encoding else Fraction(1, module.patch_size)
            tokens = tokens / factor
            width = width * factor
            if tokens.denominator != 1 or width.denominator != 1:
                raise checkpoint.unsupported(f"the patch_size of {prefix} does not divide its input")
            joint.patch(module.patch_size, merge=encoding)
            if joint.group * joint.width > WIDEST:
                raise checkpoint.unsupported(f"{prefix} makes rows wider than {WIDEST}")
            continue
        seconds = module.context_duration or config.causal_transformer_context_duration
        window = round(float(tokens * config.sampling_rate / config.downsample_rate) * seconds)
        if module.input_dimension != width or not module.causal:
            raise checkpoint.unsupported(f"{prefix} must be causal and take a width of {width}")
        if not 1 <= window <= LONGEST_RING - config.max_chunk * tokens:
            raise checkpoint.unsupported(f"{prefix} has an attention window of {window} tokens")
        joint.project(_projection(checkpoint, f"{prefix}.input_proj.weight", module.d_model, module.input_dimension))
        calls.append(project(draft, f"codec.{prefix}.joint", joint.matrix()))
        calls += _stage(checkpoint, draft, prefix, module, int(tokens), window, config.max_chunk)
        joint = _Joint(module.d_model)
        width = Fraction(module.output_dimension)
        joint.project(_projection(checkpoint, f"{prefix}.output_proj.weight", module.output_dimension, module.d_model))
        longest = max(longest, -(-window // int(tokens)))
    if (tokens, width) != end:
        raise checkpoint.unsupported(f"the {side}'s modules do not add up to downsample_rate and the quantiser's width")
    last = project(draft, f"codec.{side}.joint", joint.matrix())
    draft.routines["codec.encode" if encoding else "codec.decode"] = [*calls, last]
    return longest


def _projection(checkpoint: Checkpoint, name: str, rows: int, columns: int) -> Tensor | None:
    return checkpoint.take(name, rows, columns) if rows != columns or checkpoint.has(name) else None


def _stage(
    checkpoint: Checkpoint, draft: Draft, prefix: str, stage: _Stage, tokens: int, length: int, max_chunk: int
) -> list[Call]:
    frequencies = rope_frequencies(stage.max_period, check_heads(checkpoint, stage.d_model, stage.num_heads))
    window = Window(stage.num_heads, frequencies, tokens, length, max_chunk)
    layers = (_layer(checkpoint, f"{prefix}.transformer.layers.{index}", stage) for index in range(stage.num_layers))
    return window_blocks(draft, f"codec.{prefix}", layers, window, WindowBlock("gelu", 1e-5))


def _layer(checkpoint: Checkpoint, prefix: str, stage: _Stage) -> dict[str, Tensor]:
    """One layer under either generation's names, with its two layer scales folded into the matrices before them."""
    width = stage.d_model
    inner = stage.dim_feedforward

    def matrix(name: str, older: str, rows: int, columns: int) -> Tensor:
        found = checkpoint.first_of(f"{prefix}.{name}.weight", f"{prefix}.{older}.weight")
        return checkpoint.take(found, rows, columns).float()

    first, second = (checkpoint.take(f"{prefix}.layer_scale_{n}.scale", width)[:, None] for n in (1, 2))
    return {
        **layer_norm(checkpoint, f"{prefix}.norm1", width, "norm1"),
        "qkv": pairs_to_halves(matrix("self_attn.in_proj", "self_attn.in_projs.0", 3 * width, width), stage.num_heads),
        "out": first * matrix("self_attn.out_proj", "self_attn.out_projs.0", width, width),
        **layer_norm(checkpoint, f"{prefix}.norm2", width, "norm2"),
        "up": matrix("ffn.0", "linear1", inner, width),
        "down": second * matrix("ffn.2", "linear2", width, inner),
    }


def _add_quantizer(checkpoint: Checkpoint, draft: Draft, config: _Quantizer, codebooks: int) -> str:
    """Add `codec.lookup` and `codec.quantize.K`. Returns the codec's fingerprint."""
    entry = project(draft, "codec.quantizer", *_pointwise(checkpoint, "input_proj", config.rvq_dim, config.input_dim))
    exit_weight, exit_bias = _pointwise(checkpoint, "output_proj", config.output_dim, config.rvq_dim)
    latents = []
    for k in range(codebooks):
        codebook = checkpoint.take(
            f"quantizer.quantizers.{k}.codebook.weight", config.codebook_size, config.codebook_dim
        ).float()
        if k == 0:
            digest = fingerprint(codebook)
        down, down_bias = _pointwise(checkpoint, f"quantizers.{k}.in_proj", config.codebook_dim, config.rvq_dim)
        up = _pointwise(checkpoint, f"quantizers.{k}.out_proj", config.rvq_dim, config.codebook_dim)
        table = F.linear(codebook.double(), *up)
        tensors = {"down": down, "down_bias": down_bias, "directions": F.normalize(codebook, dim=1), "table": table}
        weights = draft.add_weights(f"codec.quantizer.{k}", tensors, torch.float32)
        inputs = {"x": floats("count", config.rvq_dim)}
        call = draft.call("codec.quantize", Quantize(), inputs, weights, dimensions=TOKENS)
        draft.routines[f"codec.quantize.{k}"] = [entry, call] if k == 0 else [call]
        # The first codebook is always in use, so it carries the last bias. A final row of zeros leaves a codebook out.
        latents.append(F.pad(F.linear(table, exit_weight, exit_bias if k == 0 else None), (0, 0, 0, 1)))
    draft.routines["codec.lookup"] = [embedding(draft, "codec.lookup", latents, torch.float32)[0]]
    return digest


def _pointwise(checkpoint: Checkpoint, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A weight-normalised 1x1 convolution as a float64 matrix and bias. It may be absent between equal widths."""
    prefix = f"quantizer.{name}"
    if rows == columns and not checkpoint.has(f"{prefix}.bias"):
        return torch.eye(rows, dtype=torch.float64), torch.zeros(rows, dtype=torch.float64)
    gain_name = checkpoint.first_of(f"{prefix}.parametrizations.weight.original0", f"{prefix}.weight_g")
    direction_name = checkpoint.first_of(f"{prefix}.parametrizations.weight.original1", f"{prefix}.weight_v")
    gain = checkpoint.take(gain_name, rows, 1, 1)
    direction = checkpoint.take(direction_name, rows, columns, 1)
    weight = gain[:, 0].double() * F.normalize(direction[:, :, 0].double(), dim=1)
    return weight, checkpoint.take(f"{prefix}.bias", rows).double()
