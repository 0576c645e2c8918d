"""`framekiln speak` and `framekiln generate`."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from ..artifacts.errors import Error
from ..runtime.settings.kinds import KINDS, SPEECH_KINDS
from ..runtime.text.files import read_stream, read_text_file
from . import speaking
from .batch.journal import Record
from .batch.requests import read_requests
from .batch.run import fields_of, generate_file, speak_file
from .options import SettingOptions
from .shared import (
    AsJson,
    BundlePath,
    Device,
    Expect,
    LowMemory,
    Slots,
    load_model,
    note,
    print_json,
    warn_if_cut,
    with_normalizer,
    write_text,
)

if TYPE_CHECKING:
    from ..runtime.audio import Audio
    from ..runtime.outputs import Output, TextPiece

Source = Annotated[
    Path | None, typer.Option("--input", "-i", help="A request on each line: text, JSON, CSV, TSV or id|text. Resumes.")
]
_SPEAK = SettingOptions(SPEECH_KINDS, audio=True)
_GENERATE = SettingOptions(KINDS, audio=False)


@_SPEAK.add_to
def speak(
    context: typer.Context,
    bundle: BundlePath,
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="What to say, or - for standard input.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .wav, .flac, .ogg or .mp3 file; - to pipe wav; a folder with --input."),
    ] = None,
    text_file: Annotated[
        Path | None, typer.Option("--text-file", "-f", help="A text or markdown file to speak, up to a whole book.")
    ] = None,
    source: Source = None,
    ending: Annotated[
        str | None, typer.Option("--format", help="With --input: wav (default), flac, ogg or mp3.")
    ] = None,
    subtitles: Annotated[Path | None, typer.Option(help="Write each sentence's times to a .srt or .vtt file.")] = None,
    retries: Annotated[
        int, typer.Option(min=0, max=100, help="Further seeds to try on a chunk that runs away or stops at once.")
    ] = 2,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Print the chunks that will be spoken. Without -o, only that.")
    ] = False,
    device: Device = None,
    slots: Slots = None,
    low_memory: LowMemory = False,
    expect: Expect = None,
    **options: object,
) -> None:
    """Speak a text into a sound file. If a long one is interrupted, the same command resumes it.

    A sampling setting may list one value for each codebook. With --n, the files are OUT-1.wav and so on.
    """
    settings: Record = _SPEAK.settings(context.params)
    if [text, text_file, source].count(None) != 2:
        raise Error("Give either a text, --text-file FILE or --input FILE.")
    if output is None and not show_text:
        raise Error("Name the output with -o, or give --show-text to see what would be said.")
    if source is not None:
        file = read_requests(source)
        if not speaking.is_one_text(file, output):
            speaking.check_batch(output, ending, subtitles, show_text)
            model = load_model(bundle, device, slots, low_memory=low_memory, expect=expect)
            if output is None:
                speaking.preview_requests(model, file, settings)
            else:
                speak_file(model, file, output, ending or "wav", settings, retries)
            return
    path = text_file or source
    words = _text(speaking.not_a_file(text)) if path is None else read_text_file(path).strip()
    speaking.check_outputs(output, ending, subtitles, many=options["n"] is not None)
    model = load_model(bundle, device, slots, low_memory=low_memory, expect=expect)
    settings = with_normalizer(model, settings)
    for chunk in model.spoken_text(words, **settings) if show_text else ():
        if output is not None:
            note(" ".join(chunk.split()))
        elif not write_text(" ".join(chunk.split()) + "\n"):
            break
    if str(output) == "-":
        speaking.pipe(cast("Iterable[Audio]", model.stream(words, **settings)), subtitles)
    elif output is not None and options["n"] is not None:
        speaking.write_candidates(cast("list[Audio]", model.speak(words, **settings)), output, subtitles)
    elif output is not None:
        speaking.narrate(model, words, output, subtitles, retries, settings)


@_GENERATE.add_to
def generate(
    context: typer.Context,
    bundle: BundlePath,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The text, or - for standard input.")] = None,
    source: Source = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="With --input: the JSON Lines to write.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it stands, with no chat template.")] = False,
    device: Device = None,
    slots: Slots = None,
    low_memory: LowMemory = False,
    expect: Expect = None,
    as_json: AsJson = False,
    **options: object,
) -> None:
    """Print a text model's answer, or a speech model's codes with one frame a line.

    With --n, an empty line comes between the candidates, and --json prints a list.
    """
    settings: Record = _GENERATE.settings(context.params)
    if raw:
        settings["chat"] = False
    single = options["n"] is None
    if (prompt is None) == (source is None):
        raise Error("Give either a text or --input FILE.")
    file = None if source is None else read_requests(source)
    words = _text(prompt or "", raw=raw)
    if (source is None) != (output is None) or str(output) == "-":
        raise Error("--input and -o FILE go together. A single answer is printed.")

    from ..artifacts.bundle import Bundle

    if slots is None and source is None and single and Bundle.open(bundle).manifest.plan.decoder.frames is None:
        slots = 1  # all that one answer uses, where a large bucket's would take most of a GPU
    model = load_model(bundle, device, slots, low_memory=low_memory, expect=expect)
    if file is not None and output is not None:
        with _printed_on_success() if as_json else nullcontext():
            generate_file(model, file, output, settings)
        return
    settings = with_normalizer(model, settings)
    if model.manifest.plan.decoder.frames is None and single and not as_json:
        for piece in cast("Iterable[TextPiece]", model.stream(words, **settings)):
            if not write_text(f"{piece.text}\n" if piece.finish_reason else piece.text):
                break
            warn_if_cut(piece.finish_reason, "--max-tokens")
        return
    generated = model.generate(words, **settings)
    results = generated if isinstance(generated, list) else [generated]
    if as_json:
        records = [fields_of(result) for result in results]
        print_json(records[0] if single else records)
    else:
        write_text("\n".join(f"{_printed(result)}\n" for result in results))
    for result in results:
        warn_if_cut(result.finish_reason, "--max-tokens" if result.codes is None else "--max-frames")


@contextmanager
def _printed_on_success() -> Iterator[None]:
    """After a failure, what was printed goes to standard error instead, so that the output is the JSON error."""
    held = io.StringIO()
    stream = sys.stderr
    try:
        with redirect_stdout(held):
            yield
        stream = sys.stdout
    finally:
        stream.write(held.getvalue())


def _printed(result: "Output") -> str:
    if result.codes is None:
        return result.text or ""
    return "\n".join(" ".join(map(str, frame)) for frame in result.codes.tolist())


def _text(argument: str, *, raw: bool = False) -> str:
    """The argument, or standard input for -. A `raw` one keeps its white space, but for the line break at its end."""
    if argument != "-":
        return argument
    if sys.stdin is None:
        raise Error("Standard input is closed. Pipe a text in, or give one in place of -.")
    text = read_stream(sys.stdin.buffer, "Standard input")
    return text.removesuffix("\n") if raw else text.strip()
