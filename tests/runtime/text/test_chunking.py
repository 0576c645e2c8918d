"""Long text cut into chunks."""

import textwrap
from itertools import accumulate

import pytest
import regex
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from support import NANO, NANO_CASES

from framekiln.runtime.text.chunking import split_text
from framekiln.runtime.text.chunks import Boundary
from framekiln.runtime.text.normalizer import Needs
from framekiln.runtime.text.reading import read_text
from framekiln.runtime.text.scripts import after_transcript, is_speakable

TOKENIZER = sentencepiece.SentencePieceProcessor(model_file=str(NANO / "checkpoint" / "tokenizer.model"))
NEEDS = Needs(True, lambda _: True)


def count(text):
    return len(TOKENIZER.encode(text))


def chunks_of(text, budget, count=len, normalize=None):
    return split_text(read_text(text, normalize, NEEDS), count, budget)


def texts_of(*arguments, **options):
    return [chunk.text for chunk in chunks_of(*arguments, **options)]


@pytest.mark.parametrize("case", [NANO_CASES["chunking"][index] for index in (0, 3, 4, 5, 6)])
def test_cuts_are_upstreams_but_add_no_mark_and_no_pause_inside_a_sentence(case):
    chunks = chunks_of(case["text"], case["max_text_tokens"], count)
    wanted = [*case["chunks"][:-1], case["chunks"][-1].removesuffix("。")]
    assert [chunk.text for chunk in chunks] == wanted
    pauses = [pause * text.endswith(("。", "！")) for text, pause in zip(wanted, case["pause_seconds"], strict=False)]
    assert [chunk.pause for chunk in chunks[:-1]] == pauses


def test_a_decimal_stays_whole_where_upstream_cuts_it():
    case = NANO_CASES["chunking"][2]
    chunks = texts_of(case["text"], case["max_text_tokens"], count)
    assert chunks[0].capitalize() == case["chunks"][0]
    assert " ".join(chunks) == case["text"]
    assert max(map(count, chunks)) <= case["max_text_tokens"]


def test_a_run_of_marks_stays_with_its_sentence():
    assert texts_of("Wait... What?! ... Go north.", 10) == ["Wait...", "What?! ...", "Go north."]


@pytest.mark.parametrize("word", ["Mrs.", "Dr.", "Ms.", "St.", "J. R.", "the U.S.", "e.g.", "i.e.,", "Prof."])
def test_no_chunk_ends_on_an_abbreviation_whatever_the_budget(word):
    text = f"The ships are quiet. We bring warm bread to {word} Green near the old stone house on the river."
    for budget in range(12, 80):
        assert not [chunk for chunk in texts_of(text, budget)[1:-1] if chunk.endswith((".", ".,"))]


@pytest.mark.parametrize("word", ["help.desk@example.org", "https://example.org/a,b?c=1", "U.S.", "東京 station"])
def test_addresses_and_spaces_stay_as_they_are(word):
    text = f"Write to {word} today." + " We hear the morning birds over the green hills." * 8
    assert " ".join(texts_of(text, 75, count)) == text
    for budget in range(10, 40):
        assert any(word.split()[0] in chunk for chunk in texts_of(text, budget))


@pytest.mark.parametrize(
    "sentence",
    [
        "हम नदी के किनारे टहलने जाएंगे।",
        "هل ستذهب إلى السوق اليوم؟",
        "ہم آج بازار جائیں گے۔",
        "วันนี้อากาศดีมากเราจะไปเดินเล่นที่ริมแม่น้ำ",
        "Մենք գնում ենք գետի մոտ։",
        "Πού θα πάμε σήμερα το πρωί;",
        "ዛሬ አየሩ በጣም ጥሩ ነው።",
    ],
    ids=["Hindi", "Arabic", "Urdu", "Thai", "Armenian", "Greek", "Amharic"],
)
def test_other_scripts_are_cut_at_their_own_marks(sentence):
    chunks = chunks_of(" ".join([sentence] * 3), len(sentence) * 3 // 2)
    assert [(chunk.text, chunk.boundary) for chunk in chunks] == [(sentence, Boundary.SENTENCE)] * 3


@pytest.mark.parametrize(
    "unit", ["น้ำที่เกี่ยวข้อง", "क्षत्रियस्त्री", "e\u0301a\u0308", "字👨\u200d👩\u200d👧", "\u1112\u1161\u11ab"]
)
def test_a_forced_cut_divides_no_cluster(unit):
    text = unit * 40
    ends = {cluster.end() for cluster in regex.finditer(r"\X", text)}
    for budget in (3, 7, 11):
        chunks = texts_of(text, budget)
        assert len(chunks) > 2 and set(accumulate(map(len, chunks))) <= ends
        assert not any(chunk.endswith("เ") for chunk in chunks)


def test_characters_of_many_tokens_are_cut_to_the_budget():
    assert max(map(count, texts_of("\ufdfa" * 200, 75, count))) <= 75


def test_a_forced_cut_divides_no_tag():
    for budget in range(5, 30):
        assert sum("[pause 1.5s]" in chunk for chunk in texts_of("we wait here [pause 1.5s] and go on", budget)) == 1


@pytest.mark.parametrize("normalize", [None, "auto"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_blocks_are_boundaries_with_pauses_to_match(normalize, line_end):
    text = "# Report\nRain falls. It\nis cold.\n\nWe need these:\n- warm bread\n- green tea\n\nThat is all."
    chunks = chunks_of(text.replace("\n", line_end), 200, normalize=normalize)
    said = ["Report", "Rain falls. It is cold", "We need these:", "warm bread", "green tea", "That is all"]
    assert [chunk.said.strip("#-. ") for chunk in chunks] == said
    heading, paragraph, _, item, *_ = (chunk.pause for chunk in chunks)
    assert heading > paragraph > item > chunks_of("Rain falls.", 200)[0].pause


@pytest.mark.parametrize("width", [20, 30, 45, 72])
def test_a_break_in_wrapped_prose_is_a_space(width):
    prose = "We brought warm bread to Mrs. Green in London in 1984. Then the Dutch ships came up the Thames with Anna."
    assert [chunk.said for chunk in chunks_of(textwrap.fill(prose, width), 200)] == [prose]


def test_a_chunk_keeps_the_speaker_of_its_turn():
    chunks = chunks_of("[S1] We hear the rain. It falls all day. [S2] Yes, so it does. And all night too.", 24)
    assert [chunk.said[:8] for chunk in chunks] == ["[S1] We ", "[S1] It ", "[S2] Yes", "[S2] And"]


NUMBERS = ("3.5", "1,000,000", "12:30", "2026")
WORDS = (
    "river",
    "We",
    "Dr.",
    "—",
    "...",
    "?",
    '"go"',
    "(rain.)",
    "今天很好",
    "。",
    "，",
    "🌧",
    "\n",
    "\n\n- ",
    *NUMBERS,
)
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(" ".join) | st.text(max_size=200)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(TEXTS.filter(is_speakable), st.integers(1, 30))
def test_chunks_rejoin_to_the_input_exactly(text, budget):
    chunks = chunks_of(text, budget, count)
    rejoined = ""
    for chunk in chunks:
        assert is_speakable(chunk.text)
        between = text[len(rejoined) : text.index(chunk.text, len(rejoined))]
        assert not between.strip()
        rejoined += between + chunk.text
    assert rejoined.rstrip() == text.rstrip()
    sentences = [share.sentence or "" for chunk in chunks for share in chunk.shares]
    assert "".join("".join(sentences).split()) == "".join(text.split())
    for number in NUMBERS:
        assert sum(chunk.text.count(number) for chunk in chunks) == text.count(number)


@pytest.mark.parametrize(
    "unit", ["river ", "\ufdfa", "a", "Hi. ", "字"], ids=["words", "ligature", "letters", "sentences", "Chinese"]
)
def test_work_grows_with_the_length_and_no_faster(unit):
    def characters_counted(repeats):
        seen = []
        chunks_of(unit * repeats, 20, lambda piece: seen.append(len(piece)) or count(piece))
        return sum(seen)

    assert characters_counted(4096) < 12 * characters_counted(410) < 12 * 410 * 30 * len(unit)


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
