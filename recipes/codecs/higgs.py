"""The Higgs Audio v2 tokenizer: its decoder as a program, and the weights of the encoder that the runtime has."""

import math
from itertools import accumulate
from operator import mul
from typing import Annotated, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Codec, Dimension, Encoder
from ..checkpoint import Checkpoint
from ..draft import Draft, ids
from ..layers import Depth, Positive, Size, layer_norm, linear
from ..programs.codec import DILATIONS, Synthesise
from ..stacks import join_tables
from .calls import fingerprint
from .needs import Needs

MODEL_TYPE = "higgs_audio_v2_tokenizer"
_MAX_CHUNK = 256
_UNUSED = (
    r"(decoder_semantic|fc1)\..*",
    r".*\.codebook\.(embed_avg|cluster_size|inited)",
    r"semantic_model\.masked_spec_embed",
)
_Small = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_Several = Annotated[tuple[_Small, ...], msgspec.Meta(min_length=1, max_length=16)]
_Tensors = dict[str, Tensor]


class _Acoustic(msgspec.Struct):
    encoder_hidden_size: Size = 64
    decoder_hidden_size: Size = 1024
    hidden_size: Size = 256
    downsampling_ratios: _Several = (8, 5, 4, 2, 3)
    upsampling_ratios: _Several = (8, 5, 4, 2, 3)


class _Semantic(msgspec.Struct):
    model_type: Literal["hubert"] = "hubert"
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    layer_norm_eps: Positive = 1e-5
    conv_dim: tuple[Size, ...] = (512,) * 7
    conv_kernel: _Several = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: _Several = (5, 2, 2, 2, 2, 2, 2)
    num_conv_pos_embeddings: _Small = 128
    num_conv_pos_embedding_groups: _Small = 16
    feat_extract_norm: Literal["group"] = "group"
    feat_extract_activation: Literal["gelu"] = "gelu"
    hidden_act: Literal["gelu"] = "gelu"
    do_stable_layer_norm: bool = False


class _Config(msgspec.Struct):
    acoustic_model_config: _Acoustic = msgspec.field(default_factory=_Acoustic)
    semantic_model_config: _Semantic = msgspec.field(default_factory=_Semantic)
    sample_rate: Size = 24000
    semantic_sample_rate: Size = 16000
    codebook_size: Size = 1024
    codebook_dim: Size = 64
    kernel_size: Literal[1, 3, 5, 7] = 3
    unit_kernel_size: Literal[1, 3, 5, 7] = 3
    block_dilations: _Several = (1, 1)
    strides: tuple[Literal[1], ...] = (1, 1)
    channel_ratios: tuple[Literal[1], ...] = (1, 1)

    @property
    def width(self) -> int:
        return self.acoustic_model_config.hidden_size + self.semantic_model_config.hidden_size


def add_codec(codec: Checkpoint, draft: Draft, needs: Needs) -> Codec:
    config = codec.read_config(_Config)
    codebooks = needs.codebooks
    hop = math.prod(config.acoustic_model_config.upsampling_ratios)
    # Its config does not count the codebooks. A missing one is found as it is read.
    needs.check(codec, codebooks, config.codebook_size, config.sample_rate / hop)
    _check(codec, config, hop)
    quantizers = [_quantizer(codec, config, k) for k in range(codebooks)]
    _add_decoder(codec, draft, config, quantizers)

    semantic = config.semantic_model_config
    tensors = _acoustic_encoder(codec, config) | _hubert(codec, config)
    tensors |= _semantic_encoder(codec, config) | linear(codec, "join", {"fc": config.width}, config.width, True)
    tensors |= {f"round{k}_{name}": tensor for k, own in enumerate(quantizers) for name, tensor in own.items()}
    encoder = Encoder(
        weights=draft.add_weights("codec.encoder", tensors, torch.float32),
        width=config.width,
        sample_rate=config.semantic_sample_rate,
        strides=semantic.conv_stride,
        heads=semantic.num_attention_heads,
        eps=semantic.layer_norm_eps,
        dilations=config.block_dilations,
    )
    codec.finish(*_UNUSED)
    return Codec(
        source=codec.label,
        fingerprint=fingerprint(quantizers[0]["table"])[:16],
        sample_rate=config.sample_rate,
        channels=1,
        hop=hop,
        codebooks=codebooks,
        codebook_size=config.codebook_size,
        max_chunk=_MAX_CHUNK,
        encoder=encoder,
        kind="bidirectional",
        reach=_reach(config.acoustic_model_config.upsampling_ratios),
    )


def _check(codec: Checkpoint, config: _Config, hop: int) -> None:
    acoustic = config.acoustic_model_config
    semantic = config.semantic_model_config
    frame_rate = config.sample_rate / hop
    ratios = (*acoustic.upsampling_ratios, *acoustic.downsampling_ratios)
    if math.prod(acoustic.downsampling_ratios) != hop or min(ratios) < 2:
        raise codec.unsupported("the upsampling and downsampling ratios must be 2 or more, and have one product")
    if not len(semantic.conv_dim) == len(semantic.conv_kernel) == len(semantic.conv_stride):
        raise codec.unsupported("conv_dim, conv_kernel and conv_stride must have one length")
    if config.semantic_sample_rate % (frame_rate * math.prod(semantic.conv_stride)) or semantic.do_stable_layer_norm:
        raise codec.unsupported("the semantic model must be HuBERT-base, with a whole number of steps a frame")
    if semantic.hidden_size % math.lcm(semantic.num_attention_heads, semantic.num_conv_pos_embedding_groups):
        raise codec.unsupported("the semantic model's heads and groups must divide its hidden_size")


def _reach(strides: tuple[int, ...]) -> int:
    """The frames on each side that a frame's samples can depend on."""
    rates = list(accumulate(strides, mul))
    stages = sum(((stride + 1) // 2 + 3 * sum(DILATIONS)) / rate for stride, rate in zip(strides, rates, strict=True))
    return math.ceil(3 + stages + 3 / rates[-1])


def _convolution(codec: Checkpoint, prefix: str, name: str, *shape: int, bias: int = 0) -> _Tensors:
    weight = codec.take(f"{prefix}.weight", *shape)
    if codec.source is None:  # random weights are scaled for matrices, and would grow the signal at every layer
        weight = weight * (2 * shape[2]) ** -0.5
    return {name: weight} | ({f"{name}_bias": codec.take(f"{prefix}.bias", bias)} if bias else {})


def _snake(codec: Checkpoint, prefix: str, name: str, channels: int) -> _Tensors:
    alpha = codec.take(f"{prefix}.alpha", 1, channels, 1)
    return {f"{name}_alpha": alpha + 1 if codec.source is None else alpha}


def _residual_units(codec: Checkpoint, prefix: str, scope: str, channels: int) -> _Tensors:
    tensors: _Tensors = {}
    for unit, dilation in enumerate(DILATIONS, start=1):
        for half, (kind, kernel) in enumerate((("wide", 7), ("narrow", 1)), start=1):
            own = f"{prefix}.res_unit{unit}"
            name = f"{scope}_{kind}{dilation}"
            tensors |= _snake(codec, f"{own}.snake{half}", name, channels)
            tensors |= _convolution(codec, f"{own}.conv{half}", name, channels, channels, kernel, bias=channels)
    return tensors


def _quantizer(codec: Checkpoint, config: _Config, k: int) -> _Tensors:
    prefix = f"quantizer.quantizers.{k}"
    narrow = config.codebook_dim
    return (
        {"table": codec.take(f"{prefix}.codebook.embed", config.codebook_size, narrow)}
        | linear(codec, "in", {f"{prefix}.project_in": narrow}, config.width, True)
        | linear(codec, "out", {f"{prefix}.project_out": config.width}, narrow, True)
    )


def _add_decoder(codec: Checkpoint, draft: Draft, config: _Config, quantizers: list[_Tensors]) -> None:
    """Both projections after a codebook are folded into its table. One more row, of zeros, leaves it out."""
    acoustic = config.acoustic_model_config
    channels = config.acoustic_model_config.decoder_hidden_size
    down = linear(codec, "down", {"fc2": acoustic.hidden_size}, config.width, True)
    tables = [
        (own["table"].double() @ own["out"].double().T + own["out_bias"].double()) @ down["down"].double().T
        for own in quantizers
    ]
    tables[0] += down["down_bias"]
    parts = join_tables(draft, "codec.lookup", [F.pad(table, (0, 0, 0, 1)) for table in tables], torch.float32)
    weights = {"table": parts[0].name}
    weights |= draft.add_weights("codec.lookup", {"offsets": torch.tensor([part.start for part in parts])})

    tensors = _convolution(codec, "acoustic_decoder.conv1", "first", channels, acoustic.hidden_size, 7, bias=channels)
    for stage, stride in enumerate(acoustic.upsampling_ratios):
        prefix = f"acoustic_decoder.block.{stage}"
        name = f"up{stage}"
        half = channels // 2
        tensors |= _snake(codec, f"{prefix}.snake1", name, channels)
        tensors |= _convolution(codec, f"{prefix}.conv_t1", name, channels, half, 2 * stride, bias=half)
        tensors |= _residual_units(codec, prefix, name, half)
        channels = half
    tensors |= _snake(codec, "acoustic_decoder.snake1", "last", channels)
    tensors |= _convolution(codec, "acoustic_decoder.conv2", "last", 1, channels, 7, bias=1)
    weights |= draft.add_weights("codec.decoder", tensors, torch.float32)
    inputs = {"rows": ids("count", len(tables)), "length": ids(1)}
    frames = Dimension(typical=160, most=_MAX_CHUNK)
    decode = draft.call("codec.decode", Synthesise(), inputs, weights, dimensions={"count": frames})
    draft.routines["codec.decode"] = [decode]


def _acoustic_encoder(codec: Checkpoint, config: _Config) -> _Tensors:
    acoustic = config.acoustic_model_config
    channels = config.acoustic_model_config.encoder_hidden_size
    tensors = _convolution(codec, "acoustic_encoder.conv1", "first", channels, 1, 7, bias=channels)
    for stage, stride in enumerate(acoustic.downsampling_ratios):
        prefix = f"acoustic_encoder.block.{stage}"
        name = f"down{stage}"
        twice = 2 * channels
        tensors |= _residual_units(codec, prefix, name, channels) | _snake(codec, f"{prefix}.snake1", name, channels)
        tensors |= _convolution(codec, f"{prefix}.conv1", name, twice, channels, 2 * stride, bias=twice)
        channels = twice
    tensors |= _snake(codec, "acoustic_encoder.snake1", "last", channels)
    out = acoustic.hidden_size
    return tensors | _convolution(codec, "acoustic_encoder.conv2", "last", out, channels, 3, bias=out)


def _hubert(codec: Checkpoint, config: _Config) -> _Tensors:
    semantic = config.semantic_model_config
    tensors = _Tensors()
    width = semantic.hidden_size
    inner = semantic.intermediate_size
    sizes = (1, *semantic.conv_dim)
    features = "semantic_model.feature_extractor.conv_layers"
    projection = "semantic_model.feature_projection"
    for i, kernel in enumerate(semantic.conv_kernel):
        tensors |= _convolution(codec, f"{features}.{i}.conv", f"feature{i}", sizes[i + 1], sizes[i], kernel)
    tensors |= layer_norm(codec, f"{features}.0.layer_norm", sizes[1], "feature_norm")
    tensors |= layer_norm(codec, f"{projection}.layer_norm", sizes[-1], "project_norm")
    tensors |= linear(codec, "project", {f"{projection}.projection": width}, sizes[-1], True)
    tensors |= _positions(codec, semantic) | layer_norm(codec, "semantic_model.encoder.layer_norm", width, "place_norm")
    for i in range(semantic.num_hidden_layers):
        prefix = f"semantic_model.encoder.layers.{i}"
        layer = (
            linear(codec, "qkv", {f"{prefix}.attention.{part}_proj": width for part in "qkv"}, width, True)
            | linear(codec, "out", {f"{prefix}.attention.out_proj": width}, width, True)
            | layer_norm(codec, f"{prefix}.layer_norm", width, "norm1")
            | linear(codec, "up", {f"{prefix}.feed_forward.intermediate_dense": inner}, width, True)
            | linear(codec, "down", {f"{prefix}.feed_forward.output_dense": width}, inner, True)
            | layer_norm(codec, f"{prefix}.final_layer_norm", width, "norm2")
        )
        tensors |= {f"layer{i}_{name}": tensor for name, tensor in layer.items()}
    return tensors


def _positions(codec: Checkpoint, semantic: _Semantic) -> _Tensors:
    """HuBERT's positional convolution, with its weight norm applied."""
    prefix = "semantic_model.encoder.pos_conv_embed.conv"
    width = semantic.hidden_size
    kernel = semantic.num_conv_pos_embeddings
    columns = width // semantic.num_conv_pos_embedding_groups
    gain = codec.first_of(f"{prefix}.parametrizations.weight.original0", f"{prefix}.weight_g")
    direction = codec.first_of(f"{prefix}.parametrizations.weight.original1", f"{prefix}.weight_v")
    weight = codec.take(direction, width, columns, kernel).float()
    weight = weight * codec.take(gain, 1, 1, kernel).float() / weight.square().sum((0, 1), keepdim=True).sqrt()
    return {"place": weight, "place_bias": codec.take(f"{prefix}.bias", width)}


def _semantic_encoder(codec: Checkpoint, config: _Config) -> _Tensors:
    width = config.semantic_model_config.hidden_size
    tensors = _convolution(codec, "encoder_semantic.conv", "meaning", width, width, config.kernel_size)
    for block in range(len(config.strides)):
        prefix = f"encoder_semantic.conv_blocks.{block}"
        name = f"meaning{block}"
        for unit in range(len(config.block_dilations)):
            own = f"{prefix}.res_units.{unit}"
            tensors |= _convolution(codec, f"{own}.conv1", f"{name}_wide{unit}", width, width, config.unit_kernel_size)
            tensors |= _convolution(codec, f"{own}.conv2", f"{name}_narrow{unit}", width, width, 1)
        tensors |= _convolution(codec, f"{prefix}.conv", name, width, width, 3, bias=width)
    return tensors
