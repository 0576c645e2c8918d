"""A whole text through `speak`: progress, resuming, subtitles and retries."""

import re
import weakref
from dataclasses import replace

import pytest
import soundfile
import torch
from support import NANO, TEXT, assert_within, omnivoice
from support.speech import BUNDLE, frames, stored_nano

import framekiln
from framekiln import Segment
from framekiln.runtime.audio import SoundWriter
from framekiln.runtime.narration.parts import Parts
from framekiln.runtime.narration.subtitles import write_subtitles
from framekiln.runtime.outfiles import exclusive
from framekiln.runtime.scheduling.handle import Handle

BOOK = "# Rain\n\nDr. Green has **2** old lamps. We hear the morning birds.\n\n- warm bread\n- green tea\n\nThe end\n"
SENTENCES = ["Rain", "Dr. Green has 2 old lamps.", "We hear the morning birds.", "warm bread", "green tea", "The end"]
SHORT = ("--min-frames", 3, "--max-frames", 3, "--max-text-tokens", 24)


@pytest.fixture(autouse=True)
def loaded_once(monkeypatch):
    monkeypatch.setattr("framekiln.cli.running.load_model", lambda *arguments, **options: stored_nano())


@pytest.fixture
def book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.md").write_text(BOOK)
    return tmp_path / "book.md"


def interrupt_after(patch, chunks):
    put = Parts.put
    made = []

    def put_some(parts, *arguments):
        if len(made) == chunks:
            raise KeyboardInterrupt
        made.append(1)
        return put(parts, *arguments)

    patch.setattr(Parts, "put", put_some)


def samples(path):
    return torch.from_numpy(soundfile.read(path, dtype="float32", always_2d=True)[0]).T


@pytest.mark.parametrize("voice", [None, NANO / "reference.wav"], ids=["its own voice", "a clip"])
@pytest.mark.parametrize("option", ["--text-file", "--input"])
def test_a_book_is_what_speak_gives_with_a_cue_for_each_sentence(run, book, option, voice):
    voiced = ("--voice", voice) if voice else ()
    printed = run("speak", BUNDLE, option, book, "-o", "b.wav", "--subtitles", "b.srt", "--seed", 1, *SHORT, *voiced)
    assert re.search(r"\d/\d chunks \(\d+%\), 0:00:\d\d left", printed.err)
    wanted = stored_nano().speak(BOOK, voice, normalize="auto", **frames(3, max_text_tokens=24))
    assert_within(samples("b.wav"), wanted.waveform.clamp(-1, 1), 1e-4)
    cues = [cue.split("\n") for cue in book.with_name("b.srt").read_text().strip().split("\n\n")]
    assert [(number, text) for number, _, text in cues] == [(str(n), text) for n, text in enumerate(SENTENCES, start=1)]
    assert cues[0][1] == "00:00:00,000 --> 00:00:00,240" and cues[1][1].startswith("00:00:01,140")
    assert cues[-1][1].endswith(f"{wanted.seconds:06.3f}".replace(".", ","))
    assert sorted(path.name for path in book.parent.iterdir()) == ["b.srt", "b.wav", "book.md"]


@pytest.mark.parametrize("kept", [1, 4])
def test_an_interrupted_book_is_kept_and_resumes_to_the_same_file(run, book, monkeypatch, kept):
    command = ("speak", BUNDLE, "-f", book, *SHORT, "--speed", 1.25, "--loudness", -25, "-o")
    with monkeypatch.context() as patch:
        interrupt_after(patch, kept)
        assert "What was made is in a.flac.partial" in run(*command, "a.flac", status=130).err
    seed = book.with_name("a.flac.partial").joinpath("seed").read_text()
    so_far = samples("a.flac.partial/so-far.flac")
    assert f"{kept} of 6 chunks were kept" in run(*command, "a.flac").err
    run(*command, "b.flac", "--seed", seed)
    assert book.with_name("a.flac").read_bytes() == book.with_name("b.flac").read_bytes()
    assert so_far.numel() and torch.equal(so_far, samples("a.flac")[:, : so_far.shape[1]])
    assert sorted(path.name for path in book.parent.iterdir()) == ["a.flac", "b.flac", "book.md"]


def test_resuming_redoes_what_was_edited_or_damaged_and_all_for_other_settings(run, book, monkeypatch):
    command = ("speak", BUNDLE, "-f", book, "-o", "a.wav", "--voice", NANO / "reference.wav", *SHORT)
    for more, kept in (((), 3), (("--top-k", 3), 0)):
        book.write_text(BOOK)
        with monkeypatch.context() as patch:
            interrupt_after(patch, 5)
            run(*command, status=130)
        book.write_text(BOOK.replace("morning", "quiet"))
        next(book.parent.glob("a.wav.partial/000001-*")).write_bytes(b"")
        assert re.findall(r"(\d) of 6 chunks were kept", run(*command, *more).err) == [str(kept)] * bool(kept)


def test_a_second_run_and_a_strangers_folder_are_refused(run, book):
    with exclusive(book.with_name("a.wav")):
        assert "Another run is writing" in run("speak", BUNDLE, "-f", book, "-o", "a.wav", status=2).err
    book.with_name("a.wav.partial").mkdir()
    book.with_name("a.wav.partial").joinpath("mine.txt").write_text("Mine.")
    assert "not from an earlier run" in run("speak", BUNDLE, "-f", book, "-o", "a.wav", status=2).err


def test_only_a_few_chunks_are_in_memory_at_a_time(tmp_path, monkeypatch):
    handles = weakref.WeakSet()
    start = Handle.__init__
    monkeypatch.setattr(Handle, "__init__", lambda self, *given: handles.add(self) or start(self, *given))
    alive = []
    settings = frames(1, progress=lambda *_: alive.append(len(handles)))
    stored_nano().narrate("We hear rain.\n\n" * 40, tmp_path / "a.wav", **settings)
    assert len(alive) == 40 and max(alive) <= 2 * stored_nano().slots + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Hi.", "-o", "a.m4a"), "sound file ending '.m4a'"),
        (("Hi.", "-o", "book.md/a.wav"), "Cannot write"),
        (("Hi.", "-o", "a.wav", "--subtitles", "a.sub"), "subtitle file ending"),
        (("Hi.", "-o", "a.wav", "--subtitles", "book.md/a.srt"), "Cannot write"),
        (("book.md", "-o", "a.wav"), "--text-file book.md"),
        (("-f", "absent.md", "-o", "a.wav"), "Cannot read absent.md"),
        (("Hi.",), "-o, or give --show-text"),
        (("Hi.", "-f", "book.md", "-o", "a.wav"), "either a text"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(run, book, monkeypatch, arguments, message):
    monkeypatch.setattr("framekiln.cli.running.load_model", None)
    assert message in run("speak", BUNDLE, *arguments, status=2).err
    assert list(book.parent.iterdir()) == [book]


def test_a_format_that_cannot_hold_the_audio_is_found_before_any_is_made(run, book):
    before = stored_nano().metrics.useful_steps
    assert "at 2400 Hz" in run("speak", BUNDLE, "-f", book, "-o", "a.mp3", status=2).err
    assert stored_nano().metrics.useful_steps == before


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_a_full_disk_is_not_passed_over(name):
    with pytest.raises(framekiln.Error, match="No space left"), SoundWriter("/dev/full", name) as writer:
        writer.write(framekiln.Audio(torch.rand(1, 48000), 24000))


def test_a_preview_needs_no_output_and_makes_no_speech(run, book):
    before = stored_nano().metrics.useful_steps
    assert run("speak", BUNDLE, "-f", book, "--show-text").out.splitlines()[:2] == [
        "Rain.",
        "Doctor Green has two old lamps. We hear the morning birds.",
    ]
    assert run("speak", BUNDLE, "**2** birds", "--show-text", "--normalize", "none").out == "**2** birds\n"
    assert (stored_nano().metrics.useful_steps, list(book.parent.iterdir())) == (before, [book])


@pytest.fixture
def misfires(monkeypatch):
    """Spoil the first tries at the text that has "birds" in it. Returns the seeds of all its tries."""

    def spoil(times, **changes):
        seeds = []
        result = Handle.result

        def spoilt(handle):
            audio = replace(result(handle), finish_reason="stop")
            job = handle._requests[0].job
            if "birds" not in job.texts[0]:
                return audio
            seeds.append(job.settings.seed)
            return replace(audio, **changes) if len(seeds) <= times else audio

        monkeypatch.setattr(Handle, "result", spoilt)
        return seeds

    return spoil


LOOSE = ("--seed", 1, "--min-frames", 12, "--max-frames", 13)
EMPTY = {"waveform": torch.zeros(2, 0)}


@pytest.mark.parametrize("changes", [EMPTY, {"finish_reason": "length"}, {"finish_reason": "repetition"}])
def test_a_chunk_that_goes_wrong_is_tried_with_another_seed(run, book, misfires, changes):
    seeds = misfires(2, **changes)
    printed = run("speak", BUNDLE, "Warm bread.\n\nOld birds.", "-o", "a.wav", *LOOSE)
    assert (seeds[0], len(set(seeds))) == (1, 3)
    assert "1 of 2 chunks were tried again" in printed.err and "warning" not in printed.err


@pytest.mark.parametrize(("changes", "fault"), [(EMPTY, "stopped at once"), ({"finish_reason": "length"}, "ran away")])
def test_one_that_still_fails_is_named(run, book, misfires, changes, fault):
    seeds = misfires(99, **changes)
    printed = run("speak", BUNDLE, "Warm bread.\n\nOld birds.", "-o", "a.wav", "--retries", 3, *LOOSE)
    assert re.search(rf"chunk 2, at 00:00:01\.\d+, {fault} in each of 4 tries: 'Old birds.'", printed.err)
    book.write_text("Warm bread.\nOld birds.")
    assert f"line 2, {fault} in each of 3 tries" in run("speak", BUNDLE, "-i", book, "-o", "out", *LOOSE).err
    assert len(seeds) == 4 + 3


def test_a_limit_of_the_callers_own_is_no_fault(tmp_path):
    made = stored_nano().narrate(TEXT, tmp_path / "a.wav", seed=1, min_frames=2, max_frames=3)
    assert (made.retried, made.failures) == (0, [])


def test_subtitles_keep_text_as_text(tmp_path):
    segments = [Segment("<i>a</i> & {\\an8} --> b", 3599.9996, 3661.5)]
    for name in ("a.vtt", "a.SRT"):
        write_subtitles(tmp_path / name, segments)
    web = "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\n&lt;i&gt;a&lt;/i&gt; &amp; {\\an8} --&gt; b\n\n"
    assert (tmp_path / "a.vtt").read_text() == web
    _, times, text = (tmp_path / "a.SRT").read_text(encoding="utf-8").strip().split("\n")
    assert (times, text.replace("\u2060", "")) == ("01:00:00,000 --> 01:01:01,500", segments[0].text)
    assert not re.search(r"</?i|\{\\|-->", text)


def test_omnivoice_keeps_its_pace_after_a_title_and_shares_a_duration_out(tmp_path):
    model = omnivoice.eager(tmp_path)
    text = "Rain\n\nWe hear the rain on the old roof all night long.\n\nIt falls on the green hills by the sea too."
    settings = {"steps": 1, "postprocess": False}
    made = model.narrate(text, tmp_path / "a.wav", **settings)
    assert made.seconds == pytest.approx(model.speak(text, **settings).seconds, abs=0.4)
    assert [segment.text for segment in made.segments] == text.split("\n\n")
    timed = model.narrate(text, tmp_path / "a.wav", duration=6, chunk_threshold=1, chunk_duration=2, **settings)
    assert timed.seconds == pytest.approx(6, abs=1)
