"""Settings, slots and failures, through the public calls."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from support import GREEDY, NANO, NANO_DATA, TEXT, assert_within, free_slots

import framekiln
from framekiln.runtime.execution.state import State
from framekiln.runtime.stepwise.settings import uniforms

SHORT = {"seed": 1, "min_frames": 10, "max_frames": 10}
ROWS = NANO_DATA["plain_en.input"]


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        (" \n", {}, "empty"),
        ("... 🌧", {}, "nothing to say"),
        ("a\udcff", {}, "not valid Unicode"),
        (None, {}, "text or an int64 tensor"),
        (ROWS.float(), {}, "int64"),
        (ROWS[:, :3], {}, r"\[rows, 7\]"),
        (ROWS[:0], {}, "empty"),
        (ROWS + 1, {}, "row 0 holds 65"),
        (ROWS, {"voice": NANO / "reference.wav"}, "already rows"),
        ("river " * 300, {"max_text_tokens": 0}, "context of 256"),
        (TEXT, {"temprature": 1}, "Did you mean 'temperature'"),
        (TEXT, {"temperature": -1}, "temperature must be"),
        (TEXT, {"temperature": float("nan")}, "temperature must be"),
        (TEXT, {"temperature": "hot"}, "temperature must be"),
        (TEXT, {"temperature": [1, 1]}, "each of the 6 codebooks"),
        (TEXT, {"top_k": 2.5}, "whole number"),
        (TEXT, {"top_p": 0}, "top_p must be"),
        (TEXT, {"stop_top_p": 1.5}, "stop_top_p must be"),
        (TEXT, {"repetition_penalty": 0}, "repetition_penalty must be"),
        (TEXT, {"seed": -1}, "seed must be"),
        (TEXT, {"n_vq": 7}, "from 1 to 6"),
        (TEXT, {"max_frames": 0}, "max_frames must be"),
        (TEXT, {"min_frames": 9, "max_frames": 8}, "more than max_frames"),
        (TEXT, {"transcript": "Hello."}, "no clip"),
        (TEXT, {"voice": NANO / "cases.json"}, "as audio"),
        (TEXT, {"voice": NANO / "cases.safetensors"}, "saved voice"),
        (TEXT, {"voice": framekiln.Voice(torch.full((4, 6), 64))}, "from 0 to 63"),
        (TEXT, {"voice": framekiln.Voice(torch.zeros((4, 2), dtype=torch.int64))}, "2 codebooks"),
    ],
)
def test_bad_requests(cpu_nano, prompt, settings, message):
    with pytest.raises(framekiln.Error, match=message):
        cpu_nano.generate(prompt, **settings)
    assert len(free_slots(cpu_nano)) == 3


def test_a_stream_refuses_when_it_is_called(cpu_nano):
    with pytest.raises(framekiln.Error, match="top_p"):
        cpu_nano.stream(TEXT, top_p=2)


def test_draws_depend_on_seed_part_step_and_channel_alone():
    draws = uniforms(5, 0, 4000, 7)
    assert torch.equal(uniforms(5, 0, 3, 7), draws[:3])
    assert not (uniforms(6, 0, 3, 7) == draws[:3]).any()
    assert not (uniforms(5, 1, 3, 7) == draws[:3]).any()
    assert 0 <= draws.min() <= draws.max() < 1
    assert (draws.histc(10, 0, 1) / draws.numel() - 0.1).abs().max() < 0.01


def test_every_way_of_giving_a_voice(cpu_nano, tmp_path):
    clip, transcript = NANO / "reference.wav", "We hear birds. "
    wanted = cpu_nano.speak(TEXT, clip, transcript, **SHORT).waveform
    voice = cpu_nano.encode_voice(clip, transcript)
    voice.save(tmp_path / "voice")
    for given in (voice, tmp_path / "voice", str(tmp_path / "voice")):
        assert torch.equal(cpu_nano.speak(TEXT, given, **SHORT).waveform, wanted)


def test_without_a_voice_later_chunks_clone_the_first(cpu_nano):
    first, second = "Fires sing red.", "Frame my after a glow."
    settings = GREEDY | {"min_frames": 6, "max_frames": 6}
    opening = cpu_nano.generate(first, **settings).codes
    rest = cpu_nano.generate(second, voice=framekiln.Voice(opening), **settings).codes
    whole = cpu_nano.generate(f"{first} {second}", max_text_tokens=10, **settings).codes
    assert torch.equal(whole, torch.cat((opening, rest)))


def test_min_frames_holds_off_the_stop(cpu_nano):
    output = cpu_nano.generate(NANO_DATA["stops_early.input"], min_frames=6, max_frames=6, **GREEDY)
    assert len(output.codes) == 6
    assert torch.equal(output.codes[:4], NANO_DATA["stops_early.codes"])


def test_stopping_at_once_gives_no_audio(cpu_nano):
    spoken = (cpu_nano.speak(TEXT, seed=seed, stop_temperature=1000, max_frames=1) for seed in range(20))
    silent = next(audio for audio in spoken if audio.finish_reason == "stop")
    assert silent.waveform.shape == (2, 0)


def test_streams_interleave_and_give_their_slots_back(nano):
    wanted = [nano.speak(text, **SHORT).waveform for text in (TEXT, "Bring bread.", "Sing.")]
    streams = [nano.stream(text, **SHORT) for text in (TEXT, "Bring bread.", "Sing.")]
    pieces = [[next(stream)] for stream in streams]
    streams.pop().close()
    assert_within(nano.speak("Sing.", **SHORT).waveform, wanted[2], 0)
    for _ in range(3):
        for own, stream in zip(pieces, streams, strict=False):
            own += islice(stream, 1)  # a GPU gives fewer pieces
    for own, waveform in zip(pieces[:2], wanted, strict=False):
        assert torch.equal(torch.cat([piece.waveform for piece in own], dim=1), waveform)
    assert len(free_slots(nano)) == 3


def test_threads_share_a_model(nano):
    def speak(seed):
        return nano.speak(TEXT, **SHORT | {"seed": seed}).waveform

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(speak, range(8))), map(speak, range(8))))


def test_the_host_application_does_not_change_the_output(nano):
    wanted = nano.speak(TEXT, **SHORT).waveform
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode():
            assert torch.equal(nano.speak(TEXT, **SHORT).waveform, wanted)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    wanted *= 2  # results are ordinary tensors


def test_a_request_that_goes_non_finite_fails_alone(built, nano_options, device):
    model = framekiln.load(built("nano", NANO / "checkpoint", device=device, **nano_options))
    with model._executor.active():
        model._executor.weight("embed.table")[511] = torch.nan
    poisoned = NANO_DATA["voice_clone.input"].clone()
    poisoned[20, 0] = 511
    bad, good = model.generate_many([poisoned, ROWS], max_frames=14, **GREEDY)
    assert (bad.finish_reason, good.codes.tolist()) == ("error", NANO_DATA["plain_en.codes"].tolist())
    with pytest.raises(framekiln.Error, match="NaN"):
        model.generate(poisoned)
    for output in model.generate_many([ROWS] * 3, max_frames=14, **GREEDY):  # every slot is fit for use again
        assert torch.equal(output.codes, NANO_DATA["plain_en.codes"])


def test_compiled_code_never_sees_a_wrong_tensor(cpu_nano):
    lookup = cpu_nano._executor.routine("codec.lookup", State(cpu_nano.manifest.plan, 1, cpu_nano.device))
    rows = torch.zeros((6, 6), dtype=torch.int64)
    for wrong in (rows.T, rows[:, :5].contiguous(), rows.int(), rows[:0]):
        with pytest.raises(framekiln.Error, match="contiguous int64"):
            lookup(rows=wrong)
