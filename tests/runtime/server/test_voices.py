"""Voices by name: a folder as people fill it, uploads, and the speaker of a server that has none."""

import errno
import json
import os
import shutil
import unicodedata
from pathlib import Path

import av
import openai
import pytest
import torch
from support import TEXT
from support.server import CLIP, serving
from support.voice import SENTENCES, median_pitch

import framekiln
from framekiln.runtime.server.voices import Voices

DECOMPOSED = unicodedata.normalize("NFD", "José")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("voices")


@pytest.fixture(scope="module")
def server(cpu_bundle, folder):
    with serving(cpu_bundle, voices=folder, voice_objects=True) as server:
        yield server


def convert(target, codec):
    with av.open(CLIP) as source, av.open(target, "w") as file:
        stream = file.add_stream(codec, 48000, layout="mono")
        for frame in (*source.decode(audio=0), None):
            file.mux(stream.encode(frame))


def test_a_folder_is_read_or_skipped_with_a_note(server, tmp_path, caplog):
    latin_1 = os.fsdecode(b"Ren\xe9.wav")
    for name in ("anna.wav", "BEN.WAV", f"{DECOMPOSED}.wav", "मीरा.wav", "old.wav", "blank.wav", latin_1):
        shutil.copy(CLIP, tmp_path / name)
    convert(tmp_path / "anna.mp3", "libmp3lame")
    convert(tmp_path / "whatsapp.opus", "libopus")
    convert(tmp_path / "memo.m4a", "aac")
    contents = {
        "anna.TXT": b"We hear birds.\r\n",
        "BEN.txt": "Café rain.".encode("utf-16"),
        "José.txt": "Sing.".encode("utf-8-sig"),
        "old.txt": "Café rain.".encode("latin-1"),
        "blank.txt": b"\n",
        "._anna.wav": b"\0\5\x16\7",
        "torn.wav": b"RIFF",
        "notes.md": b"# Voices",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "folder.wav").mkdir()
    voices = Voices(server.model, tmp_path)
    assert {name: voices.get(name).transcript for name in voices.names()} == {
        "BEN": "Café rain.",
        "José": "Sing.",
        "anna": "We hear birds.",
        "blank": None,
        "memo": None,
        "whatsapp": None,
        "मीरा": None,
    }
    assert torch.equal(voices.get("anna").codes, voices.get(DECOMPOSED).codes)
    skipped = ["._anna.wav", "anna.mp3", "notes.md", "old.wav", "torn.wav", latin_1]
    assert sorted(record.args[0] for record in caplog.records) == sorted(skipped)


@pytest.mark.parametrize("name", ["हिन्दी आवाज़", "เสียงผู้หญิง", DECOMPOSED, "علی\u200cرضا", "é" * 50])
def test_names_in_any_script(server, name):
    voice = server.upload(name)
    assert (voice.id, voice.object, voice.type, voice.created_at > 0) == (name, "audio.voice", "audio_sample", True)
    (listed,) = json.loads(server.ask(path="/v1/audio/voices")[1])["voices"]
    for spelling in (listed["id"], unicodedata.normalize("NFD", name)):
        assert server.ask({"input": TEXT, "voice": spelling, "max_frames": 1})[0] == 200
        with pytest.raises(openai.ConflictError):
            server.upload(spelling)
    deleted = server.client().audio.voices.delete(name)
    assert (deleted.object, deleted.deleted) == ("audio.voice.deleted", True)


@pytest.mark.parametrize("name", ["a" * 51, ".hidden", "a/b", "a\nb", "\u0301", "a" + "\u0301" * 200])
def test_names_that_are_refused(server, name):
    with pytest.raises(openai.BadRequestError, match="1 to 50 letters"):
        server.upload(name)


def test_an_upload_s_transcript_has_a_limit(server):
    with pytest.raises(openai.BadRequestError, match="ref_text: String should have at most 4096"):
        server.upload("anna", ref_text="a" * 100_000)


@pytest.mark.parametrize(("number", "status"), [(errno.ENOSPC, 507), (errno.EROFS, 500)])
def test_a_failing_disk_is_the_server_s_fault_and_shows_no_path(server, folder, monkeypatch, caplog, number, status):
    def fail(path, content):
        raise OSError(number, os.strerror(number), str(path))

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(openai.InternalServerError) as refused:
        server.upload("anna")
    assert (refused.value.status_code, str(folder) in refused.value.message) == (status, False)
    assert (str(folder) in caplog.text, list(folder.iterdir())) == (True, [])


def test_a_voice_that_another_server_replaces_is_read_again(server, folder):
    for frames in (3, 4):
        framekiln.Voice(torch.zeros((frames, 4), dtype=torch.int64)).save(folder / "shared.voice")
        assert len(server.service.voices.get("shared").codes) == frames
    server.service.voices.remove("shared")


def test_with_no_default_a_name_keeps_one_speaker(voice_bundle):
    """The trained voice has a high and a low speaker, and with no clip picks one by chance."""
    with serving(voice_bundle) as server:
        requests = [
            {"input": text, "voice": "alloy", "response_format": "pcm", "max_frames": 12} for text in SENTENCES[:8]
        ]
        heard = [torch.frombuffer(bytearray(server.ask(request)[1]), dtype=torch.int16) for request in requests]
    assert len({median_pitch(framekiln.Audio(samples[None] / 32768, 24000)) > 160 for samples in heard}) == 1
