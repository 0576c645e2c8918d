"""`speed` and `loudness`."""

import asyncio
import math

import numpy as np
import pytest
import torch
from support import TEXT, assert_within, omnivoice
from support.speech import frames, stored_nano

import framekiln
from framekiln.runtime.effects import EffectChain, Effects, at_loudness, loudness

RATE = 24000
LONG = f"{TEXT} We hear the morning birds."


def tone(hertz, seconds, rate=RATE):
    return np.sin(2 * math.pi * hertz * np.arange(int(seconds * rate)) / rate).astype(np.float32)[None]


def joined(pieces):
    return torch.cat([piece.waveform for piece in pieces], dim=1)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    audio = framekiln.Audio(torch.from_numpy(tone(220, 2)), RATE, "stop")
    (paced,) = EffectChain(Effects(speed)).apply(audio)
    assert paced.waveform.shape[1] == round(2 * RATE / speed)
    spectrum = np.abs(np.fft.rfft(paced.waveform[0].numpy()))
    assert spectrum.argmax() / paced.seconds == pytest.approx(220, abs=3)


@pytest.mark.parametrize("effects", [{"speed": 1.5}, {"loudness": -30}, {"speed": 0.5, "loudness": -20}])
def test_a_stream_has_the_samples_and_segments_of_the_whole(effects):
    async def read(handle):
        return [piece async for piece in handle]

    model = stored_nano()
    settings = frames(9, max_text_tokens=16, **effects)
    whole = model.speak(LONG, **settings)
    speed = effects.get("speed", 1)
    assert whole.seconds == pytest.approx((0.72 + 0.24 + 0.72) / speed, abs=1e-3)
    assert [segment.end for segment in whole.segments] == pytest.approx([0.72 / speed, whole.seconds], abs=1e-3)
    for pieces in (list(model.stream(LONG, **settings)), asyncio.run(read(model.submit(LONG, **settings)))):
        assert_within(joined(pieces), whole.waveform, 0)
        assert tuple(segment for piece in pieces for segment in piece.segments) == whole.segments
        assert pieces[-1].finish_reason == "length"
    assert joined(model.stream(iter(LONG), **settings)).shape == whole.waveform.shape


def test_codes_have_no_speed():
    with pytest.raises(framekiln.Error, match="not its codes"):
        stored_nano().generate(TEXT, speed=2)


@pytest.mark.parametrize("rate", [16000, 48000])
def test_the_meter_reads_the_standards_tone(rate):
    """ITU-R BS.1770: a full-scale sine of 997 Hz in one channel is -3.01 LUFS. Silence does not count."""
    sine = tone(997, 10, rate)
    assert loudness(sine, rate) == pytest.approx(-3.01, abs=0.02)
    assert loudness(np.concatenate([sine, sine]), rate) == pytest.approx(0, abs=0.02)
    assert loudness(np.concatenate([sine, 0 * sine], axis=1), rate) == pytest.approx(-3.01, abs=0.1)
    assert loudness(sine[:, : rate // 5], rate) == pytest.approx(-3.01, abs=0.05)
    assert loudness(0 * sine, rate) is loudness(sine[:, :0], rate) is None


def test_a_loud_target_is_met_without_clipping():
    samples = 0.02 * tone(300, 3)
    samples[:, ::6000] = 0.5
    louder = at_loudness(samples, RATE, -14)
    assert louder.shape == samples.shape and np.abs(louder).max() < 0.9
    assert loudness(louder, RATE) == pytest.approx(-14, abs=0.3)


def test_omnivoice_takes_a_loudness(tmp_path):
    audio = omnivoice.eager(tmp_path).speak(TEXT, steps=1, loudness=-30)
    assert loudness(audio.waveform.numpy(), audio.sample_rate) == pytest.approx(-30, abs=0.1)
