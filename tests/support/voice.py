"""kiln-voice, the one speech model here with trained weights, and the released Mimi that decodes it."""

import json
from functools import cache

import pytest
import soundfile
import torch
from safetensors.torch import load_file

from framekiln.artifacts.errors import HubError
from framekiln.recipes.released import MIMI
from support import FIXTURES

VOICE = FIXTURES / "kiln-voice"
VOICE_CASES = json.loads((VOICE / "cases.json").read_text(encoding="utf-8"))
VOICE_DATA = load_file(VOICE / "cases.safetensors")
SENTENCES = (VOICE / "sentences.txt").read_text(encoding="utf-8").splitlines()


def build_voice(built, device, **options):
    try:
        return built("voice", VOICE / "checkpoint", device=device, dtype="float32", **options)
    except HubError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")


@cache
def reference_mimi():
    import transformers

    return transformers.MimiModel.from_pretrained(MIMI).eval()


def clip(name):
    """[1, samples] at 24 kHz."""
    return torch.from_numpy(soundfile.read(VOICE / f"{name}.wav", dtype="float32")[0])[None]


def median_pitch(audio):
    """In Hz, over the voiced windows of 40 ms, by the first deep dip of YIN's normalised difference."""
    rate = audio.sample_rate
    longest = rate // 60
    windows = audio.waveform.mean(0).double().unfold(0, rate // 25 + longest, rate // 100)
    windows = windows[windows.square().mean(1) > 0.1 * windows.square().mean()]
    shifted = windows.unfold(1, rate // 25, 1)
    difference = torch.stack([(rows[1:] - rows[0]).square().sum(1) for rows in shifted])
    normalised = difference * torch.arange(1, longest + 1) / difference.cumsum(1)
    dips = (normalised[:, 1:-1] < 0.2) & (normalised[:, 1:-1] <= normalised[:, 2:])
    periods = 2 + dips[dips.any(1)].int().argmax(1)
    return rate / periods.median().item()
