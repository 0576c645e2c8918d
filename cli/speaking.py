"""The parts of `framekiln speak`: what it refuses before the model loads, and each kind of output."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..artifacts.errors import Error
from ..runtime.outfiles import check_writable
from .batch.journal import Record
from .batch.requests import RequestFile
from .batch.run import tries_in_words
from .process import write_output
from .progress import progress_bar
from .shared import note, warn_if_cut, with_normalizer, write_text

if TYPE_CHECKING:
    from ..runtime.audio import Audio
    from ..runtime.model import Model
    from ..runtime.segments import Segment

_SOUND_ENDINGS = (".wav", ".flac", ".ogg", ".mp3", ".m4a", ".m4b", ".aac", ".opus")
_TEXT_FILE_NAME = re.compile(r"\S+\.(?:txt|text|md|markdown)", re.IGNORECASE)


def not_a_file(text: str | None) -> str:
    """Whoever names a file for the text hardly wants its name said."""
    assert text is not None
    try:
        names_a_file = bool(Path(text).suffix or "/" in text) and Path(text).is_file()
    except (OSError, ValueError):
        names_a_file = False
    if names_a_file:
        raise Error(
            f"{text} is a file. To speak what it holds, give --text-file {text}; to say its name, pipe that in."
        )
    if _TEXT_FILE_NAME.fullmatch(text):
        note(f"warning: there is no file {text}, so these words are spoken. A file goes after --text-file.")
    return text


def is_one_text(file: RequestFile, output: Path | None) -> bool:
    """Whether --input was given what --text-file takes: prose, and one sound file for it."""
    if output is None or output.suffix.lower() not in _SOUND_ENDINGS or output.is_dir():
        return False
    if not file.plain:
        raise Error(f"{file.path} has a request on each line, and each gets a file. Give -o a folder.")
    return True


def check_batch(output: Path | None, ending: str | None, subtitles: Path | None, show_text: bool) -> None:
    from ..runtime.audio import sound_format

    sound_format(f"x.{ending or 'wav'}")
    if str(output) == "-":
        raise Error("-o - pipes one text's audio to another program. With --input, name a folder.")
    if subtitles is not None:
        raise Error("--subtitles goes with one text. Leave it out, or give the file with --text-file.")
    if show_text and output is not None:
        raise Error("With --input, --show-text is a preview. Leave out -o, or it.")


def check_outputs(output: Path | None, ending: str | None, subtitles: Path | None, *, many: bool) -> None:
    """Before the model loads."""
    from ..runtime.audio import sound_format
    from ..runtime.narration.subtitles import subtitle_format

    if ending:
        raise Error("--format goes with --input and a folder. Leave it out: the ending of -o gives the format.")
    if str(output) == "-":
        if many or sys.stdout.isatty():
            raise Error("-o - pipes one text's audio to another program. For a terminal or --n, name an output.")
    elif output is not None:
        sound_format(output)
        check_writable(output)
    if subtitles is not None:
        if output is None:
            raise Error("--subtitles times speech, and a preview makes none. Give -o too.")
        subtitle_format(subtitles)
        check_writable(subtitles)


def preview_requests(model: "Model", file: RequestFile, settings: Record) -> None:
    settings = with_normalizer(model, settings)
    for request in file.requests:
        try:
            if isinstance(request.item, Error):
                raise request.item
            own = settings | request.item
            chunks = model.spoken_text(own.pop("prompt"), **own)
        except Error as error:
            note(f"{file.path}, line {request.number}: {error}")
            continue
        lead = "" if request.id is None else " ".join(request.id.split()) + "\t"
        if not write_text("".join(f"{lead}{' '.join(chunk.split())}\n" for chunk in chunks)):
            return


def narrate(model: "Model", text: str, output: Path, subtitles: Path | None, retries: int, settings: Record) -> None:
    from ..runtime.narration.parts import parts_folder
    from ..runtime.narration.subtitles import timestamp

    try:
        with progress_bar("chunks") as progress:
            made = model.narrate(text, output, subtitles=subtitles, retries=retries, progress=progress, **settings)
    except BaseException:
        if (parts_folder(output) / "seed").is_file():
            note(f"What was made is in {parts_folder(output)}. The same command goes on from there.")
        raise
    if made.resumed:
        note(f"{made.resumed} of {made.chunks} chunks were kept from an earlier run.")
    if made.retried:
        note(f"{made.retried} of {made.chunks} chunks were tried again with another seed.")
    for chunk, start, words, fault, tries in made.failures:
        note(f"warning: chunk {chunk}, at {timestamp(start)}, {fault} in {tries_in_words(tries)}: {words[:200]!r}")
    _report(output, made.seconds, made.finish_reason)


def write_candidates(candidates: list["Audio"], output: Path, subtitles: Path | None) -> None:
    from ..runtime.narration.subtitles import write_subtitles

    for number, audio in enumerate(candidates, start=1):
        path = output.with_stem(f"{output.stem}-{number}")
        audio.save(path)
        if subtitles is not None:
            write_subtitles(subtitles.with_stem(f"{subtitles.stem}-{number}"), audio.segments)
        _report(path, audio.seconds, audio.finish_reason)


def _report(path: Path, seconds: float, finish_reason: str | None) -> None:
    print(f"Wrote {seconds:.2f} s of audio to {path} (finish reason: {finish_reason}).")
    if not seconds:
        note("warning: the model stopped before its first frame. Try another --seed, or --min-frames.")
    warn_if_cut(finish_reason, "--max-frames")


def pipe(pieces: Iterable["Audio"], subtitles: Path | None) -> None:
    from ..runtime.audio import wav_stream
    from ..runtime.narration.subtitles import write_subtitles

    segments: list[Segment] = []
    for piece, content in wav_stream(pieces):
        if not write_output(content):
            break
        segments += piece.segments
        warn_if_cut(piece.finish_reason, "--max-frames")
    if subtitles is not None:
        write_subtitles(subtitles, segments)
