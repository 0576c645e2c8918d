"""Long text cut into chunks."""

import re

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from support import NANO, NANO_CASES

from framekiln.runtime.text.chunking import after_transcript, is_speakable, pause_after, split_text

TOKENIZER = sentencepiece.SentencePieceProcessor(model_file=str(NANO / "checkpoint" / "tokenizer.model"))
CUTS_A_DECIMAL = [case for case in NANO_CASES["chunking"] if "3.5" in case["text"]]


def count(text):
    return len(TOKENIZER.encode(text))


@pytest.mark.parametrize("case", [case for case in NANO_CASES["chunking"] if case not in CUTS_A_DECIMAL])
def test_as_upstream(case):
    chunks = split_text(case["text"], count, case["max_text_tokens"])
    assert chunks == case["chunks"]
    assert [pause_after(chunk) for chunk in chunks[:-1]] == case["pause_seconds"]


def test_a_decimal_stays_whole_where_upstream_cuts_it():
    (case,) = CUTS_A_DECIMAL
    chunks = split_text(case["text"], count, case["max_text_tokens"])
    assert chunks[0] == case["chunks"][0]
    assert " ".join(chunks) == 'She said "go north!" we sail at 3.5 knots (after rain.) quiet now.'
    assert max(map(count, chunks)) <= case["max_text_tokens"]


def test_a_run_of_marks_stays_with_its_sentence():
    assert split_text("Wait... What?! ... Go north.", len, 10) == ["Wait...", "What?! ...", "Go north."]


NUMBERS = ("3.5", "1,000,000", "12:30", "2026")
WORDS = ("river", "we", "—", "...", "?", '"go"', "(rain.)", "今天很好", "。", "，", "🌧", "\n", *NUMBERS)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(" ".join).filter(is_speakable), st.integers(1, 30))
def test_nothing_is_lost(text, budget):
    chunks = split_text(text, count, budget)
    assert all(map(is_speakable, chunks))
    joined, original = (re.sub(r"\s", "", whole).lower() for whole in ("".join(chunks), text))
    assert joined in (original, original + ".", original + "。")
    for number in NUMBERS:
        assert sum(chunk.count(number) for chunk in chunks) == text.count(number)


def test_work_grows_with_the_length_and_no_faster():
    def characters_counted(words):
        seen = []
        split_text("river " * words, lambda piece: seen.append(len(piece)) or count(piece), 20)
        return sum(seen)

    assert characters_counted(10_000) < 12 * characters_counted(1_000)


@pytest.mark.parametrize(
    ("transcript", "text", "joined"),
    [
        ("The ships sail.", "We hear rain.", "The ships sail. We hear rain."),
        ("The ships sail. ", "We hear rain.", "The ships sail. We hear rain."),
        ("Корабли плывут", "Идёт дождь.", "Корабли плывут Идёт дождь."),
        ("배가 떠난다.", "비가 온다.", "배가 떠난다. 비가 온다."),
        ("船开了。", "下雨了。", "船开了。下雨了。"),
        ("", "We hear rain.", "We hear rain."),
    ],
)
def test_a_transcript_and_its_text_are_apart_where_the_script_has_spaces(transcript, text, joined):
    assert after_transcript(transcript, text) == joined
