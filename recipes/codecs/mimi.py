"""Kyutai's Mimi in transformers' layout: causal convolutions and a windowed transformer on each side of a quantiser.

Its first codebook quantises the latent by itself, and the others are a residual quantiser of the same latent.
"""

import math
from typing import Annotated, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Call, Codec, Dimension
from ..checkpoint import Checkpoint
from ..draft import Draft, floats
from ..layers import Depth, Positive, Size, check_heads, layer_norm, linear, rope_frequencies
from ..programs.codec import QuantizeNearest, WindowBlock
from .calls import (
    LONGEST_RING,
    SEQUENCES,
    TOKENS,
    WIDEST,
    Window,
    add_split_lookup,
    fingerprint,
    project,
    window_blocks,
)
from .convolutions import ROWS, Convolutions
from .needs import Needs, check_rules

MODEL_TYPE = "mimi"
MAX_CHUNK = 8
_TOKENS_A_FRAME = 2  # the transformers run at twice the frame rate
_LEAST_USAGE = 1e-5
Small = Annotated[int, msgspec.Meta(ge=1, le=32)]


class _Rope(msgspec.Struct):
    rope_type: Literal["default"] = "default"
    rope_theta: Positive | None = None


class Config(msgspec.Struct):
    """The defaults are the released codec's."""

    sampling_rate: Size = 24000
    frame_rate: Positive | None = None
    audio_channels: Literal[1] = 1
    hidden_size: Size = 512
    num_filters: Size = 64
    num_residual_layers: Annotated[int, msgspec.Meta(ge=1, le=4)] = 1
    upsampling_ratios: Annotated[tuple[Small, ...], msgspec.Meta(min_length=1, max_length=8)] = (8, 6, 5, 4)
    kernel_size: Small = 7
    last_kernel_size: Small = 3
    residual_kernel_size: Small = 3
    dilation_growth_rate: Annotated[int, msgspec.Meta(ge=1, le=4)] = 2
    compress: Small = 2
    use_causal_conv: bool = True
    use_conv_shortcut: bool = False
    pad_mode: Literal["constant"] = "constant"
    trim_right_ratio: float = 1.0
    upsample_groups: Size = 512
    codebook_size: Size = 2048
    codebook_dim: Size = 256
    vector_quantization_hidden_dimension: Size = 256
    num_quantizers: Size = 32
    num_semantic_quantizers: Literal[1] = 1
    num_hidden_layers: Depth = 8
    intermediate_size: Size = 2048
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 8
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=512, multiple_of=2)] | None = None
    hidden_act: Literal["gelu"] = "gelu"
    attention_bias: bool = False
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0
    rope_parameters: _Rope | None = None
    sliding_window: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_RING // 2)] = 250

    @property
    def hop(self) -> int:
        return _TOKENS_A_FRAME * math.prod(self.upsampling_ratios)

    @property
    def deepest(self) -> int:
        """The channels of the convolutions at the transformers' rate."""
        return self.num_filters << len(self.upsampling_ratios)


def add_codec(checkpoint: Checkpoint, draft: Draft, needs: Needs) -> Codec:
    config = checkpoint.read_config(Config)
    needs.check(checkpoint, config.num_quantizers, config.codebook_size, config.sampling_rate / config.hop)
    _check(checkpoint, config)
    tables = [_codebook(checkpoint, config, k) for k in range(needs.codebooks)]
    add_split_lookup(draft, tables, _projections(checkpoint, "output_proj", config.hidden_size, config.codebook_dim))
    draft.routines["codec.decode"] = _decoder(checkpoint, draft, config)
    draft.routines["codec.encode"] = _encoder(checkpoint, draft, config)
    _add_quantizer(checkpoint, draft, config, tables)
    unused = "|".join(str(k - 1) for k in range(needs.codebooks, config.num_quantizers))
    checkpoint.finish(rf"quantizer\.acoustic\w+\.layers\.({unused})\..*", r"quantizer\..*\.initialized")
    return Codec(
        source=checkpoint.label,
        fingerprint=fingerprint(tables[0]),
        sample_rate=config.sampling_rate,
        channels=1,
        hop=config.hop,
        codebooks=needs.codebooks,
        codebook_size=config.codebook_size,
        max_chunk=MAX_CHUNK,
        window=-(-config.sliding_window // _TOKENS_A_FRAME),
        pads_clips=True,
    )


def add_encoder(checkpoint: Checkpoint, draft: Draft, config: Config, codebooks: int, frames: int) -> None:
    """Add the encoder and the quantiser alone, for a codec with another decoder. Its attention spans `frames`."""
    _check(checkpoint, config)
    widened = msgspec.structs.replace(config, sliding_window=frames * _TOKENS_A_FRAME)
    draft.routines["codec.encode"] = _encoder(checkpoint, draft, widened)
    _add_quantizer(checkpoint, draft, config, [_codebook(checkpoint, config, k) for k in range(codebooks)])


def mean_rows(checkpoint: Checkpoint, prefix: str, sums: str, rows: int, width: int) -> Tensor:
    """A codebook [rows, width]. The checkpoint has the running sums that training left, under the name `sums`."""
    totals = checkpoint.take(f"{prefix}.{sums}", rows, width).float()
    usage = checkpoint.take(f"{prefix}.cluster_usage", rows).float()
    return totals / usage.clamp(min=_LEAST_USAGE)[:, None]


def scaled(checkpoint: Checkpoint, layer: str, branch: str, matrix: Tensor) -> Tensor:
    """The last matrix of a transformer layer's branch, with that branch's layer scale folded in."""
    return checkpoint.take(f"{layer}.{branch}_layer_scale.scale", len(matrix)).float()[:, None] * matrix.float()


def _check(checkpoint: Checkpoint, config: Config) -> None:
    most_samples = ROWS["count"].most // SEQUENCES["sequences"].most
    widest = max(config.deepest * max(config.upsampling_ratios), config.hidden_size * config.kernel_size)
    rules = {
        "the convolutions must be causal, trimmed on the right, and have no shortcut layers": (
            config.use_causal_conv and config.trim_right_ratio == 1 and not config.use_conv_shortcut
        ),
        "frame_rate must be half the rate that upsampling_ratios give": (
            config.frame_rate is None or math.isclose(config.frame_rate * config.hop, config.sampling_rate)
        ),
        f"a frame may have {most_samples} samples at most": config.hop <= most_samples,
        f"a convolution may read {WIDEST} values at most": widest <= WIDEST,
        "upsample_groups must divide hidden_size": config.hidden_size % config.upsample_groups == 0,
        "attention must have a key for each head, and no bias": (
            config.num_key_value_heads == config.num_attention_heads and not config.attention_bias
        ),
        "codebook_dim must equal vector_quantization_hidden_dimension": (
            config.codebook_dim == config.vector_quantization_hidden_dimension
        ),
    }
    check_rules(checkpoint, rules)


def _decoder(checkpoint: Checkpoint, draft: Draft, config: Config) -> list[Call]:
    width = config.hidden_size
    groups = config.upsample_groups
    routine = Convolutions(draft, 1, MAX_CHUNK)
    weight = checkpoint.take("upsample.conv.weight", width, width // groups, 2 * _TOKENS_A_FRAME)
    routine.upsample("codec.upsample", weight, None, stride=_TOKENS_A_FRAME, groups=groups)
    routine.calls += _transformer(checkpoint, draft, config, "decoder_transformer")

    # The layers are numbered as in a `Sequential`, where each ELU takes a number too.
    channels = config.deepest
    routine.convolve("codec.decoder.0", *conv(checkpoint, "decoder.layers.0", channels, width, config.kernel_size))
    number = 2
    for stride in config.upsampling_ratios:
        prefix = f"decoder.layers.{number}.conv"
        weight = checkpoint.take(f"{prefix}.weight", channels, channels // 2, 2 * stride)
        channels //= 2
        bias = checkpoint.take(f"{prefix}.bias", channels)
        routine.upsample(f"codec.decoder.{number}", weight, bias, stride=stride, activation="elu")
        _residual_units(checkpoint, routine, config, "decoder", number + 1, channels)
        number += config.num_residual_layers + 2
    last = conv(checkpoint, f"decoder.layers.{number}", 1, channels, config.last_kernel_size)
    routine.convolve(f"codec.decoder.{number}", *last, activation="elu")
    return routine.calls


def _encoder(checkpoint: Checkpoint, draft: Draft, config: Config) -> list[Call]:
    width = config.hidden_size
    channels = config.num_filters
    routine = Convolutions(draft, config.hop, MAX_CHUNK)
    routine.convolve("codec.encoder.0", *conv(checkpoint, "encoder.layers.0", channels, 1, config.kernel_size))
    number = 1
    for stride in reversed(config.upsampling_ratios):
        _residual_units(checkpoint, routine, config, "encoder", number, channels)
        number += config.num_residual_layers + 1
        scope = f"codec.encoder.{number}"
        routine.pad_end(scope, channels, config.hop)
        strided = conv(checkpoint, f"encoder.layers.{number}", 2 * channels, channels, 2 * stride)
        routine.convolve(scope, *strided, stride=stride, activation="elu")
        channels *= 2
        number += 1
    last = conv(checkpoint, f"encoder.layers.{number + 1}", width, channels, config.last_kernel_size)
    routine.convolve(f"codec.encoder.{number + 1}", *last, activation="elu")

    routine.calls += _transformer(checkpoint, draft, config, "encoder_transformer")
    weight = checkpoint.take("downsample.conv.weight", width, width, 2 * _TOKENS_A_FRAME)
    routine.pad_end("codec.downsample", width, config.hop, repeats_edge=True)
    routine.convolve("codec.downsample", weight, None, stride=_TOKENS_A_FRAME, repeats_edge=True)
    return routine.calls


def conv(checkpoint: Checkpoint, prefix: str, out: int, channels: int, kernel: int) -> tuple[Tensor, Tensor]:
    return checkpoint.take(f"{prefix}.conv.weight", out, channels, kernel), checkpoint.take(f"{prefix}.conv.bias", out)


def _residual_units(
    checkpoint: Checkpoint, routine: Convolutions, config: Config, side: str, first: int, channels: int
) -> None:
    inner = channels // config.compress
    for unit in range(config.num_residual_layers):
        prefix = f"{side}.layers.{first + unit}.block"
        routine.residual_unit(
            f"codec.{side}.{first + unit}",
            conv(checkpoint, f"{prefix}.1", inner, channels, config.residual_kernel_size),
            conv(checkpoint, f"{prefix}.3", channels, inner, 1),
            activation="elu",
            dilation=config.dilation_growth_rate**unit,
        )


def _transformer(checkpoint: Checkpoint, draft: Draft, config: Config, prefix: str) -> list[Call]:
    heads = config.num_attention_heads
    size = config.head_dim or check_heads(checkpoint, config.hidden_size, heads)
    base = (config.rope_parameters or _Rope()).rope_theta or config.rope_theta
    window = Window(heads, rope_frequencies(base, size), _TOKENS_A_FRAME, config.sliding_window, MAX_CHUNK)
    layers = (
        _layer(checkpoint, f"{prefix}.layers.{index}", config, heads * size)
        for index in range(config.num_hidden_layers)
    )
    return window_blocks(draft, f"codec.{prefix}", layers, window, WindowBlock("gelu", config.norm_eps))


def _layer(checkpoint: Checkpoint, prefix: str, config: Config, attended: int) -> dict[str, Tensor]:
    width = config.hidden_size
    inner = config.intermediate_size
    out = checkpoint.take(f"{prefix}.self_attn.o_proj.weight", width, attended)
    down = checkpoint.take(f"{prefix}.mlp.fc2.weight", width, inner)
    projections = {f"{prefix}.self_attn.{part}_proj": attended for part in "qkv"}
    return {
        **layer_norm(checkpoint, f"{prefix}.input_layernorm", width, "norm1"),
        **linear(checkpoint, "qkv", projections, width, bias=False),
        "out": scaled(checkpoint, prefix, "self_attn", out),
        **layer_norm(checkpoint, f"{prefix}.post_attention_layernorm", width, "norm2"),
        "up": checkpoint.take(f"{prefix}.mlp.fc1.weight", inner, width),
        "down": scaled(checkpoint, prefix, "mlp", down),
    }


def _codebook(checkpoint: Checkpoint, config: Config, k: int) -> Tensor:
    layer = (
        "semantic_residual_vector_quantizer.layers.0"
        if k == 0
        else f"acoustic_residual_vector_quantizer.layers.{k - 1}"
    )
    return mean_rows(checkpoint, f"quantizer.{layer}.codebook", "embed_sum", config.codebook_size, config.codebook_dim)


def _projections(checkpoint: Checkpoint, name: str, rows: int, columns: int) -> list[Tensor]:
    """The matrix of the first codebook, and that of the others. Between equal widths the checkpoint has none."""
    if rows == columns:
        return [torch.eye(rows)] * 2
    prefixes = (f"quantizer.{group}_residual_vector_quantizer" for group in ("semantic", "acoustic"))
    return [checkpoint.take(f"{prefix}.{name}.weight", rows, columns, 1)[:, :, 0].float() for prefix in prefixes]


def _add_quantizer(checkpoint: Checkpoint, draft: Draft, config: Config, tables: list[Tensor]) -> None:
    """The first round has both projections of the latent side by side. It quantises one, and passes the other on."""
    size = config.codebook_dim
    both = torch.cat(_projections(checkpoint, "input_proj", size, config.hidden_size))
    draft.routines["codec.quantize.0"] = [
        project(draft, "codec.quantizer.entry", both, rows=ROWS),
        _nearest(draft, 0, F.pad(tables[0], (0, size))),
        project(draft, "codec.quantizer.acoustic", F.pad(torch.eye(size), (size, 0)), rows=ROWS),
    ]
    for k in range(1, len(tables)):
        draft.routines[f"codec.quantize.{k}"] = [_nearest(draft, k, tables[k])]


def _nearest(draft: Draft, k: int, table: Tensor) -> Call:
    tensors = {"table": table, "offset": table.double().square().sum(1) / -2}
    weights = draft.add_weights(f"codec.quantizer.{k}", tensors, torch.float32)
    inputs = {"x": floats("count", "width"), "table": floats(len(table), "width")}
    sizes = TOKENS | {"width": Dimension(typical=256, most=WIDEST)}
    return draft.call("codec.quantize", QuantizeNearest(), inputs, weights, dimensions=sizes, width=table.shape[1])
