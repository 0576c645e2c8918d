"""`framekiln speak` and `framekiln generate`."""

import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..artifacts.errors import Error
from .batch import fields_of, generate_file, speak_file
from .shared import AsJson, BundlePath, Device, LowMemory, Slots, load_model, note, numbers, print_json, read_text

Source = Annotated[
    Path | None, typer.Option("--input", "-i", help="A file with a request on each line, as text or JSON. Resumes.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the draws repeatable. Default: a new one each time.")]
Temperature = Annotated[str | None, typer.Option(metavar="T[,T...]", help="0 is argmax.")]
TopK = Annotated[str | None, typer.Option(metavar="K[,K...]", help="0 is off.")]
TopP = Annotated[str | None, typer.Option(metavar="P[,P...]", help="1 is off.")]
Repetition = Annotated[str | None, typer.Option(metavar="R[,R...]", help="1 is off.")]
Presence = Annotated[str | None, typer.Option(metavar="R[,R...]", help="0 is off.")]
VoicePath = Annotated[
    list[Path] | None, typer.Option(metavar="CLIP", help="A sound file or saved voice; one a speaker.")
]
Transcript = Annotated[str | None, typer.Option(help="What the clip says. MOSS continues it; OmniVoice needs it.")]
MaxFrames = Annotated[int | None, typer.Option(help="The most frames for each chunk of text.")]
MinFrames = Annotated[int | None, typer.Option(help="Do not stop before this many frames.")]
Codebooks = Annotated[int | None, typer.Option(help="Use only the first N codebooks.")]
MaxTextTokens = Annotated[int | None, typer.Option(help="Longer text is spoken in chunks. 0 never cuts it.")]
StopTemperature = Annotated[float | None, typer.Option(help="For the decision to stop.")]
StopTopK = Annotated[int | None, typer.Option(help="For the decision to stop.")]
StopTopP = Annotated[float | None, typer.Option(help="For the decision to stop.")]
Field = Annotated[str | None, typer.Option(help="A prompt field of the larger MOSS models or OmniVoice.")]
Duration = Annotated[float | None, typer.Option(help="The seconds of speech to ask the model for.")]
Guidance = Annotated[
    float | None, typer.Option(help="How far to push from the neutral prompt; 1 is off (OmniVoice: 0).")
]
Neutral = Annotated[str | None, typer.Option(help="The instruction of guidance's neutral prompt.")]
Frames = Annotated[int | None, typer.Option(help="The duration, in frames.")]
Speed = Annotated[float | None, typer.Option(help="OmniVoice: divides the estimated duration.")]
Steps = Annotated[int | None, typer.Option(help="OmniVoice: passes over the frames.")]
Masking = Annotated[float | None, typer.Option(help="OmniVoice: see docs/omnivoice.md.")]
Denoise = Annotated[bool | None, typer.Option(help="OmniVoice: ask for clean speech from a noisy clip.")]

_LISTS = ("temperature", "top_k", "top_p", "repetition_penalty", "presence_penalty", "stop_ids")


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
    normalize: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Rewrites the text first, as to spell numbers out.")
    ] = None,
    show_text: Annotated[bool, typer.Option("--show-text", help="Print the chunks that will be spoken.")] = False,
    voice: VoicePath = None,
    transcript: Transcript = None,
    seed: Seed = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    presence_penalty: Presence = None,
    stop_temperature: StopTemperature = None,
    stop_top_k: StopTopK = None,
    stop_top_p: StopTopP = None,
    max_frames: MaxFrames = None,
    min_frames: MinFrames = None,
    n_vq: Codebooks = None,
    max_text_tokens: MaxTextTokens = None,
    language: Field = None,
    instruction: Field = None,
    quality: Field = None,
    sound_event: Field = None,
    ambient_sound: Field = None,
    duration: Duration = None,
    guidance: Guidance = None,
    neutral_instruction: Neutral = None,
    frames: Frames = None,
    speed: Speed = None,
    steps: Steps = None,
    t_shift: Masking = None,
    layer_penalty: Masking = None,
    position_temperature: Masking = None,
    class_temperature: Masking = None,
    chunk_threshold: Masking = None,
    chunk_duration: Masking = None,
    denoise: Denoise = None,
    low_memory: LowMemory = False,
    postprocess: Annotated[bool | None, typer.Option(help="OmniVoice: shorten long silences.")] = None,
    mono: Annotated[bool | None, typer.Option("--mono/--stereo", help="Whether to mix the channels down.")] = None,
    n: Annotated[int | None, typer.Option("--n", help="Write this many candidates, as OUT-1.wav and so on.")] = None,
    device: Device = None,
    slots: Slots = None,
) -> None:
    """Speak a text into a sound file. A sampling setting may list one value for each codebook."""
    from ..runtime.audio import sound_format

    settings = _settings(context, "text", "source", "output", "ending", "show_text")
    piped = str(output) == "-"
    words = _text(text, source)
    sound_format(f"x.{ending or 'wav'}" if piped or source else output)
    if piped and (source or n is not None or sys.stdout.isatty()):
        raise Error("-o - pipes one text's audio to another program. For a terminal, --input or --n, name an output.")
    if show_text if source else ending:
        raise Error("--show-text goes with a TEXT, and --format with --input. Leave it out.")
    model = load_model(bundle, device, slots, low_memory=low_memory)
    if source is not None:
        speak_file(model, source, output, ending or "wav", settings)
        return
    for chunk in model.spoken_text(words, **settings) if show_text else ():
        note(chunk)
    if piped:
        _pipe(model.stream(words, **settings))
        return
    spoken: Any = model.speak(words, **settings)
    for audio in [spoken] if n is None else spoken:
        path = output if n is None else output.with_stem(f"{output.stem}-{audio.candidate + 1}")
        audio.save(path)
        print(f"Wrote {audio.seconds:.2f} s of audio to {path} (finish reason: {audio.finish_reason}).")
        if not audio.seconds:
            note("warning: the model stopped before its first frame. Try another --seed, or --min-frames.")
        _warn_if_cut(audio.finish_reason, "--max-frames")


def generate(
    context: typer.Context,
    bundle: BundlePath,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The text, or - for standard input.")] = None,
    source: Source = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="With --input: the JSON Lines to write.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it stands, with no chat template.")] = False,
    stop_ids: Annotated[str | None, typer.Option(metavar="ID[,ID...]", help="Tokens that end the text.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="Whether a model that can think first does so.")] = None,
    rng: Annotated[str | None, typer.Option(help="philox (default), or counter_cdf_v2 for EdgeRock's draws.")] = None,
    attempt_id: Annotated[int | None, typer.Option(help="The request's id in counter_cdf_v2. Default: 0.")] = None,
    seed: Seed = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Repetition = None,
    presence_penalty: Presence = None,
    voice: VoicePath = None,
    transcript: Transcript = None,
    stop_temperature: StopTemperature = None,
    stop_top_k: StopTopK = None,
    stop_top_p: StopTopP = None,
    max_frames: MaxFrames = None,
    min_frames: MinFrames = None,
    n_vq: Codebooks = None,
    max_text_tokens: MaxTextTokens = None,
    language: Field = None,
    instruction: Field = None,
    quality: Field = None,
    sound_event: Field = None,
    ambient_sound: Field = None,
    duration: Duration = None,
    guidance: Guidance = None,
    neutral_instruction: Neutral = None,
    frames: Frames = None,
    speed: Speed = None,
    steps: Steps = None,
    t_shift: Masking = None,
    layer_penalty: Masking = None,
    position_temperature: Masking = None,
    class_temperature: Masking = None,
    chunk_threshold: Masking = None,
    chunk_duration: Masking = None,
    denoise: Denoise = None,
    low_memory: LowMemory = False,
    device: Device = None,
    as_json: AsJson = False,
    slots: Slots = None,
) -> None:
    """Print a text model's answer, or a speech model's codes with one frame a line."""
    from ..artifacts.bundle import Bundle

    settings = _settings(context, "prompt", "source", "output", "raw", "as_json")
    settings |= {"chat": False} if raw else {}
    words = _text(prompt, source, raw=raw)
    if (source is None) != (output is None) or str(output) == "-":
        raise Error("--input and -o FILE go together. A single answer is printed.")
    if slots is None and source is None and Bundle.open(bundle).manifest.plan.decoder.frames is None:
        slots = 1  # all that one answer uses, where a large bucket's would take most of a GPU
    model = load_model(bundle, device, slots, low_memory=low_memory)
    if source is not None and output is not None:
        generate_file(model, source, output, settings)
        return
    if model.manifest.plan.decoder.frames is None and not as_json:
        encoding = sys.stdout.encoding
        for piece in model.stream(words, **settings):
            if not _write((piece.text + "\n" * bool(piece.finish_reason)).encode(encoding, "replace")):
                break
            _warn_if_cut(piece.finish_reason, "--max-tokens")
        return
    result = model.generate(words, **settings)
    if as_json:
        print_json(fields_of(result))
    elif result.codes is not None:
        print("\n".join(" ".join(map(str, frame)) for frame in result.codes.tolist()))
    _warn_if_cut(result.finish_reason, "--max-tokens" if result.codes is None else "--max-frames")


def _pipe(pieces: Iterable[Any]) -> None:
    from ..runtime.audio import wav_stream

    for piece, content in wav_stream(pieces):
        if not _write(content):
            break
        _warn_if_cut(piece.finish_reason, "--max-frames")


def _write(content: bytes) -> bool:
    """Send to standard output at once. Returns False if its reader has had enough."""
    try:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return False
    return True


def _settings(context: typer.Context, *others: str) -> dict[str, Any]:
    """The command's options that are settings of the library, under the same names."""
    skipped = ("bundle", "device", "slots", "low_memory", *others)
    settings = {name: value for name, value in context.params.items() if name not in skipped and value is not None}
    voices = list(settings.pop("voice", ()))
    if voices:
        settings["voice"] = voices
    if "normalize" in settings:
        try:
            settings["normalize"] = pkgutil.resolve_name(settings["normalize"])
        except (ImportError, AttributeError, ValueError) as error:
            raise Error(f"--normalize takes MODULE:FUNCTION of an installed module: {error}.") from error
    if "neutral_instruction" in settings:
        settings["neutral"] = {"instruction": settings.pop("neutral_instruction")}
    for name in settings.keys() & _LISTS:
        values = numbers("--" + name.replace("_", "-"), settings[name])
        settings[name] = values[0] if len(values) == 1 else values
    return settings


def _text(argument: str | None, source: Path | None, *, raw: bool = False) -> str:
    """A `raw` text keeps its white space, but for the line break that ends standard input."""
    if (argument is None) == (source is None):
        raise Error("Give either a text or --input FILE.")
    if argument != "-":
        return argument or ""
    text = read_text(sys.stdin.buffer.read(), "Standard input")
    return text.removesuffix("\n") if raw else text.strip()


def _warn_if_cut(finish_reason: str | None, option: str) -> None:
    if finish_reason == "repetition":
        note("warning: the model fell into a loop, and was stopped. Try another --seed.")
    if finish_reason == "length":
        note(f"warning: the output was cut off by {option} or by the bundle's context, before the model stopped.")
