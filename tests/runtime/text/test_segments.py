"""The times of sentences, in whole results and in streams."""

from itertools import accumulate

import pytest
import torch
from support import omnivoice
from support.speech import frames, stored_nano

from framekiln import Segment
from framekiln.runtime.segments import Timeline
from framekiln.runtime.text.chunks import Share

SENTENCES = ["Kiln fires warm old lamps.", "We hear the morning birds.", "Bring bread to the green river."]
TEXT = " ".join(SENTENCES)


def times(segments):
    return [time for segment in segments for time in (segment.start, segment.end)]


@pytest.mark.parametrize("text", [TEXT, list(TEXT)], ids=["whole", "fed"])
def test_a_piece_has_the_segments_that_end_in_it(text):
    settings = frames(5, max_text_tokens=14)
    pieces = list(stored_nano().stream(text, **settings))
    segments = [segment for piece in pieces for segment in piece.segments]
    assert [segment.text for segment in segments] == SENTENCES
    assert times(segments) == pytest.approx([0, 0.4, 0.64, 1.04, 1.28, 1.68])
    assert times(stored_nano().speak(TEXT, **settings).segments) == pytest.approx(times(segments))
    for piece, end in zip(pieces, accumulate(piece.seconds for piece in pieces), strict=True):
        assert [segment.end for segment in piece.segments] in ([], [pytest.approx(end)])


def test_a_chunk_that_stops_at_once_has_a_segment_of_no_length(monkeypatch):
    monkeypatch.setattr("framekiln.runtime.stepwise.engine.Run.length", 0, raising=False)
    assert stored_nano().speak("Hello.", **frames(1)).segments == (Segment("Hello.", 0, 0),)


def test_sentences_of_one_chunk_part_at_the_pause_between_them():
    waveform = torch.ones(1, 4000)
    waveform[:, 1500:1700] = 0
    first, second = Timeline(1000).add([Share("One.", 10), Share("Two.", 10)], waveform.split(700, dim=1))
    assert (first.start, second.end) == (0, 4)
    assert 1.5 < first.end == second.start < 1.7


def test_a_sentence_may_span_chunks():
    timeline = Timeline(1000)
    assert timeline.add([Share(None, 10)], [torch.ones(1, 500)]) == ()
    assert timeline.add([Share("Long.", 10)], [torch.ones(1, 700)]) == (Segment("Long.", 0, 1.2),)


def test_omnivoice_has_segments_too(tmp_path):
    text = "The night train waits for nobody by the sea. It was late again by the grey sea today."
    model = omnivoice.eager(tmp_path)
    pieces = list(model.stream(text, steps=1))
    segments = [segment for piece in pieces for segment in piece.segments]
    assert " ".join(segment.text for segment in segments) == text
    assert [segment.end for segment in segments] == pytest.approx(list(accumulate(piece.seconds for piece in pieces)))
