"""Reference clips, sound files and saved voices."""

import io
import math

import pytest
import soundfile
import torch
from support import FIXTURES, assert_within

import framekiln
from framekiln.artifacts.manifest import Codec
from framekiln.runtime.audio import read_clip
from framekiln.runtime.voice import is_saved_voice

CODEC = Codec("test", "", 48000, channels=2, hop=3840, codebooks=16, codebook_size=1024, max_chunk=8, window=125)


def tone(rate, seconds=1.0, channels=1):
    return (0.5 * torch.sin(2 * math.pi * 220 * torch.arange(int(rate * seconds)) / rate)).repeat(channels, 1)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_16", 16000, 1),
        ("a.wav", "PCM_24", 44100, 2),
        ("a.wav", "FLOAT", 48000, 6),
        ("ä b.flac", "PCM_16", 22050, 1),
        ("a.ogg", "VORBIS", 48000, 2),
        ("a.mp3", "MPEG_LAYER_III", 44100, 2),
    ],
)
def test_clips_arrive_at_the_codec_rate(tmp_path, name, subtype, rate, channels):
    soundfile.write(tmp_path / name, tone(rate, channels=channels).T.numpy(), rate, subtype)
    found, inner = read_clip(tmp_path / name, CODEC, 100), slice(4000, 44000)
    assert found.shape == (2, 48000)
    assert_within(found[:, inner], tone(48000, channels=2)[:, inner], 0.03 if name[-3:] in ("ogg", "mp3") else 1e-3)


@pytest.mark.parametrize(
    ("waveform", "message"),
    [
        (tone(16000, 0), "empty"),
        (tone(16000, 0.05), "shorter than one frame"),
        (tone(16000) * 0, "silent"),
        (tone(16000, 9), "longer than the 8.1 s"),
        (tone(16000) / 0, "NaN"),
    ],
)
def test_useless_clips_are_named(tmp_path, waveform, message):
    soundfile.write(tmp_path / "clip.wav", waveform.T.numpy(), 16000, "FLOAT")
    with pytest.raises(framekiln.Error, match=rf"clip\.wav .*{message}"):
        read_clip(tmp_path / "clip.wav", CODEC, 100)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("memo.m4a", 2),
        ("safari.mp4", 2),
        ("chrome.webm", 2),
        ("whatsapp.opus", 2),
        ("streamed.flac", 2),
        ("vbr_piped.mp3", 4.05),
    ],
)
def test_recordings_of_phones_browsers_and_pipes_are_read_to_their_end(name, seconds):
    path = FIXTURES / "clips" / name
    found = read_clip(path, CODEC, 100)
    assert found.shape[1] / 48000 == pytest.approx(seconds, abs=0.03)
    assert torch.equal(read_clip(io.BytesIO(path.read_bytes()), CODEC, 100), found)


def encoded(seconds, kind):
    content = io.BytesIO()
    soundfile.write(content, tone(24000, seconds).T.numpy(), 24000, format=kind)
    return content.getvalue()


def test_a_wav_that_states_no_length():
    content = bytearray(encoded(2, "WAV"))
    content[4:8] = content[40:44] = bytes(4)
    assert read_clip(io.BytesIO(content), CODEC, 100).shape == (2, 96000)


def test_a_title_that_is_not_utf8():
    content = encoded(2, "WAV")
    tagged = content[:36] + b"LIST\x12\0\0\0INFOINAM\x06\0\0\0caf\xe9!\0" + content[36:]
    assert torch.equal(*(read_clip(io.BytesIO(own), CODEC, 100) for own in (content, tagged)))


@pytest.mark.parametrize("kind", ["OGG", "MP3", "joined.mp3"])
def test_joined_files_are_read_whole_or_refused(kind):
    stored = kind == "joined.mp3"
    content = (FIXTURES / "clips" / kind).read_bytes() if stored else encoded(1, kind) + encoded(2, kind)
    try:
        assert read_clip(io.BytesIO(content), CODEC, 100).shape[1] > 2.9 * 48000
    except framekiln.Error as error:
        assert "several files joined" in str(error)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(1, "WAV"))
    with pytest.raises(framekiln.Error, match="Cannot read"):
        read_clip(io.BytesIO(b"ffconcat version 1.0\nfile private.wav\n"), CODEC, 100)


def test_unreadable_clips(tmp_path):
    (tmp_path / "notes.wav").write_text("not a sound")
    for clip in (tmp_path / "notes.wav", tmp_path / "absent.wav", tmp_path):
        with pytest.raises(framekiln.Error, match="Cannot read"):
            read_clip(clip, CODEC, 100)
    with pytest.raises(framekiln.Error, match="sample rate"):
        read_clip(tone(16000), CODEC, 100)


@pytest.mark.parametrize("name", ["out.wav", "new/out.FLAC", "out.ogg", "out.mp3"])
def test_saving_clips_the_peaks(tmp_path, name):
    framekiln.Audio(3 * tone(48000, channels=2), 48000).save(tmp_path / name)
    samples, rate = soundfile.read(tmp_path / name, dtype="float32")
    assert rate == 48000
    assert (torch.from_numpy(samples).T - (3 * tone(48000)).clamp(-1, 1)).abs().mean() < 0.02


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (tmp_path / "out.mp3").write_text("old")
    with pytest.raises(framekiln.Error, match="2400 Hz"):
        framekiln.Audio(tone(2400), 2400).save(tmp_path / "out.mp3")
    with pytest.raises(framekiln.Error, match=r"Did you mean '\.wav'"):
        framekiln.Audio(tone(2400), 2400).save(tmp_path / "out.wave")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.mp3", "old")]


def test_a_saved_voice_is_whole(tmp_path):
    voice, path = framekiln.Voice(torch.arange(12).view(4, 3), "Grüß Gott. ", "abc"), tmp_path / "voice.wav"
    voice.save(path)
    loaded = framekiln.Voice.load(path)
    assert is_saved_voice(path)
    assert (loaded.codes.tolist(), loaded.transcript, loaded.codec) == (voice.codes.tolist(), "Grüß Gott. ", "abc")
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(framekiln.Error, match="not a readable saved voice"):
        framekiln.Voice.load(path)
