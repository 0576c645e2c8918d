"""Where sentences end, in a whole text and in one that arrives piece by piece."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_loop import FakeModel
from support.speech import frames, stored_nano

import framekiln
from framekiln.runtime.text import sentences
from framekiln.runtime.text.sentences import Scanner, sentences_of, whole_sentences


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Smith met Ms. Green and J. R. R. Tolkien. |They talked.",
        "She joined the U.S. Army, e.g. as a cook. |We live in the U.S. |It is big.",
        "We left at 5 p.m. Monday with approx. five men, i.e. All of them.",
        "See No. 5, Fig. 3 and vol. 2. |I said no. |John left.",
        "1. Mix the flour.\n|2. Add the water.",
        "Do this: 1. Mix well.",
        '"Why?" she asked. |"Go north. |Then stop." |He went… |It was late.',
        "Write to help.desk@example.org or see a.com/b?c=1. |It is 3.5 km, in .NET style.",
        "Он жил в г. Москве. |А. С. Пушкин тоже.",
        "मैं डॉ. शर्मा से मिला। |वे आए।",
        "你好！|“真的吗？”|他问。|Hello.World",
        "Il dit. |« Bonjour. » |Fin.",
        "Chapter 1\n|It was late in\n1984. |Then\nit rained.",
        "Buy:\n|• bread\n|• tea with\n  lemon\n|That is all.",
    ],
)
def test_true_ends(marked):
    assert sentences_of(marked.replace("|", "")) == marked.split("|")


def test_a_language_has_its_own_abbreviations():
    assert sentences_of("Am 3. Mai kam er. Ja.", "de") == ["Am 3. Mai kam er. ", "Ja."]


WORDS = (
    *("river", "We", "The", "Dr", "U.S", "3", "12", "a", ".", ".", "...", "?", '."', ",", ")", " ", " ", " "),
    *("\n", "\r", "- ", "# ", "今天很好", "。", "」", "🌧", "น้ำที่เกี่ยวข้องกัน", "\u0301", "x" * 30, "." * 30),
)
TEXTS = st.lists(st.sampled_from(WORDS), max_size=80).map("".join)


def described(passages):
    return [(str(passage), passage.boundary, passage.last) for passage in passages]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(TEXTS, st.lists(st.integers(0, 400)), st.sampled_from([20, 200]))
def test_streamed_text_is_cut_the_same_however_it_is_divided(text, cuts, longest):
    pieces = [text[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    whole = list(Scanner(longest=longest).feed(text, last=True))
    assert "".join(whole) == text
    for division in (pieces, text):
        scanner = Scanner(longest=longest)
        found = [passage for piece in division for passage in scanner.feed(piece)]
        assert described([*found, *scanner.feed("", last=True)]) == described(whole)
        assert described(whole_sentences(division)) == described(whole_sentences([text]))


@pytest.mark.parametrize("unit", ["word ", ".", "a. ", "Dr. ", "- milk\n", "字", "x", " ", "1"])
def test_a_stream_with_no_sentence_end_takes_linear_work_and_does_not_wait_for_the_end(unit, monkeypatch):
    scanned = []
    natural_end = Scanner._natural_end
    monkeypatch.setattr(
        Scanner,
        "_natural_end",
        lambda self, text, *rest, **more: scanned.append(len(text)) or natural_end(self, text, *rest, **more),
    )
    passages = list(whole_sentences(["Go ", *[unit] * 2000]))
    assert max(scanned) <= sentences._LONGEST_STREAMED + sentences.OVERRUN
    assert len(scanned) < 2 * 2010
    assert len(passages) >= 8 and max(map(len, passages)) < 500


def test_each_item_of_a_streamed_list_is_spoken_when_the_next_begins():
    model = FakeModel()
    handle = model.submit_fed()
    handle.feed("- milk\n- t")
    next(iter(handle))
    assert model.sentences == [("- milk", None)]


@pytest.mark.parametrize("normalize", [None, "auto"])
def test_a_stream_passes_over_marks_alone_and_still_ends(normalize):
    text = ["Bring warm bread. ", "." * 600, " 🌧" * 200]
    pieces = list(stored_nano().stream(text, **frames(2, normalize=normalize, max_text_tokens=0)))
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert sum(piece.seconds for piece in pieces) == pytest.approx(0.16)
    with pytest.raises(framekiln.Error, match="nothing to say"):
        list(stored_nano().stream(text[1:], normalize=normalize))


def test_a_forced_cut_in_a_stream_gets_no_pause_and_no_mark():
    settings = frames(1, normalize="auto", max_text_tokens=0)
    pieces = list(stored_nano().stream(["and the rain "] * 25, **settings))
    assert sum(piece.seconds for piece in pieces) == pytest.approx(0.16)
