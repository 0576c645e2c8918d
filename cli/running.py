"""`framekiln speak` and `framekiln generate`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from ..artifacts.errors import Error
from ..runtime.settings.kinds import KINDS, SPEECH_KINDS
from ..runtime.text.files import read_stream
from .batch import fields_of, generate_file, read_requests, speak_file
from .journal import Record
from .options import SettingOptions
from .process import write_output
from .shared import AsJson, BundlePath, Device, LowMemory, Slots, load_model, note, print_json

if TYPE_CHECKING:
    from ..runtime.audio import Audio
    from ..runtime.outputs import Output, TextPiece

Source = Annotated[
    Path | None, typer.Option("--input", "-i", help="A file with a request on each line, as text or JSON. Resumes.")
]
_SPEAK = SettingOptions(SPEECH_KINDS, audio=True)
_GENERATE = SettingOptions(KINDS, audio=False)


@_SPEAK.add_to
def speak(
    context: typer.Context,
    bundle: BundlePath,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .wav, .flac, .ogg or .mp3 file; - to pipe wav; a folder with --input."),
    ],
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="What to say, or - for standard input.")] = None,
    source: Source = None,
    ending: Annotated[
        str | None, typer.Option("--format", help="With --input: wav (default), flac, ogg or mp3.")
    ] = None,
    show_text: Annotated[bool, typer.Option("--show-text", help="Print the chunks that will be spoken.")] = False,
    device: Device = None,
    slots: Slots = None,
    low_memory: LowMemory = False,
    **options: object,
) -> None:
    """Speak a text into a sound file.

    A sampling setting may list one value for each codebook. With --n, the files are OUT-1.wav and so on.
    """
    settings: Record = _SPEAK.settings(context.params)
    n = options["n"]
    piped = str(output) == "-"
    words = _text(text, source)

    from ..runtime.audio import sound_format

    sound_format(f"x.{ending or 'wav'}" if piped or source else output)
    if piped and (source or n is not None or sys.stdout.isatty()):
        raise Error("-o - pipes one text's audio to another program. For a terminal, --input or --n, name an output.")
    if show_text if source else ending:
        raise Error("--show-text goes with a TEXT, and --format with --input. Leave it out.")
    model = load_model(bundle, device, slots, low_memory=low_memory)
    if source is not None:
        speak_file(model, source, words, output, ending or "wav", settings)
        return
    for chunk in model.spoken_text(words, **settings) if show_text else ():
        note(chunk)
    if piped:
        _pipe(cast("Iterable[Audio]", model.stream(words, **settings)))
        return
    spoken = model.speak(words, **settings)
    for audio in spoken if isinstance(spoken, list) else [spoken]:
        path = output if n is None else output.with_stem(f"{output.stem}-{audio.candidate + 1}")
        audio.save(path)
        print(f"Wrote {audio.seconds:.2f} s of audio to {path} (finish reason: {audio.finish_reason}).")
        if not audio.seconds:
            note("warning: the model stopped before its first frame. Try another --seed, or --min-frames.")
        _warn_if_cut(audio.finish_reason, "--max-frames")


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
    words = _text(prompt, source, raw=raw)
    if (source is None) != (output is None) or str(output) == "-":
        raise Error("--input and -o FILE go together. A single answer is printed.")

    from ..artifacts.bundle import Bundle

    if slots is None and source is None and single and Bundle.open(bundle).manifest.plan.decoder.frames is None:
        slots = 1  # all that one answer uses, where a large bucket's would take most of a GPU
    model = load_model(bundle, device, slots, low_memory=low_memory)
    if source is not None and output is not None:
        generate_file(model, source, words, output, settings)
        return
    if model.manifest.plan.decoder.frames is None and single and not as_json:
        for piece in cast("Iterable[TextPiece]", model.stream(words, **settings)):
            if not _write_text(f"{piece.text}\n" if piece.finish_reason else piece.text):
                break
            _warn_if_cut(piece.finish_reason, "--max-tokens")
        return
    generated = model.generate(words, **settings)
    results = generated if isinstance(generated, list) else [generated]
    if as_json:
        records = [fields_of(result) for result in results]
        print_json(records[0] if single else records)
    else:
        _write_text("\n".join(f"{_printed(result)}\n" for result in results))
    for result in results:
        _warn_if_cut(result.finish_reason, "--max-tokens" if result.codes is None else "--max-frames")


def _printed(result: "Output") -> str:
    if result.codes is None:
        return result.text or ""
    return "\n".join(" ".join(map(str, frame)) for frame in result.codes.tolist())


def _write_text(text: str) -> bool:
    return write_output(text.encode(sys.stdout.encoding, "replace"))


def _pipe(pieces: Iterable["Audio"]) -> None:
    from ..runtime.audio import wav_stream

    for piece, content in wav_stream(pieces):
        if not write_output(content):
            break
        _warn_if_cut(piece.finish_reason, "--max-frames")


def _text(argument: str | None, source: Path | None, *, raw: bool = False) -> str:
    """The command's text, or that of its file of requests.

    A `raw` text keeps its white space, but for the line break that ends standard input.
    """
    if (argument is None) == (source is None):
        raise Error("Give either a text or --input FILE.")
    if source is not None:
        return read_requests(source)
    if argument != "-":
        return argument or ""
    if sys.stdin is None:
        raise Error("Standard input is closed. Pipe a text in, or give one in place of -.")
    text = read_stream(sys.stdin.buffer, "Standard input")
    return text.removesuffix("\n") if raw else text.strip()


def _warn_if_cut(finish_reason: str | None, option: str) -> None:
    if finish_reason == "repetition":
        note("warning: the model fell into a loop, and was stopped. Try another --seed.")
    if finish_reason == "length":
        note(f"warning: the output was cut off by {option} or by the bundle's context, before the model stopped.")
