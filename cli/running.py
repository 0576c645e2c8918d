"""`framekiln speak` and `framekiln generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..artifacts.errors import Error
from .shared import AsJson, BundlePath, Device, note, numbers, print_json

Seed = Annotated[int | None, typer.Option(help="Makes the draws repeatable. Default: a new one each time.")]
Temperature = Annotated[str | None, typer.Option(metavar="T[,T...]", help="0 is argmax.")]
TopK = Annotated[str | None, typer.Option(metavar="K[,K...]", help="0 is off.")]
TopP = Annotated[str | None, typer.Option(metavar="P[,P...]", help="1 is off.")]
Repetition = Annotated[str | None, typer.Option(metavar="R[,R...]", help="1 is off.")]
Presence = Annotated[str | None, typer.Option(metavar="R[,R...]", help="0 is off.")]
VoicePath = Annotated[
    list[Path] | None, typer.Option(metavar="CLIP", help="A sound file or saved voice; one a speaker.")
]
Transcript = Annotated[str | None, typer.Option(help="What the clip says. The speech then continues the clip.")]
MaxFrames = Annotated[int | None, typer.Option(help="The most frames for each chunk of text.")]
MinFrames = Annotated[int | None, typer.Option(help="Do not stop before this many frames.")]
Codebooks = Annotated[int | None, typer.Option(help="Use only the first N codebooks.")]
MaxTextTokens = Annotated[int | None, typer.Option(help="Longer text is spoken in chunks. 0 never cuts it.")]
StopTemperature = Annotated[float | None, typer.Option(help="For the decision to stop.")]
StopTopK = Annotated[int | None, typer.Option(help="For the decision to stop.")]
StopTopP = Annotated[float | None, typer.Option(help="For the decision to stop.")]
Field = Annotated[str | None, typer.Option(help="A prompt field of the larger MOSS models.")]
Duration = Annotated[float | None, typer.Option(help="The seconds of speech to ask the model for.")]
Guidance = Annotated[float | None, typer.Option(help="How far to push from the neutral prompt; 1 is off.")]
Neutral = Annotated[str | None, typer.Option(help="The instruction of guidance's neutral prompt.")]

_LISTS = ("temperature", "top_k", "top_p", "repetition_penalty", "presence_penalty", "stop_ids")


def speak(
    context: typer.Context,
    bundle: BundlePath,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to say, or - for standard input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .wav, .flac, .ogg or .mp3 file.")],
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
    mono: Annotated[bool | None, typer.Option("--mono/--stereo", help="Whether to mix the channels down.")] = None,
    n: Annotated[int | None, typer.Option("--n", help="Write this many candidates, as OUT-1.wav and so on.")] = None,
    device: Device = None,
) -> None:
    """Speak a text into a sound file. A sampling setting may list one value for each codebook."""
    from ..runtime.audio import sound_format

    sound_format(output)
    settings = _settings(context, "text", "output")
    spoken = _load(bundle, device).speak(_text(text), **settings)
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
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - for standard input.")],
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to generate.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it stands, with no chat template.")] = False,
    stop_ids: Annotated[str | None, typer.Option(metavar="ID[,ID...]", help="Tokens that end the text.")] = None,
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
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Print a text model's answer, or a speech model's codes with one frame a line."""
    settings = _settings(context, "prompt", "raw", "as_json") | ({"chat": False} if raw else {})
    result = _load(bundle, device).generate(_text(prompt), **settings)
    speech = result.codes is not None
    if as_json:
        ids = {"codes": result.codes.tolist()} if speech else {"tokens": result.tokens.tolist(), "text": result.text}
        print_json(ids | {"finish_reason": result.finish_reason})
    else:
        print("\n".join(" ".join(map(str, frame)) for frame in result.codes.tolist()) if speech else result.text)
    _warn_if_cut(result.finish_reason, "--max-frames" if speech else "--max-tokens")


def _settings(context: typer.Context, *others: str) -> dict[str, Any]:
    """The command's options that are settings of the library, under the same names."""
    skipped = ("bundle", "device", *others)
    settings = {name: value for name, value in context.params.items() if name not in skipped and value is not None}
    if voices := list(settings.pop("voice", ())):
        settings["voice"] = voices
    if "neutral_instruction" in settings:
        settings["neutral"] = {"instruction": settings.pop("neutral_instruction")}
    for name in settings.keys() & _LISTS:
        values = numbers("--" + name.replace("_", "-"), settings[name])
        settings[name] = values[0] if len(values) == 1 else values
    return settings


def _load(bundle: str, device: str | None) -> Any:
    from ..runtime.model import load

    model = load(bundle, device)
    if model.manifest.random_weights:
        note("warning: this bundle has random weights, so its output is noise.")
    return model


def _text(argument: str) -> str:
    if argument != "-":
        return argument
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"Standard input is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").strip()


def _warn_if_cut(finish_reason: str | None, option: str) -> None:
    if finish_reason == "length":
        note(f"warning: the output was cut off by {option} or by the bundle's context, before the model stopped.")
