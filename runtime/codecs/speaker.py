"""A clip to a speaker embedding, by a log mel and an ECAPA-TDNN. It runs once a voice, so it is plain PyTorch.

Signals are float32 [time, channels]. A convolution is a gather and a product, since convolution libraries plan anew
for each length. `recipes.codecs.speaker` names the weights.
"""

from collections.abc import Mapping
from itertools import count, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Codec
from ..execution.executor import Executor

_OVERLAP = 4  # the mel's windows that each sample lies in


def speaker_embedding(executor: Executor, codec: Codec, waveform: Tensor) -> Tensor | None:
    """[channels, samples] -> [width] on the host. The weights load on first use."""
    if codec.speaker_encoder is None:
        return None
    encoder = Ecapa({name: executor.weight(stored) for name, stored in codec.speaker_encoder.weights.items()})
    if waveform.shape[1] < encoder.fewest_samples:
        least = -(-1000 * encoder.fewest_samples // codec.sample_rate)
        raise Error(f"The clip is shorter than the {least} ms that the speaker encoder needs. Give a few seconds.")
    return encoder.embed(encoder.log_mel(waveform.mean(0).to(executor.device))).cpu()


class Ecapa:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._dilations: list[int] = weights["dilations"].tolist()
        self._window = 2 * (weights["mel"].shape[1] - 1)
        self._hop = self._window // _OVERLAP

    @property
    def fewest_samples(self) -> int:
        """Padding reflects a signal, which must therefore be longer than any convolution reaches."""
        blocks = (f"block{index}_part0" for index in range(len(self._dilations) - 2))
        layers = zip(("first", *blocks, "join"), self._dilations, strict=True)
        reach = max(self._weights[name].shape[1] // 2 * dilation for name, dilation in layers if name in self._weights)
        return max((reach + 1) * self._hop, self._window // 2)

    def log_mel(self, samples: Tensor) -> Tensor:
        """[samples] -> [samples // hop, bands]."""
        margin = (self._window - self._hop) // 2
        frames = F.pad(samples[None], (margin, margin), "reflect")[0].unfold(0, self._window, self._hop)
        spectrum = torch.fft.rfft(frames * torch.hann_window(self._window, dtype=frames.dtype, device=frames.device))
        magnitudes = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        return F.linear(magnitudes, self._weights["mel"]).clamp(min=1e-5).log()

    def embed(self, mel: Tensor) -> Tensor:
        first, *dilations, last = self._dilations
        x = self._convolve(mel, "first", first).relu()
        outputs = []
        for index, dilation in enumerate(dilations):
            x = x + self._block(x, f"block{index}", dilation)
            outputs.append(x)
        x = self._convolve(torch.cat(outputs, dim=1), "join", last).relu()
        overall = _mean_and_deviation(x, 1 / len(x)).expand(len(x), -1)
        scores = self._convolve(self._convolve(torch.cat((x, overall), dim=1), "attend").relu().tanh(), "score")
        return self._convolve(_mean_and_deviation(x, scores.softmax(0)), "last")[0]

    def _block(self, x: Tensor, name: str, dilation: int) -> Tensor:
        """Res2Net, in which each share of the channels takes in the result of the one before, and squeeze-excite."""
        layers = list(takewhile(self._weights.__contains__, (f"{name}_part{index}" for index in count())))
        shares = list(self._convolve(x, f"{name}_in").relu().chunk(len(layers) + 1, dim=1))
        for index, layer in enumerate(layers, start=1):
            taken = shares[index] if index == 1 else shares[index] + shares[index - 1]
            shares[index] = self._convolve(taken, layer, dilation).relu()
        x = self._convolve(torch.cat(shares, dim=1), f"{name}_out").relu()
        squeezed = self._convolve(x.mean(0, keepdim=True), f"{name}_squeeze").relu()
        return x * self._convolve(squeezed, f"{name}_excite").sigmoid()

    def _convolve(self, x: Tensor, name: str, dilation: int = 1) -> Tensor:
        """By a weight [out, kernel, in], keeping the length by reflecting both ends."""
        weight = self._weights[name]
        reach = weight.shape[1] // 2 * dilation
        if reach:
            padded = F.pad(x.T, (reach, reach), "reflect").T
            x = padded.unfold(0, 2 * reach + 1, 1)[:, :, ::dilation].transpose(1, 2).flatten(1)
        return F.linear(x, weight.flatten(1).float(), self._weights[f"{name}_bias"].float())


def _mean_and_deviation(x: Tensor, weights: Tensor | float) -> Tensor:
    """Over time, under weights that sum to 1: [1, 2 * channels]."""
    mean = (weights * x).sum(0, keepdim=True)
    variance = (weights * (x - mean).square()).sum(0, keepdim=True)
    return torch.cat((mean, variance.clamp(min=1e-12).sqrt()), dim=1)
