"""Qwen3-TTS's 12 Hz tokenizer: Mimi's encoder, and a decoder of its own.

That is a windowed transformer at the frame rate, ConvNeXt blocks that upsample it, and causal convolutions with snake
activations. Linear layers that follow one another are folded into one matrix.
"""

import math
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from ...artifacts.manifest import Call, Codec
from ..checkpoint import Checkpoint
from ..draft import Draft, floats
from ..layers import Depth, Positive, Size, layer_norm, linear, rope_frequencies, swiglu
from ..programs import Norm
from ..programs.codec import DILATIONS, SwigluWindowBlock
from . import mimi
from .calls import LONGEST_RING, SEQUENCES, TOKENS, WIDEST, Window, add_split_lookup, fingerprint, window_blocks
from .convolutions import ROWS, Convolutions, Snake
from .needs import Needs, check_rules

MODEL_TYPE = "qwen3_tts_tokenizer_12hz"
NAME = "Qwen/Qwen3-TTS-Tokenizer-12Hz"
FOLDER = "speech_tokenizer"  # in which a talker's checkpoint carries it
LONGEST_CLIP = 750  # frames. Upstream's encoder attends to the whole clip, whatever its sliding_window says.
_KERNEL = 7
_CONVNEXT_EPS = 1e-6
_Strides = Annotated[tuple[mimi.Small, ...], msgspec.Meta(min_length=1, max_length=8)]


class _Decoder(msgspec.Struct):
    codebook_size: Size = 2048
    codebook_dim: Annotated[int, msgspec.Meta(ge=2, le=WIDEST, multiple_of=2)] = 512  # twice a table's width
    num_quantizers: Size = 16
    num_semantic_quantizers: Literal[1] = 1
    latent_dim: Size = 1024
    hidden_size: Size = 512
    intermediate_size: Size = 1024
    num_hidden_layers: Depth = 8
    num_attention_heads: Size = 16
    num_key_value_heads: Size = 16
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=512, multiple_of=2)] = 64
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0
    sliding_window: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_RING // 2)] = 72
    upsampling_ratios: _Strides = (2, 2)
    decoder_dim: Size = 1536
    upsample_rates: _Strides = (8, 5, 4, 3)


class _Config(msgspec.Struct):
    """The defaults are the released codec's."""

    decoder_config: _Decoder = msgspec.field(default_factory=_Decoder)
    encoder_config: mimi.Config = msgspec.field(default_factory=mimi.Config)
    input_sample_rate: Size = 24000
    output_sample_rate: Size = 24000
    decode_upsample_rate: Size = 1920


def add_codec(checkpoint: Checkpoint, draft: Draft, needs: Needs) -> Codec:
    config = checkpoint.read_config(_Config)
    decoder = config.decoder_config
    hop = config.decode_upsample_rate
    needs.check(checkpoint, decoder.num_quantizers, decoder.codebook_size, config.output_sample_rate / hop)
    _check(checkpoint, config, needs)
    part = checkpoint.part("decoder", {})
    first_table = _add_lookup(part, draft, decoder, needs.codebooks)
    draft.routines["codec.decode"] = _decoder(part, draft, decoder)
    if needs.encodes:
        mimi.add_encoder(checkpoint.part("encoder", {}), draft, config.encoder_config, needs.codebooks, LONGEST_CLIP)
    _finish(checkpoint, config, needs)
    return Codec(
        source=checkpoint.label,
        fingerprint=fingerprint(first_table),
        sample_rate=config.output_sample_rate,
        channels=1,
        hop=hop,
        codebooks=needs.codebooks,
        codebook_size=decoder.codebook_size,
        max_chunk=mimi.MAX_CHUNK,
        window=decoder.sliding_window,
        pads_clips=True,
        encodes=needs.encodes,
        longest_clip=LONGEST_CLIP,
    )


def _check(checkpoint: Checkpoint, config: _Config, needs: Needs) -> None:
    decoder = config.decoder_config
    encoder = config.encoder_config
    hop = config.decode_upsample_rate
    most_samples = ROWS["count"].most // SEQUENCES["sequences"].most
    widest = max(
        3 * decoder.codebook_dim,
        max(_KERNEL, *decoder.upsampling_ratios) * decoder.latent_dim,
        max(2, *decoder.upsample_rates) * decoder.decoder_dim // 2,
    )
    rules = {
        "decode_upsample_rate must be the product of the decoder's strides": (
            hop == math.prod((*decoder.upsampling_ratios, *decoder.upsample_rates))
        ),
        f"a frame may have {most_samples} samples at most": hop <= most_samples,
        f"a convolution may read or give {WIDEST} values at most": widest <= WIDEST,
        "decoder_dim must halve once for each of upsample_rates": (
            decoder.decoder_dim % 2 ** len(decoder.upsample_rates) == 0
        ),
        "attention must have a key for each head, and no bias": (
            decoder.num_key_value_heads == decoder.num_attention_heads and not decoder.attention_bias
        ),
        "the encoder must have the decoder's sample rate, frame rate and codebooks": not needs.encodes
        or (
            (config.input_sample_rate, encoder.hop) == (config.output_sample_rate, hop)
            and encoder.codebook_size == decoder.codebook_size
            and encoder.num_quantizers >= needs.codebooks
        ),
    }
    check_rules(checkpoint, rules)


def _finish(checkpoint: Checkpoint, config: _Config, needs: Needs) -> None:
    """Each side has the other's projections too, and may have more codebooks than the model uses."""
    most = max(config.decoder_config.num_quantizers, config.encoder_config.num_quantizers)
    unused = "|".join(str(k - 1) for k in range(needs.codebooks, most))
    checkpoint.finish(
        rf"(decoder\.quantizer\.rvq_rest\.vq|encoder\.quantizer\.acoustic\w+)\.layers\.({unused})\..*",
        r"decoder\.quantizer\.\w+\.input_proj\.weight",
        r"encoder\.quantizer\..*\.(initialized|output_proj\.weight)" if needs.encodes else r"encoder\..*",
    )


def _add_lookup(part: Checkpoint, draft: Draft, config: _Decoder, codebooks: int) -> Tensor:
    """Returns the first codebook."""
    width = config.codebook_dim // 2
    layers = ["rvq_first.vq.layers.0", *(f"rvq_rest.vq.layers.{k}" for k in range(codebooks - 1))]
    tables = [
        mimi.mean_rows(part, f"quantizer.{layer}._codebook", "embedding_sum", config.codebook_size, width)
        for layer in layers
    ]
    projections = [
        part.take(f"quantizer.{group}.output_proj.weight", config.codebook_dim, width, 1)[:, :, 0]
        for group in ("rvq_first", "rvq_rest")
    ]
    add_split_lookup(draft, tables, projections)
    return tables[0]


def _decoder(part: Checkpoint, draft: Draft, config: _Decoder) -> list[Call]:
    routine = Convolutions(draft, 1, mimi.MAX_CHUNK)
    latent = config.latent_dim
    weight, bias = _conv(part, "pre_conv", latent, config.codebook_dim, 3)
    entry, entry_bias = _affine(part, "pre_transformer.input_proj", config.hidden_size, latent)
    folded = torch.einsum("hl,lck->hck", entry, weight.double())
    routine.convolve("codec.decoder.entry", folded, entry @ bias.double() + entry_bias)
    routine.calls += _transformer(part, draft, config)
    _upsample_latents(part, routine, config)

    channels = config.decoder_dim
    routine.convolve("codec.decoder.0", *_conv(part, "decoder.0", channels, latent, _KERNEL))
    for number, stride in enumerate(config.upsample_rates, start=1):
        _stage(part, routine, f"decoder.{number}.block", channels, stride)
        channels //= 2
    number = len(config.upsample_rates) + 1
    last = _conv(part, f"decoder.{number + 1}", 1, channels, _KERNEL, quiet=True)
    routine.to_samples("codec.decoder.last", *last, _snake(part, f"decoder.{number}", channels))
    return routine.calls


def _transformer(part: Checkpoint, draft: Draft, config: _Decoder) -> list[Call]:
    """Its layers and its final norm."""
    scope = "codec.decoder.transformer"
    width = config.hidden_size
    frequencies = rope_frequencies(config.rope_theta, config.head_dim)
    window = Window(config.num_attention_heads, frequencies, 1, config.sliding_window, mimi.MAX_CHUNK)
    layers = (_layer(part, f"pre_transformer.layers.{index}", config) for index in range(config.num_hidden_layers))
    blocks = window_blocks(draft, scope, layers, window, SwigluWindowBlock("swiglu", config.rms_norm_eps))
    gain = draft.add_weights(scope, {"norm": part.take("pre_transformer.norm.weight", width)}, torch.float32)
    norm = draft.call("codec.norm", Norm(config.rms_norm_eps), {"x": floats("count", width)}, gain, dimensions=TOKENS)
    return [*blocks, norm]


def _layer(part: Checkpoint, prefix: str, config: _Decoder) -> dict[str, Tensor]:
    width = config.hidden_size
    attended = config.num_attention_heads * config.head_dim
    out = part.take(f"{prefix}.self_attn.o_proj.weight", width, attended)
    mlp = swiglu(part, f"{prefix}.mlp", width, config.intermediate_size, width)
    return {
        "norm1": part.take(f"{prefix}.input_layernorm.weight", width),
        **linear(part, "qkv", {f"{prefix}.self_attn.{name}_proj": attended for name in "qkv"}, width, bias=False),
        "out": mimi.scaled(part, prefix, "self_attn", out),
        "norm2": part.take(f"{prefix}.post_attention_layernorm.weight", width),
        "up": mlp["up"],
        "down": mimi.scaled(part, prefix, "mlp", mlp["down"]),
    }


def _upsample_latents(part: Checkpoint, routine: Convolutions, config: _Decoder) -> None:
    """The transformer's output projection, and then a transposed convolution and a ConvNeXt block for each ratio."""
    latent = config.latent_dim
    for index, ratio in enumerate(config.upsampling_ratios):
        prefix = f"upsample.{index}"
        weight = part.take(f"{prefix}.0.conv.weight", latent, latent, ratio).double()
        bias = part.take(f"{prefix}.0.conv.bias", latent).double().repeat(ratio)
        matrix = weight.permute(2, 1, 0).flatten(0, 1)
        if index == 0:
            leaving, leaving_bias = _affine(part, "pre_transformer.output_proj", latent, config.hidden_size)
            bias = matrix @ leaving_bias + bias
            matrix = matrix @ leaving
        routine.split_rows(f"codec.{prefix}.0", matrix, bias, ratio)
        _convnext_block(part, routine, f"{prefix}.1", latent)


def _convnext_block(part: Checkpoint, routine: Convolutions, prefix: str, width: int) -> None:
    gamma = part.take(f"{prefix}.gamma", width).double()
    down, down_bias = _affine(part, f"{prefix}.pwconv2", width, 4 * width)
    mlp = {
        **layer_norm(part, f"{prefix}.norm", width),
        **linear(part, "up", {f"{prefix}.pwconv1": 4 * width}, width, bias=True),
        "down": gamma[:, None] * down,
        "down_bias": gamma * down_bias,
    }
    routine.convnext_block(f"codec.{prefix}", _conv(part, f"{prefix}.dwconv", width, 1, _KERNEL), mlp, _CONVNEXT_EPS)


def _stage(part: Checkpoint, routine: Convolutions, prefix: str, channels: int, stride: int) -> None:
    """A transposed convolution to half the channels, and its residual units."""
    width = channels // 2
    weight = part.take(f"{prefix}.1.conv.weight", channels, width, 2 * stride)
    if part.source is None:
        weight = weight / 2
    bias = part.take(f"{prefix}.1.conv.bias", width)
    snake = _snake(part, f"{prefix}.0", channels)
    routine.upsample(f"codec.{prefix}.1", weight, bias, stride=stride, activation=snake)
    for number, dilation in enumerate(DILATIONS, start=2):
        unit = f"{prefix}.{number}"
        routine.residual_unit(
            f"codec.{unit}",
            _conv(part, f"{unit}.conv1", width, width, _KERNEL),
            _conv(part, f"{unit}.conv2", width, width, 1, quiet=True),
            activation=(_snake(part, f"{unit}.act1", width), _snake(part, f"{unit}.act2", width)),
            dilation=dilation,
        )


def _conv(
    part: Checkpoint, prefix: str, out: int, channels: int, kernel: int, *, quiet: bool = False
) -> tuple[Tensor, Tensor]:
    """Random weights are scaled for matrices, and would grow the signal at every layer. `quiet` ones shrink it."""
    weight, bias = mimi.conv(part, prefix, out, channels, kernel)
    if part.source is None:
        weight = weight * kernel**-0.5 * (0.1 if quiet else 1)
    return weight, bias


def _affine(part: Checkpoint, prefix: str, out: int, width: int) -> tuple[Tensor, Tensor]:
    return part.take(f"{prefix}.weight", out, width).double(), part.take(f"{prefix}.bias", out).double()


def _snake(part: Checkpoint, prefix: str, channels: int) -> Snake:
    """The checkpoint has logarithms, of which random ones lie near 1 and trained ones start at 0."""
    shift = 1 if part.source is None else 0
    alpha = part.take(f"{prefix}.alpha", channels).float() - shift
    beta = part.take(f"{prefix}.beta", channels).float() - shift
    return Snake(alpha.exp(), 1 / (beta.exp() + 1e-9))
