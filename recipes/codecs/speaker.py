"""A model's speaker encoder: a log mel, and an ECAPA-TDNN with no batch norm. `runtime.codecs.speaker` runs it.

Its weights are the model's and not the codec's, and they say all of its layout. So a rebind, which keeps the codec,
can describe the new encoder from the new weights alone.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Codec, SpeakerEncoder
from ..checkpoint import Checkpoint
from ..draft import Draft
from ..layers import Size
from .mimi import Small
from .needs import check_rules

_SCOPE = "speaker_encoder"
_FFT = 1024


class _Encoder(msgspec.Struct):
    """Each tuple has a value for the first layer, for each block, and for the layer that joins the blocks."""

    enc_dim: Size | None = None
    sample_rate: Literal[24000] = 24000
    mel_dim: Literal[128] = 128
    enc_channels: Annotated[tuple[Size, ...], msgspec.Meta(min_length=3, max_length=32)] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[Small, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[Small, ...] = (1, 2, 3, 4, 1)
    enc_res2net_scale: Small = 8
    enc_se_channels: Size = 128
    enc_attention_channels: Size = 128


class _Config(msgspec.Struct):
    speaker_encoder_config: _Encoder | None = None


def add_speaker_encoder(model: Checkpoint, draft: Draft, codec: Codec | None, width: int) -> Codec | None:
    """Take the model's `speaker_encoder.` tensors, for embeddings of `width`, and return the codec with that encoder.

    The draft gets the weights even with no codec, since that is how a rebind reads a model.
    """
    config = model.read_config(_Config).speaker_encoder_config or _Encoder()
    _check(model, config, width)
    if codec and codec.sample_rate != config.sample_rate:
        raise Error(
            f"The codec {codec.source} takes clips at {codec.sample_rate} Hz, and the speaker encoder of {model.name} "
            f"at {config.sample_rate}. Give the model's own codec, the one that it was trained with."
        )
    tensors = _layers(model, config, width)
    tensors["dilations"] = torch.tensor(config.enc_dilations)
    tensors["mel"] = _mel_filters(config.mel_dim, config.sample_rate)
    if not draft.options.only_frame:
        draft.add_weights(_SCOPE, tensors)
    return with_speaker_encoder(codec, draft.weights) if codec else None


def with_speaker_encoder(codec: Codec, weights: Mapping[str, Tensor]) -> Codec:
    """The codec with the speaker encoder that is among a model's weights, or with none if there is none."""
    names = {name.removeprefix(f"{_SCOPE}."): name for name in weights if name.startswith(f"{_SCOPE}.")}
    if not names:
        return msgspec.structs.replace(codec, speaker_encoder=None)
    digest = hashlib.sha256()
    for name in sorted(names.keys() - {"mel"}):  # whose last bits may depend on the machine
        tensor = weights[names[name]]
        digest.update(b"" if tensor.is_meta else tensor.float().numpy().tobytes())
    encoder = SpeakerEncoder(names, len(weights[names["last"]]), digest.hexdigest())
    return msgspec.structs.replace(codec, speaker_encoder=encoder)


def _check(model: Checkpoint, config: _Encoder, width: int) -> None:
    first, *blocks, joined = config.enc_channels
    rules = {
        f"the speaker encoder's enc_dim must be the model's width, {width}": config.enc_dim in (None, width),
        "enc_channels, enc_kernel_sizes and enc_dilations must be equally long": (
            len(config.enc_channels) == len(config.enc_kernel_sizes) == len(config.enc_dilations)
        ),
        "enc_channels must be equal, but for the last, which is the sum of the blocks'": (
            set(blocks) == {first} and joined == sum(blocks)
        ),
        "enc_res2net_scale must divide the blocks' channels": first % config.enc_res2net_scale == 0,
        "enc_kernel_sizes must be odd": all(kernel % 2 for kernel in config.enc_kernel_sizes),
    }
    check_rules(model, rules)


def _layers(model: Checkpoint, config: _Encoder, width: int) -> dict[str, Tensor]:
    """Each convolution as [out, kernel, in] and its bias, in the checkpoint's dtype."""
    tensors = {}

    def take(name: str, stored: str, out: int, channels: int, kernel: int = 1) -> None:
        tensors[name] = model.take(f"speaker_encoder.{stored}.weight", out, channels, kernel).transpose(1, 2)
        tensors[f"{name}_bias"] = model.take(f"speaker_encoder.{stored}.bias", out)

    channels = config.enc_channels[0]
    joined = config.enc_channels[-1]
    kernels = config.enc_kernel_sizes
    share = channels // config.enc_res2net_scale
    take("first", "blocks.0.conv", channels, config.mel_dim, kernels[0])
    for index, kernel in enumerate(kernels[1:-1]):
        name = f"block{index}"
        stored = f"blocks.{index + 1}"
        take(f"{name}_in", f"{stored}.tdnn1.conv", channels, channels)
        for part in range(config.enc_res2net_scale - 1):
            take(f"{name}_part{part}", f"{stored}.res2net_block.blocks.{part}.conv", share, share, kernel)
        take(f"{name}_out", f"{stored}.tdnn2.conv", channels, channels)
        take(f"{name}_squeeze", f"{stored}.se_block.conv1", config.enc_se_channels, channels)
        take(f"{name}_excite", f"{stored}.se_block.conv2", channels, config.enc_se_channels)
    take("join", "mfa.conv", joined, joined, kernels[-1])
    take("attend", "asp.tdnn.conv", config.enc_attention_channels, 3 * joined)
    take("score", "asp.conv", joined, config.enc_attention_channels)
    take("last", "fc", width, 2 * joined)
    return tensors


def _mel_filters(bands: int, rate: int) -> Tensor:
    """Triangles [bands, frequencies] of unit area, up to half the rate, on Slaney's scale.

    That scale is linear up to 15 mels at 1 kHz, and then takes 27 mels for each factor of 6.4.
    """
    step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(rate / 2000) / step, bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels / 15, ((mels - 15) * step).exp())[:, None] * 1000
    low = edges[:-2]
    peak = edges[1:-1]
    high = edges[2:]
    hertz = torch.linspace(0, rate / 2, _FFT // 2 + 1, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()
