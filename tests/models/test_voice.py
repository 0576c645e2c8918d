"""Real speech: the trained voice with the released Mimi, against its training code and transformers."""

import itertools

import pytest
import torch
from support import GREEDY, assert_within, name_of
from support.voice import (
    SENTENCES,
    VOICE,
    VOICE_CASES,
    VOICE_DATA,
    build_voice,
    clip,
    median_pitch,
    reference_mimi,
)

import framekiln
from framekiln.aot.eager import eager_executor
from framekiln.artifacts.bundle import Bundle
from framekiln.runtime.codecs.kinds import open_codec
from framekiln.runtime.codecs.protocol import Span
from framekiln.runtime.execution.loader import choose_build, compiled_executor

BOUND = 1e-4  # on each sample, against transformers in float32
PITCHES = {"high": (165, 280), "low": (85, 150)}  # Hz. The clips have two speakers, about an octave apart.
# Real speech, and longer than the 125 frames of Mimi's attention window.
LONG_CODES = torch.cat([VOICE_DATA[f"{case['name']}.codes"] for case in VOICE_CASES["greedy"]] * 2)


@pytest.fixture(
    scope="module",
    params=[("cpu", None), ("cpu", "onnx"), pytest.param(("cuda", None), marks=pytest.mark.gpu)],
    ids=["cpu", "onnx", "cuda"],
)
def bundle(request, built, voice_bundle):
    device, backend = request.param
    return build_voice(built, device, backend=backend)


@pytest.fixture(scope="module")
def model(bundle):
    return framekiln.load(bundle)


@pytest.fixture(scope="module")
def executor(bundle):
    opened = Bundle.open(bundle)
    return compiled_executor(opened, *choose_build(opened))


@pytest.fixture(scope="module")
def long_audio():
    with torch.no_grad():
        return reference_mimi().decode(LONG_CODES.T[None]).audio_values[0]


@pytest.mark.parametrize("case", VOICE_CASES["greedy"], ids=name_of)
def test_greedy_codes_and_audio(model, case):
    voice = case["reference_wav"] and VOICE / case["reference_wav"]
    settings = GREEDY | {"voice": voice, "transcript": case["transcript"], "max_text_tokens": 0}
    output = model.generate(case["text"], **settings)
    assert torch.equal(output.codes, VOICE_DATA[f"{case['name']}.codes"])
    assert output.finish_reason == "stop"
    wanted = VOICE_DATA[f"{case['name']}.waveform"]
    assert_within(model.speak(case["text"], **settings).waveform, wanted, BOUND)
    assert_within(torch.cat([piece.waveform for piece in model.stream(case["text"], **settings)], 1), wanted, BOUND)


def test_a_whole_decode_past_the_window(model, long_audio):
    assert len(LONG_CODES) > model.manifest.plan.codec.window + 8
    assert_within(model.decode(LONG_CODES).waveform, long_audio, BOUND)


@pytest.mark.parametrize("codebooks", [1, 3])
def test_fewer_codebooks(model, codebooks):
    codes = LONG_CODES[:11, :codebooks]
    with torch.no_grad():
        wanted = reference_mimi().decode(codes.T[None]).audio_values[0]
    assert_within(model.decode(codes).waveform, wanted, BOUND)


def test_a_decode_in_any_chunking_in_a_slot_that_was_used(executor, long_audio):
    sizes = itertools.cycle([1, 1, 2, 7, 3, 19, 8, 5])
    pieces = []
    position = 0
    with executor.active():
        codec = open_codec(executor, executor.plan.codec, 2, executor.graphs())
        for state in codec.state.tensors.values():
            state.fill_(torch.nan)
        codec.decode_many([Span(1, 0, LONG_CODES.flip(0)[:13])])
        while position < len(LONG_CODES):
            codes = LONG_CODES[position : position + next(sizes)]
            pieces += codec.decode_many([Span(1, position, codes)])
            position += len(codes)
    assert_within(torch.cat(pieces, dim=1), long_audio, BOUND)


def test_streams_that_share_calls_sound_as_they_do_alone(model, executor, monkeypatch):
    """Only a GPU's programs mix streams, so on a CPU the eager ones stand in."""
    on_cpu = executor.device.type == "cpu"
    if on_cpu:
        monkeypatch.setattr("framekiln.runtime.execution.executor.Executor.most_sequences", lambda *_: 20)
        executor = eager_executor(executor.plan, executor.device, executor.weight)
    frames = 14 if on_cpu else len(LONG_CODES)
    streams = [LONG_CODES.roll(9 * slot, 0)[:frames] for slot in range(3 if on_cpu else 9)]
    heard = [[] for _ in streams]
    positions = [0] * len(streams)
    generator = torch.Generator().manual_seed(0)
    with executor.active():
        codec = open_codec(executor, executor.plan.codec, len(streams), executor.graphs())
        assert codec.mixes
        while min(positions) < frames:
            spans = []
            for slot in torch.randint(len(streams), (2 * len(streams),), generator=generator).tolist():
                codes = streams[slot][positions[slot] :][: torch.randint(11, (), generator=generator)]
                spans.append(Span(slot, positions[slot], codes))
                positions[slot] += len(codes)
            for span, waveform in zip(spans, codec.decode_many(spans), strict=True):
                heard[span.slot].append(waveform)
    for pieces, codes in zip(heard, streams, strict=True):
        assert_within(torch.cat(pieces, dim=1), model.decode(codes).waveform, BOUND if on_cpu else 0)


@pytest.mark.parametrize("name", PITCHES)
def test_the_clips_encode_to_their_codes(model, name):
    assert torch.equal(model.encode_voice(VOICE / f"{name}.wav").codes, VOICE_DATA[f"{name}.codes"])


def test_encoding_past_the_window_with_a_partial_frame(model):
    waveform = torch.cat([clip("high"), clip("low")] * 3, dim=1)[:, :-777]
    with torch.no_grad():
        wanted = reference_mimi().encode(waveform[None], num_quantizers=8).audio_codes[0].T
    codes = model.encode_voice((waveform, 24000)).codes
    assert codes.shape == wanted.shape == (138, 8)
    assert (codes != wanted).any(1).sum() <= 1  # a near tie, which changes the rest of its frame


@pytest.mark.parametrize("name", PITCHES)
def test_a_clone_has_its_clips_pitch(model, name):
    low, high = PITCHES[name]
    assert low < median_pitch(framekiln.Audio(clip(name), 24000)) < high
    for seed, text in enumerate(SENTENCES[:2]):
        assert low < median_pitch(model.speak(text, VOICE / f"{name}.wav", seed=seed)) < high


def test_a_bundle_with_mimi_is_format_2(bundle):
    described = framekiln.inspect(bundle)
    assert (described["format"], described["codec"]["source"]) == (2, "kyutai/mimi")
