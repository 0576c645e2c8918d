"""The parts of an evaluation that need no model and no Whisper: texts, statistics, flags, verdicts and the report."""

import base64
import io
import re
from html.parser import HTMLParser

import msgspec
import numpy as np
import pytest
import soundfile
import torch
from support import contents

from framekiln import Audio, Error
from framekiln.aot.evaluation import report, statistics
from framekiln.aot.evaluation.divergence import frame_divergences
from framekiln.aot.evaluation.recogniser import language_code
from framekiln.aot.evaluation.recording import Divergence, Recording, Speech
from framekiln.aot.evaluation.scoring import score
from framekiln.aot.evaluation.texts import read_texts
from framekiln.aot.evaluation.words import Normaliser

RATE = 8000
TEXT = "The old clock on the wall has stopped."


def tone(seconds, level=0.3):
    return level * torch.sin(torch.arange(int(seconds * RATE)) * 0.2)[None]


class Scripted:
    """Stands in for Whisper: it hears in each clip what it was told to."""

    name = "scripted"
    language = "en"
    normaliser = Normaliser("en")

    def __init__(self):
        self.heard = {}

    def clip(self, heard, waveform=None, reason="stop"):
        audio = Audio(tone(2) if waveform is None else waveform, RATE, reason)
        self.heard[audio] = heard
        return audio

    def transcribe(self, audio, text):
        return self.heard[audio]


@pytest.fixture
def listener():
    return Scripted()


def compared(bundle, baseline, texts=None):
    return Recording(texts or [TEXT] * len(bundle), Speech("new", 0, bundle), Speech("old", 50, baseline))


def test_the_built_in_texts_are_plain_words():
    texts = read_texts()
    assert len(set(texts)) == 40
    assert all(re.fullmatch(r"[A-Za-z .,?!]{10,75}", text) for text in texts)


def test_a_file_of_texts_as_people_save_it(tmp_path):
    (tmp_path / "texts").write_bytes("\ufeffCafe\u0301 \xa0noir. \r\n\r\n\tTwo.\rThree".encode())
    assert read_texts(tmp_path / "texts") == ["Café noir.", "Two.", "Three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\n", "is empty"),
        ("Hi.".encode("utf-16"), "not UTF-8"),
        ("Hi.".encode("utf-16-le"), "line 1, holds control"),
        (b"Hi.\n\n---", "line 3, has nothing to say"),
        (b"a" * 1001, "line 1, has 1001 characters"),
        (b"Hi.\n" * 1001, "limit of 1000 texts"),
        (b"\n" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_texts_are_refused_first(run, tmp_path, content, message):
    (tmp_path / "texts").write_bytes(content)
    assert message in run("eval", "absent", "--texts", tmp_path / "texts", status=2).err


def test_bad_options_are_refused_before_any_bundle_is_read(run, tmp_path):
    (tmp_path / "index.html").write_text("你好，世界。", encoding="utf-8")
    before = contents(tmp_path)
    for options, message in [
        (["--report", tmp_path], "is not a report"),
        (["--report", tmp_path / "index.html" / "below"], "Cannot write a report"),
        (["--texts", tmp_path], "Cannot read"),
        (["--texts", tmp_path / "index.html"], "--language"),
        (["--max-wer", 18], "a fraction"),
        (["--seed", -1], "seed must be"),
        (["--baseline-seed", 5], "needs a baseline"),
    ]:
        assert message in run("eval", "absent", *options, status=2).err
    assert contents(tmp_path) == before


def test_languages_by_code_locale_or_name():
    assert [language_code(name) for name in ("fr", "pt-BR", "German", "mandarin")] == ["fr", "pt", "de", "zh"]
    with pytest.raises(Error, match="Did you mean 'french'"):
        language_code("frensh")


@pytest.mark.parametrize(
    ("language", "text", "heard", "words", "errors"),
    [
        ("en", "It’s twenty dollars (or so). [laughter]", "It is $20, or so", 5, 0),
        ("en", "The red door.", "a red door opens", 3, 2),
        ("en", "The red door.", "", 3, 3),
        ("fr", "Peut-être, Élise ?", "peut être élise", 3, 0),
        ("hi", "मुझे किताब चाहिए।", "मुझे कातिब चाहिए", 3, 1),
        ("zh", "今天天气很好。", "今天 天气不好", 6, 1),
    ],
)
def test_only_what_can_be_heard_counts(language, text, heard, words, errors):
    assert Normaliser(language).edits(text, heard)[:2] == (words, errors)


def test_intervals_take_the_utterance_as_the_unit():
    spread = statistics.rate_interval([1] * 40, [10] * 40)
    bunched = statistics.rate_interval([10] * 4 + [0] * 36, [10] * 40)
    assert bunched[0] < spread[0] < 0.1 < spread[1] < bunched[1]
    assert statistics.rate_interval([0] * 40, [1] * 40) == pytest.approx((0, 0.0876), abs=1e-4)  # Wilson's
    assert statistics.rate_interval([30, 30], [10, 10]) == (3, 3)


def test_the_paired_test_is_exact_for_few_pairs_and_one_sided():
    assert statistics.worse_p_values([[3, 0]] * 10) == [2**-10, 1]
    assert statistics.worse_p_values([[-3]] * 40) == [1]
    assert statistics.worse_p_values([[1, 0]] * 3 + [[0, 1]] * 3) == [15 / 64] * 2  # either of two chances in 8


def test_false_alarms_are_rare_over_all_measures_together():
    generator = np.random.default_rng(1)
    trials = generator.poisson(1.0, (1000, 2, 12, 6))
    alarms = [min(statistics.worse_p_values(one - other)) <= statistics.FALSE_ALARMS for one, other in trials]
    assert sum(alarms) <= 15


def test_divergence_is_from_the_baseline_in_nats():
    baseline = [torch.tensor([[0.5, 0.5]]).log(), torch.zeros(1, 4)]
    bundle = [torch.tensor([[0.9, 0.1]]).log(), torch.ones(1, 4)]
    assert frame_divergences(baseline, bundle).item() == pytest.approx(0.510826 / 2, abs=1e-6)


@pytest.mark.parametrize(
    ("heard", "waveform", "reason", "flags"),
    [
        (TEXT, tone(2), "stop", []),
        ("The old clock on the wall was stocked.", tone(2), "stop", []),
        ("", tone(2), "stop", []),
        (TEXT, tone(9), "length", ["runaway"]),
        ("The old clock on thaw", tone(1), "stop", ["early_stop"]),
        ("", tone(0.3), "stop", ["early_stop"]),
        ("", tone(0), "stop", ["early_stop", "silence"]),
        (TEXT, torch.cat((tone(1), tone(2.1, 0), tone(1)), 1), "stop", ["silence"]),
        (TEXT, torch.cat((tone(3, 0), tone(3))), "stop", []),
        (TEXT, torch.cat((tone(2), tone(2, 1.2))), "stop", ["clipping"]),
        ("", tone(0), "error", ["not_finite"]),
    ],
)
def test_flags(listener, heard, waveform, reason, flags):
    recording = Recording([TEXT], Speech("new", 0, [listener.clip(heard, waveform, reason)]))
    assert score(recording, listener).utterances[0].flags == flags


def test_rates_pool_the_words_and_silence_is_not_transcribed(listener):
    clips = [listener.clip(TEXT), listener.clip("Thank you.", tone(1, 0))]
    recording = Recording([TEXT, "Thank you."], Speech("new", 0, clips))
    found = msgspec.to_builtins(score(recording, listener))
    assert (found["word_error_rate"], found["character_error_rate"]) == (2 / 10, 9 / 46)
    assert "passed" not in found
    assert [score(recording, listener, max_wer=bound).passed for bound in (0.2, 0.19)] == [True, False]


def test_a_bundle_fails_only_when_worse_beyond_chance(listener):
    right = listener.clip(TEXT)
    wrong = listener.clip("The cold clock on the wall has stopped.")
    babble = listener.clip("la " * 300)
    loud = listener.clip(TEXT, tone(2, 2))
    broken = listener.clip("", tone(0), "error")

    def worse(bundle, baseline):
        found = score(compared(bundle, baseline), listener)
        assert found.passed == (not found.failures)
        measures = [measure for measure, change in found.changes.items() if change.worse]
        assert len(measures) == len(found.failures)
        return measures

    assert worse([babble, wrong] + [right] * 18, [right] * 20) == []
    assert worse([right] * 20, [wrong] * 20) == []
    assert worse([wrong] * 20, [right] * 20) == ["word_errors", "character_errors"]
    assert "word_errors" in worse([wrong] * 40, [babble] + [right] * 39)
    assert worse([loud] * 20, [right] * 20) == ["clipping"]
    assert worse([broken] + [right] * 19, [right] * 20) == ["not_finite"]


def test_a_recording_survives_its_file(listener, tmp_path):
    stereo = Audio(torch.cat((tone(1, 2), tone(1))), RATE, "length")
    failed = Audio(tone(0), RATE, "error")
    sides = Speech("new", 3, [stereo, stereo]), Speech("old", 9, [failed, stereo])
    Recording(["Één.", TEXT], *sides, Divergence(0.5, 1.0, 7, 2)).save(tmp_path / "recording")
    loaded = Recording.load(tmp_path / "recording")
    assert (loaded.texts, loaded.divergence) == (["Één.", TEXT], Divergence(0.5, 1.0, 7, 2))
    for found, wanted in zip((loaded.speech, loaded.baseline), sides, strict=True):
        assert (found.bundle, found.seed) == (wanted.bundle, wanted.seed)
        for one, other in zip(found.audio, wanted.audio, strict=True):
            assert torch.equal(one.waveform, other.waveform)
            assert (one.sample_rate, one.finish_reason) == (RATE, other.finish_reason)
    with pytest.raises(Error, match="not a readable recording"):
        Recording.load(__file__)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, tag, attribute):
        return [attributes.get(attribute) for name, attributes in self.elements if name == tag]


def test_the_report(listener, tmp_path, monkeypatch):
    hostile = 'Say "><script>alert(1)</script> {{ now }} & go'
    stereo = torch.cat((tone(2), tone(2, 0.1)))
    bundle = [listener.clip(hostile), listener.clip(TEXT.replace("old", "cold")), listener.clip("", tone(0), "error")]
    baseline = [listener.clip(hostile), listener.clip(TEXT), listener.clip(TEXT, stereo)]
    recording = compared(bundle, baseline, [hostile, TEXT, TEXT])
    evaluation = score(recording, listener)
    (tmp_path / "notes.txt").write_text("mine")
    path = report.write_report(tmp_path, evaluation, recording)
    page = Page(path)
    assert page.values("article", "id") == ["text-2", "text-1", "text-0"]
    assert "<del>old</del> <mark>cold</mark>" in path.read_text(encoding="utf-8")
    assert hostile in page.text
    assert page.values("p", "title").count(hostile) == 2
    assert not page.values("script", "src")
    links = [attributes[name] for _, attributes in page.elements for name in ("src", "href") if name in attributes]
    assert all(link.startswith(("data:", "#")) for link in links)
    sources = page.values("audio", "src")
    assert len(sources) == 5
    samples, _ = soundfile.read(io.BytesIO(base64.b64decode(sources[0].partition(",")[2])))
    np.testing.assert_allclose(samples.T, stereo, atol=1e-4)

    monkeypatch.setattr(report, "_MOST_AUDIO", 1)
    page = Page(report.write_report(tmp_path, evaluation, recording))
    assert len(page.values("audio", "src")) == 1
    assert "no room for more audio" in page.text
    assert contents(tmp_path).keys() == {"index.html", "notes.txt"}


def test_the_report_of_one_bundle_makes_its_folder(listener, tmp_path):
    recording = Recording([TEXT], Speech("new", 0, [listener.clip(TEXT)]))
    page = Page(report.write_report(tmp_path / "a" / "b", score(recording, listener), recording))
    assert len(page.values("audio", "src")) == 1
    assert "Baseline" not in page.text
