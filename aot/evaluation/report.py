"""The report: one page that holds its own audio, runs no script and fetches nothing."""

import base64
import io
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import soundfile

from ...artifacts.atomic import new_file
from ...artifacts.errors import Error
from ...artifacts.paths import user_path
from ...runtime.audio import Audio
from . import levels, statistics, summary
from .recording import Recording
from .results import FLAGS, MEASURES, Evaluation, Utterance

PAGE = "index.html"
_MARK = b'<meta name="generator" content="framekiln eval">'  # in the head of a page that may be replaced
_MOST_AUDIO = 64 * 2**20  # bytes in the page; a browser is slow to open more
_MOST_PLAYERS = 400  # browsers limit a page's media elements
_BARS = 120  # of a waveform that fills its width


class Take(NamedTuple):
    """One side of a row."""

    role: str
    utterance: Utterance
    source: str  # the audio as a data URL; empty if there is none, or no room for it
    bars: list[float]  # its levels, on the time scale of the row's longer take


class Row(NamedTuple):
    number: int
    takes: list[Take]  # the baseline's first


def check_report_folder(folder: str | os.PathLike[str]) -> Path:
    """The page's path. Refuses a folder that cannot be written, or that has someone else's page. Changes nothing."""
    page = user_path(folder) / PAGE
    try:
        nearest = next(parent for parent in page.absolute().parents if os.path.lexists(parent))
        tempfile.TemporaryFile(dir=nearest).close()
        if os.path.lexists(page) and not _is_report(page):
            raise Error(f"{page} exists and is not a report of framekiln's. Move it, or choose another folder.")
    except OSError as error:
        raise Error(f"Cannot write a report in {folder}: {error.strerror}. Choose another folder.") from error
    return page


def _is_report(page: Path) -> bool:
    if not page.is_file():
        return False
    with page.open("rb") as file:
        return _MARK in file.read(1024)


def write_report(folder: str | os.PathLike[str], evaluation: Evaluation, recording: Recording) -> Path:
    """Write the page, in place of an earlier report if there is one, and return its path."""
    page = check_report_folder(folder)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html.jinja").render(
        evaluation=evaluation,
        rows=list(_rows(evaluation, recording)),
        summary=summary,
        measures=MEASURES,
        flags=FLAGS,
        false_alarms=statistics.FALSE_ALARMS,
        full_width=_BARS,
    )
    with new_file(page) as draft:
        draft.write_bytes(html.encode(errors="replace"))
    return page


def _rows(evaluation: Evaluation, recording: Recording) -> Iterator[Row]:
    """The worst first. Once the page is full, the later ones go without their audio."""
    sides = [("Bundle", evaluation.utterances, recording.speech.audio)]
    if evaluation.baseline is not None and recording.baseline is not None:
        sides.insert(0, ("Baseline", evaluation.baseline.utterances, recording.baseline.audio))
    size = 0
    for place, number in enumerate(summary.worst_first(evaluation)):
        has_room = size < _MOST_AUDIO and place * len(sides) < _MOST_PLAYERS
        longest = max(clips[number].seconds for _, _, clips in sides)
        takes = []
        for role, utterances, clips in sides:
            audio = clips[number]
            source = ""
            bars = []
            if audio.seconds and has_room:
                source = _data_url(audio)
                bars = levels.envelope(audio, math.ceil(_BARS * (audio.seconds / longest)))
            size += len(source)
            takes.append(Take(role, utterances[number], source, bars))
        yield Row(number, takes)


def _data_url(audio: Audio) -> str:
    """FLAC, since a lossy format would add faults of its own."""
    content = io.BytesIO()
    soundfile.write(content, audio.waveform.clamp(-1, 1).T.numpy(), audio.sample_rate, format="FLAC")
    return "data:audio/flac;base64," + base64.b64encode(content.getvalue()).decode()
