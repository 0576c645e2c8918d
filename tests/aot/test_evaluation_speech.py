"""Evaluation with bundles: the fixtures for the plumbing, and the trained voice with Whisper for the verdicts."""

import json
import sys

import pytest
import soundfile
import torch
from support import FIXTURES, NANO, TEXT, edit_tensors, edited_bundle, omnivoice
from support.voice import SENTENCES, VOICE, clip, median_pitch

import framekiln
from framekiln.aot.evaluation import divergence
from framekiln.aot.evaluation.evaluate import open_whisper
from framekiln.aot.evaluation.speaking import record, speak_all
from framekiln.artifacts.bundle import Bundle
from framekiln.artifacts.errors import HubError
from framekiln.artifacts.hub import Repository
from framekiln.cli import demo

QUICK_ASR = "openai/whisper-tiny"


def with_weights(bundle, target, edit):
    return edited_bundle(bundle, target, files=lambda folder: edit_tensors(folder / "weights.safetensors", edit))


def whisper_or_skip(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    return name


def test_refusals_come_before_any_speech(run, cpu_bundle, text_bundle, text_checkpoint, tmp_path, monkeypatch):
    def refusal(*arguments):
        (line,) = run("eval", *arguments, status=2).err.splitlines()
        return line

    mute = edited_bundle(cpu_bundle, tmp_path / "mute", lambda manifest: manifest["plan"].update(codec=None))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "is a text model" in refusal(text_bundle)
    assert "is a text model" in refusal(cpu_bundle, "--baseline", text_bundle)
    assert "has no codec" in refusal(mute)
    assert "is not a Whisper model" in refusal(cpu_bundle, "--asr", text_checkpoint)
    assert "Cannot load the recogniser" in refusal(cpu_bundle, "--asr", tmp_path / "absent")
    assert "Cannot load the recogniser" in refusal(cpu_bundle, "--asr", "acme/absent")
    monkeypatch.setitem(sys.modules, "jiwer", None)
    assert "needs jiwer. Install the eval extra" in refusal(cpu_bundle)


def test_recording_gives_what_speak_gives(cpu_bundle, cpu_nano):
    voice = NANO / "reference.wav"
    recording = record(cpu_bundle, [TEXT, "Warm lamps."], voice=voice, language="French", seed=7)
    for seed, (text, audio) in enumerate(zip(recording.texts, recording.speech.audio, strict=True), start=7):
        torch.testing.assert_close(audio.waveform, cpu_nano.speak(text, voice, seed=seed).waveform, atol=1e-4, rtol=0)


def test_teacher_forcing_follows_the_baselines_own_utterance(cpu_bundle, cpu_nano, tmp_path):
    def follow(bundle):
        return divergence.follow(Bundle.open(bundle), cpu, [TEXT], lessons, {"max_frames": 8})

    def scaled(name, factor):
        return with_weights(cpu_bundle, tmp_path / name, lambda weights: weights["backbone.0.down"].mul_(factor))

    cpu = torch.device("cpu")
    lessons = divergence.teach(Bundle.open(cpu_bundle), cpu, [TEXT], 3, {"max_frames": 8})
    codes = cpu_nano.generate(TEXT, seed=3, max_frames=8).codes
    assert torch.equal(lessons[0].codes[: len(codes), 1:], codes)
    assert 0 == follow(cpu_bundle).nats < follow(scaled("near", 1.01)).nats < follow(scaled("far", -1)).nats


def test_logits_that_are_not_finite_are_a_result(cpu_bundle, tmp_path):
    broken = with_weights(cpu_bundle, tmp_path / "nan", lambda weights: weights["backbone.0.down"].fill_(torch.nan))
    recording = record(broken, ["Hi.", "Lamps.", "Kiln."], baseline=cpu_bundle)
    assert [audio.finish_reason for audio in recording.speech.audio] == ["error"] * 12  # too few, so repeated
    assert "error" not in [audio.finish_reason for audio in recording.baseline.audio]
    assert recording.divergence.nats is None
    assert "not finite" in recording.divergence.reason


def test_a_masked_model_speaks_and_cannot_be_teacher_forced(tmp_path):
    model = omnivoice.eager(tmp_path)
    settings = {"language": "French", "steps": 2}
    (audio,) = speak_all(model, ["Bonjour."], 4, settings)
    assert torch.equal(audio.waveform, model.speak("Bonjour.", seed=4, **settings).waveform)
    assert "masked frames" in divergence.incomparable(model.manifest.plan, model.manifest.plan)


def test_whisper_hears_past_thirty_seconds_and_in_stereo():
    words = (VOICE / "low.txt").read_text(encoding="utf-8")
    waveform = torch.cat((clip("high"), torch.zeros(1, 29 * 24000), clip("low")), dim=1).expand(2, -1)
    whisper = open_whisper(whisper_or_skip(QUICK_ASR))
    heard = whisper.transcribe(framekiln.Audio(waveform, 24000), words * 2)
    assert whisper.normaliser.words(heard)[-2:] == whisper.normaliser.words(words)[-2:]


@pytest.fixture(scope="module")
def word_error_rate():
    whisper = open_whisper(whisper_or_skip("openai/whisper-base"))

    def measure(audio, text):
        edits = whisper.normaliser.edits(text, whisper.transcribe(audio, text))
        return edits.word_errors / edits.words

    return measure


def test_a_paragraph_keeps_its_words_and_its_speaker(voice_bundle, word_error_rate):
    model = framekiln.load(voice_bundle)
    paragraph = " ".join(SENTENCES[:5])
    assert len(model.spoken_text(paragraph)) >= 4
    audio = model.speak(paragraph, seed=0)
    assert word_error_rate(audio, paragraph) <= 0.18
    pitches = [median_pitch(framekiln.Audio(part, 24000)) for part in audio.waveform.chunk(5, dim=1)]
    assert max(pitches) < 150 or min(pitches) > 165  # the two speakers are about an octave apart


def test_the_demo_says_its_sentence(voice_bundle, word_error_rate, tmp_path, monkeypatch, capsys):
    download = Repository.download

    def without_moss(repository, file):
        if "MOSS" in repository._name:
            raise HubError(f"No {file}.")
        return download(repository, file)

    monkeypatch.setattr(Repository, "download", without_moss)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    demo.demo(FIXTURES, tmp_path)
    assert "not a voice to ship" in capsys.readouterr().out
    samples, rate = soundfile.read(tmp_path / "hello.wav", dtype="float32")
    assert word_error_rate(framekiln.Audio(torch.from_numpy(samples)[None], rate), demo.SENTENCE) <= 0.18


@pytest.fixture
def sentences(tmp_path):
    path = tmp_path / "sentences.txt"
    path.write_text("\n".join(SENTENCES[:10]), encoding="utf-8")
    return path


def test_the_voice_is_understood_and_passes_against_itself(run, voice_bundle, sentences, tmp_path):
    options = ["--texts", sentences, "--asr", whisper_or_skip("openai/whisper-base"), "--report", tmp_path, "--json"]
    found = json.loads(run("eval", voice_bundle, "--baseline", voice_bundle, "--baseline-seed", 1000, *options).out)
    assert found["word_error_rate"] <= 0.18
    assert found["passed"] is True
    assert found["divergence"]["nats"] == 0
    lengths = [[utterance["seconds"] for utterance in side["utterances"]] for side in (found, found["baseline"])]
    assert lengths[0] != lengths[1]
    assert (tmp_path / "index.html").read_text(encoding="utf-8").count("<audio") == 20


def test_damaged_weights_fail_in_the_plugin(pytester, voice_bundle, sentences, tmp_path):
    def damage(weights):
        for layer in (1, 2, 3):
            weights[f"backbone.{layer}.out"].zero_()

    damaged = with_weights(voice_bundle, tmp_path / "damaged", damage)
    options = [f"--framekiln-bundle={damaged}", f"--framekiln-texts={sentences}", "-k", "speech"]
    pytester.runpytest_inprocess(*options).stderr.fnmatch_lines(["*needs --framekiln-baseline or --framekiln-max-wer*"])
    options += [f"--framekiln-baseline={voice_bundle}", f"--framekiln-asr={whisper_or_skip(QUICK_ASR)}"]
    result = pytester.runpytest_inprocess(*options, "--framekiln-max-wer=0.18")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["The word error rate is *, above the bound of 18.0%.", "Word errors rose from *"])
