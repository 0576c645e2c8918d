"""`normalize="auto"`, and what each family asks of it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LOCAL, NANO, V15, job_of, omnivoice
from support.speech import eager, frames, stored_nano
from support.voice import VOICE

import framekiln
from framekiln.artifacts.manifest import Prompt
from framekiln.runtime.text.languages import language_name
from framekiln.runtime.text.normalizer import Needs
from framekiln.runtime.text.reading import NothingToSayError, read_text
from framekiln.runtime.text.tokenizer import open_tokenizer

EVERYTHING = Needs(True, lambda _: True)
WRITTEN = [line.split("\t") for line in (VOICE / "written.tsv").read_text(encoding="utf-8").splitlines()]


def said(text, needs=EVERYTHING, language=None):
    return read_text(text, "auto", needs, language).text


@pytest.fixture(scope="module")
def letters_only():
    prompt = Prompt("moss-tts-nano", "sentencepiece", "tokenizer.model", {})
    return Needs(True, open_tokenizer(prompt, VOICE / "checkpoint" / "tokenizer.model", 64).knows)


def test_the_trained_voice_gets_the_words_that_a_person_would_write(letters_only):
    assert [said(written, letters_only).replace(":", ",") for written, _ in WRITTEN] == [words for _, words in WRITTEN]
    assert (
        said("“Søren’s naïve,” she said (twice) — déjà vu", letters_only) == "Soren's naive, she said, twice, deja vu."
    )


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("$1,200.99 or $0.05", "one thousand two hundred dollars and ninety-nine cents or five cents."),
        (
            "a $5 bill, $5-$10, 20 € or $3k",
            "a five dollar bill, five to ten dollars, twenty euros or three thousand dollars.",
        ),
        ("On 25.12.2023 or Jan. 5th", "On December twenty-fifth, twenty twenty-three or January fifth."),
        ("From 1914-18, 1234 men", "From nineteen fourteen to eighteen, one thousand two hundred and thirty-four men."),
        ("At 9 a.m. or 10:00-11:05", "At nine A M or ten o'clock to eleven oh five."),
        ("Call 555-123-4567", "Call five five five, one two three, four five six seven."),
        (
            "Use v2.0.1 on the H100, agent 007",
            "Use version two point zero point one on the H one hundred, agent zero zero seven.",
        ),
        ("2 + 2 = 4 & 1 kg", "two plus two equals four and one kilogram."),
        ("Code 978-3-16-0 for A$6", "Code nine seven eight, three, one six, zero for six dollars."),
        ("Chapter IV, No. 5", "Chapter four, number five."),
        ("St. Louis is on Main St., e.g. here", "Saint Louis is on Main Street, for example here."),
        ("Write to john.b@example.com.", "Write to john dot b at example dot com."),
        ("See https://www.example.org/a-b", "See example dot org slash a dash b."),
        ('The U.S. said "no"', 'The U.S. said "no".'),
        ("Nice 👍🏽 :) work ❤️", "Nice work."),
        ("Why not?", "Why not?"),
        ("我有3.5元，2024年3月15日，50%", "我有三点五元，二零二四年三月十五日，百分之五十。"),
        ("# 第1章\n\n价格是**20**元", "第一章。\n\n价格是二十元。"),
        ("Il a 25 ans", "Il a 25 ans."),
        ("Tour de France 2020", "Tour de France twenty twenty."),
        ("\x1b[32mDr.\xa0Lee\x1b[0m has 2*3*4", "Doctor Lee has two times three times four."),
        ("วันนี้อากาศดี", "วันนี้อากาศดี"),
        ("Ему 25 лет", "Ему 25 лет."),
        ("We saw 2 men in Los Angeles", "We saw two men in Los Angeles."),
    ],
)
def test_as_a_person_would_read_it(written, spoken):
    assert said(written) == spoken


def test_a_language_that_is_given_is_not_guessed():
    assert (said("25", language="zh"), said("Page 25.", language="fr")) == ("二十五。", "Page 25.")


def test_markdown():
    text = """---
title: Notes
---
Notes
=====
<!-- draft -->
Some __bold__, ~~old~~ and <b>new</b> [words][ref] in snake_case.[^a] ![A kiln](kiln.png)

1. First
   - [x] nested

| Name | Age |
|------|----:|
| Ann  |   7 |

```sh
make check
```

    Indented prose &amp; more

* * *

[ref]: https://example.org
"""
    blocks = ["Notes.", "Some bold, old and new words in snake_case. A kiln.", "one. First.", "nested."]
    assert said(text).split("\n\n") == [*blocks, "Name, Age.", "Ann, seven.", "make check.", "Indented prose and more."]


@pytest.mark.parametrize(
    "tag",
    [
        "[laughter]",
        "[question-en]",
        "[S1]",
        "[pause 1.5s]",
        "[B EY1 S]",
        "ni3 hao3",
        "/həˈloʊ/",
        "<|en|>",
        "${token:25}",
    ],
)
def test_a_models_tags_stay(tag):
    assert said(f"{tag} We have 2 {tag} of **them**.") == f"{tag} We have two {tag} of them."
    assert said(f"我有2个{tag}苹果。") == f"我有二个{tag}苹果。".replace("二", "两")


def test_a_turn_of_a_dialogue_is_no_link():
    assert said("[S1]: Hello.\n\n[S2]: Hi.") == "[S1]: Hello.\n\n[S2]: Hi."


PARTS = (
    "1",
    "23",
    "1999",
    "0",
    ".",
    ",",
    ":",
    "/",
    "-",
    "$",
    "%",
    " ",
    " ",
    "th",
    "s",
    "May",
    "pm",
    "km",
    "*",
    "#",
    "\n",
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=14).map("".join), st.text(max_size=30))
def test_no_digit_is_left_in_english_and_no_text_breaks_it(numbers, anything):
    assert not any(map(str.isdigit, said(f"It is {numbers}")))
    try:
        assert said(numbers + anything + "x").strip()
    except NothingToSayError:  # such as a fence that never closes
        assert "```" in anything or "~~~" in anything


def test_python_calls_normalise_only_when_asked_and_segments_keep_the_written_words():
    model = stored_nano()
    text = "We have **2** birds"
    assert model.spoken_text(text) == model.spoken_text(text, normalize="none") == [text]
    audio = model.speak(text, normalize="auto", **frames(2))
    assert torch.equal(audio.waveform, model.speak("We have two birds.", **frames(2)).waveform)
    assert [segment.text for segment in audio.segments] == ["We have 2 birds"]
    with pytest.raises(framekiln.Error, match="'auto', 'none' or a function"):
        model.check_settings(normalize="yes")
    with pytest.raises(framekiln.Error, match="nothing to say"):
        model.speak("🎉 **", normalize="auto")


@pytest.mark.parametrize("transcript", ["The ships sail. ", "\ufeffThe ships\r\nsail.\r\n"])
def test_a_transcript_and_its_text_are_one_space_apart(transcript):
    def rows(words):
        return job_of(stored_nano(), "We hear.", {"voice": NANO / "reference.wav", "transcript": words}).prompts[0][0]

    assert torch.equal(rows("The ships sail."), rows(transcript))


@pytest.fixture(scope="module", params=[LOCAL, V15], ids=["local", "v1.5"])
def larger(request, tmp_path_factory):
    return eager(request.param / "checkpoint", tmp_path_factory.mktemp("larger"), codec="none", context=512)


def test_the_larger_moss_models_keep_their_digits(larger):
    assert larger.spoken_text("# We have **2** birds 🎉", normalize="auto") == ["We have 2 birds."]


def test_a_long_text_is_cut_to_fit_their_context(larger):
    text = ("We hear the morning birds over the green hills. " * 86)[:4096]
    chunks = larger.spoken_text(text)
    assert " ".join(chunks) == text and all(chunk.endswith(".") for chunk in chunks[:-1])
    job = job_of(larger, text, {})
    assert all(len(rows) + 2 * len(chunk) <= 512 for (rows,), chunk in zip(job.prompts, chunks, strict=True))
    assert larger.spoken_text("Hi.\n\nBye.", max_text_tokens=0) == ["Hi.\n\nBye."]
    with pytest.raises(framekiln.Error, match="context"):
        larger.spoken_text(text, max_text_tokens=0)


def test_v15_gets_a_language_by_its_english_name(larger):
    coded, named = (job_of(larger, "Salut.", {"language": language}).prompts[0][0] for language in ("fr", "French"))
    assert torch.equal(coded, named) == (larger.manifest.plan.prompt.builder == "moss-tts-local-v1.5")
    names = {
        "pt-BR": "Portuguese",
        "ZH": "Chinese",
        "yue": "Cantonese",
        "german": "German",
        "ms": "Malay",
        "Elvish": "Elvish",
    }
    assert {given: language_name(given) for given in names} == names


def test_omnivoice_has_the_same_front_end(tmp_path):
    model = omnivoice.eager(tmp_path)
    assert model.spoken_text("# Part 1\nWe have 2 [sigh]", normalize="auto") == ["Part one.", "We have two [sigh]"]
    small = {"chunk_threshold": 1, "chunk_duration": 1}
    text = "Ask J. Lee of the U.S. Navy at help.desk@example.org today, e.g. at noon."
    assert model.spoken_text(text, **small) == [text[:-14], "e.g. at noon."]
    assert model.spoken_text("हम नदी के किनारे जाएंगे। " * 2, **small) == ["हम नदी के किनारे जाएंगे।"] * 2
    wrapped, straight = (job_of(model, text, {}).prompts[0][0] for text in ("We hear\nrain.", "We hear rain."))
    assert torch.equal(wrapped, straight)
    title = job_of(model, "Rain\n\nWe hear the rain on the old roof all night long.", {})
    assert title.budgets[1] == job_of(model, title.texts[1], {}).budgets[0]
