"""OmniVoice's rules for text, lengths and sound, which need no model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.omnivoice import CASES

import framekiln
from framekiln.runtime.families.omnivoice import duration, finishing, style, text
from framekiln.runtime.masked.engine import buckets
from framekiln.runtime.masked.settings import schedule
from framekiln.runtime.text.scripts import is_speakable

RATE = 24000


def test_durations():
    for case in CASES["duration"]:
        reference = case["ref_text"] and (case["ref_text"], case["ref_frames"])
        assert duration.weight(case["text"]) == pytest.approx(case["weight"])
        assert duration.estimate(case["text"], reference, case["speed"]) == case["frames"]
    assert duration.estimate(CASES["long_text"]["text"]) == CASES["long_text"]["estimated_frames"]


def test_schedules():
    for case in CASES["schedules"]:
        assert schedule(case["cells"], case["num_step"], case["t_shift"]) == case["schedule"]
    for upstream in (case["settings"] for case in CASES["greedy"] + CASES["noise_driven"]):
        assert (
            schedule(8 * upstream["target_frames"], upstream["num_step"], upstream["t_shift"]) == upstream["schedule"]
        )


def test_tidying():
    for case in CASES["text_cleanup"]:
        assert text.combine(case["text"], case["ref_text"]) == case["combined"]
    assert [text.with_end_mark(words) for words in (" Hi ", "你好", "Hi?")] == ["Hi.", "你好。", "Hi?"]


def test_chunks_are_upstreams_but_for_a_decimal():
    decimal, *others = CASES["chunking"]
    for case in others:
        assert text.split(case["text"], case["chunk_len"]) == case["chunks"]
    before, after, *rest = decimal["chunks"]
    assert (before[-2:], after[:2]) == ("3.", "50")
    assert text.split(decimal["text"], decimal["chunk_len"]) == [before + after, *rest]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["kiln", " ", " ", "3.5 ", "1,000 ", ".", "...", "!”", "Dr.", "你好。", "\n", "—"])),
    st.integers(1, 20),
    st.booleans(),
)
def test_chunks_lose_nothing_and_cut_no_number(parts, length, force):
    whole = "".join(["A", " ", *parts])
    chunks = text.split(whole, length, force=force)
    assert "".join("".join(chunks).split()) == "".join(whole.split())
    assert all(map(is_speakable, chunks))
    for number in ("3.5", "1,000"):
        assert sum(chunk.count(number) for chunk in chunks) == whole.count(number)


def test_a_stream_is_cut_after_two_seconds_of_sentences_and_not_at_a_title():
    whole = "Hi. The night train waits for Dr. Lee outside. Good. It was late again by the sea today. Bye."
    wanted = ["Hi. The night train waits for Dr. Lee outside.", "Good. It was late again by the sea today.", "Bye."]
    assert list(text.sentences([whole])) == list(text.sentences(iter(whole))) == wanted


def test_other_scripts_stream_by_sentence_and_are_forced_apart_at_their_own_marks():
    sentence = "रात की रेल स्टेशन के बाहर देर तक खड़ी रही।"
    whole = " ".join([sentence] * 3)
    assert list(text.sentences([whole])) == text.split(whole, 60, force=True) == [sentence] * 3
    assert text.split(whole, 60) == [whole]


def test_a_forced_cut_divides_no_tag():
    whole = "你好世[laughter]" * 9
    for length in (5, 16, 30):
        chunks = text.split(whole, length, force=True)
        assert len(chunks) > 3 and "".join(chunks) == whole
        assert sum(chunk.count("[laughter]") for chunk in chunks) == 9


def test_languages():
    names = {
        "English": "en",
        "GERMAN": "de",
        "zh": "zh",
        "eng": "en",
        "Cantonese": "yue",
        "Adyghe": "ady",
        "none": None,
        **dict.fromkeys(["EN", "En", "en-US", "en_GB"], "en"),
        **dict.fromkeys(["zh-Hans-CN", "Mandarin"], "zh"),
        "KO": "ko",
        "ar": "arb",
        "Tem": "kdh",
    }
    assert {name: style.language_id(name) for name in names} == names
    with pytest.warns(UserWarning, match="Unknown language 'Elvish'"):
        assert style.language_id("Elvish") is None


@pytest.mark.parametrize(
    ("instruction", "words", "wanted"),
    [
        ("Female，  LOW pitch,", "Hi", "female, low pitch"),
        ("女, whisper", "Hi", "female, whisper"),
        ("female, very high pitch", "你好", "女，极高音调"),
        ("male, 四川话", "Hi", "男，四川话"),
        ("老年, british accent", "你好", "elderly, british accent"),
        (" , ", "Hi", None),
    ],
    ids=range(6),
)
def test_voice_descriptions(instruction, words, wanted):
    assert style.description(instruction, words) == wanted


def test_bad_voice_descriptions():
    for instruction, message in (
        ("femal", "mean 'female'"),
        ("male, 女", "gender twice"),
        ("indian accent, 东北话", "one"),
    ):
        with pytest.raises(framekiln.Error, match=message):
            style.description(instruction, "Hi")


def sound(*parts):
    """Seconds of sound and of silence in turn."""
    levels = [np.full(round(seconds * RATE), 0.25 * (i % 2 == 0), np.float32) for i, seconds in enumerate(parts)]
    return np.concatenate(levels)


def test_long_silences_are_shortened():
    assert np.array_equal(
        finishing.tight_speech(sound(0, 1, 1, 3, 1, 0.8, 1, 2), RATE), sound(0, 0.1, 1, 1, 1, 0.8, 1, 0.1)
    )
    assert np.array_equal(finishing.tight_clip(sound(0, 1, 1, 3, 1, 2), RATE), sound(0, 0.1, 1, 0.4, 1, 0.2))
    for untouched in (sound(0, 1), sound(0.013), sound(1.003)):
        assert np.array_equal(finishing.tight_speech(untouched, RATE), untouched)


def test_speech_is_as_loud_as_its_reference():
    clip, level = finishing.raised(sound(1) / 10)
    assert (level, clip[0]) == pytest.approx((0.025, 0.1))
    assert [finishing.gain(sound(1), own) for own in (0.025, 0.3, None)] == pytest.approx([0.25, 1, 2])


def test_buckets_reach_the_limit_and_waste_little():
    sizes = buckets(5000, 64, 8)
    assert sizes[-1] == 5000 and len(sizes) < 40
    assert all(0 < gap <= max(64, size // 8) for size, gap in zip(sizes, np.diff(sizes), strict=False))
