"""A clip to codes, by the Higgs tokenizer's encoder. It runs once a voice, so it is plain PyTorch.

Signals are float32 [1, channels, time], and rows [time, width]. `recipes.codecs.higgs` names the weights.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import Codec, Encoder

_DILATIONS = (1, 3, 9)
_ZEROS = 6  # this and the next are those of the resampler that the codec was trained with
_ROLLOFF = 0.99
_HUBERT_PAD = 160


def resample(signal: Tensor, source: int, target: int) -> Tensor:
    """By a Hann-windowed sinc. Another filter would give other codes."""
    down = source // math.gcd(source, target)
    up = target // math.gcd(source, target)
    if down == up:
        return signal
    cutoff = min(down, up) / down * _ROLLOFF
    reach = math.ceil(_ZEROS / cutoff)
    taps = torch.arange(-reach, reach + down, dtype=torch.float64)
    phases = torch.arange(up, dtype=torch.float64)
    distance = ((taps - phases[:, None] * down / up) * cutoff).clamp(-_ZEROS, _ZEROS)
    kernels = cutoff * distance.sinc() * (distance * math.pi / (2 * _ZEROS)).cos().square()
    phased = F.conv1d(F.pad(signal, (reach, reach + down)), kernels[:, None].to(signal), stride=down)
    return phased.transpose(1, 2).reshape(1, 1, -1)[:, :, : math.ceil(signal.shape[2] * up / down)]


class HiggsEncoder:
    def __init__(self, codec: Codec, spec: Encoder, weights: Mapping[str, Tensor]) -> None:
        self._codec = codec
        self._spec = spec
        self._weights = weights

    def encode(self, samples: Tensor) -> Tensor:
        """[samples] -> codes [whole frames, codebooks] on the host."""
        x = self.latents(samples)
        columns = []
        for k in range(self._codec.codebooks):
            code, x = self.quantize(k, x)
            columns.append(code)
        return torch.stack(columns, dim=1).cpu()

    def latents(self, samples: Tensor) -> Tensor:
        frames = len(samples) // self._codec.hop
        signal = samples[None, None, : frames * self._codec.hop].to(self._weights["join"].device)
        return self._linear(torch.cat((self._acoustic(signal), self._semantic(signal)), dim=1)[0].T, "join")

    def quantize(self, k: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """One round: the nearest code of each row, and what it leaves."""
        table = self._weights[f"round{k}_table"]
        query = self._linear(x, f"round{k}_in")
        code = (table.square().sum(1) - 2 * query @ table.T).argmin(1)
        return code, x - self._linear(table[code], f"round{k}_out")

    def _acoustic(self, signal: Tensor) -> Tensor:
        x = self._convolve(signal, "first")
        for down in self._numbered("down"):
            for dilation in _DILATIONS:
                wide = f"{down}_wide{dilation}"
                narrow = f"{down}_narrow{dilation}"
                x = x + self._convolve(
                    self._snake(self._convolve(self._snake(x, wide), wide, dilation), narrow), narrow
                )
            weight, bias = self._pair(down)
            stride = weight.shape[2] // 2
            x = F.conv1d(self._snake(x, down), weight, bias, stride, (stride + 1) // 2)
        return self._convolve(self._snake(x, "last"), "last")

    def _semantic(self, signal: Tensor) -> Tensor:
        codec = self._codec
        spec = self._spec
        steps_a_frame = codec.hop * spec.sample_rate // (codec.sample_rate * math.prod(spec.strides))
        rows = self._hubert(F.pad(resample(signal, codec.sample_rate, spec.sample_rate), (_HUBERT_PAD, _HUBERT_PAD)))
        x = self._convolve(rows[::steps_a_frame].T[None], "meaning")
        for block in self._numbered("meaning"):
            for unit, dilation in enumerate(spec.dilations):
                inner = self._convolve(F.elu(x), f"{block}_wide{unit}", dilation)
                x = x + self._convolve(F.elu(inner), f"{block}_narrow{unit}")
            x = self._convolve(x, block)
        return x

    def _hubert(self, x: Tensor) -> Tensor:
        """The mean of its hidden states."""
        for index, stride in enumerate(self._spec.strides):
            x = F.conv1d(x, self._weights[f"feature{index}"], stride=stride)
            x = F.gelu(x if index else F.group_norm(x, x.shape[1], *self._pair("feature_norm")))
        x = self._linear(self._norm(x[0].T, "project_norm"), "project")
        weight, bias = self._pair("place")
        places = F.conv1d(x.T[None], weight, bias, padding=weight.shape[2] // 2, groups=x.shape[1] // weight.shape[1])
        states = [x := self._norm(x + F.gelu(places[0].T[: len(x)]), "place_norm")]
        for layer in self._numbered("layer", "_qkv"):
            q, k, v = self._linear(x, f"{layer}_qkv").view(len(x), 3, self._spec.heads, -1).permute(1, 2, 0, 3)
            mixed = (q @ k.transpose(1, 2) * q.shape[2] ** -0.5).softmax(-1) @ v
            x = self._norm(x + self._linear(mixed.transpose(0, 1).flatten(1), f"{layer}_out"), f"{layer}_norm1")
            inner = F.gelu(self._linear(x, f"{layer}_up"))
            states.append(x := self._norm(x + self._linear(inner, f"{layer}_down"), f"{layer}_norm2"))
        return torch.stack(states).mean(0)

    def _numbered(self, stem: str, suffix: str = "") -> Iterator[str]:
        return takewhile(lambda name: name + suffix in self._weights, (f"{stem}{index}" for index in count()))

    def _pair(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._weights[name], self._weights.get(f"{name}_bias")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, *self._pair(name))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[1:], *self._pair(name), self._spec.eps)

    def _convolve(self, x: Tensor, name: str, dilation: int = 1) -> Tensor:
        weight, bias = self._pair(name)
        return F.conv1d(x, weight, bias, padding=weight.shape[2] // 2 * dilation, dilation=dilation)

    def _snake(self, x: Tensor, name: str) -> Tensor:
        alpha = self._weights[f"{name}_alpha"]
        return x + (alpha * x).sin().square() / (alpha + 1e-9)
