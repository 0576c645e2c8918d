"""The options of `speak` and `generate` that are settings of the library, made from their declarations."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..artifacts.errors import Error
from ..runtime.settings.kinds import LayoutValues, MaskedValues, PromptFields, TokenValues, Values
from ..runtime.settings.reading import merged_rules, rules_of
from ..runtime.settings.rules import (
    Clips,
    Control,
    Ids,
    Name,
    Normalizer,
    Opaque,
    PerCodebook,
    Rule,
    SecondPrompt,
    Text,
    Vector,
)
from ..runtime.text.files import read_text_file
from .shared import NORMALIZE_METAVAR, normalizer, numbers, transcript_text

Command = Callable[..., None]
_MODELS = {
    PromptFields: "Local, v1.5, Qwen3-TTS",
    LayoutValues: "Qwen3-TTS",
    MaskedValues: "OmniVoice",
    TokenValues: "Text models",
}


class SettingOptions:
    """An option for each setting of some kinds of model. `audio` says whether the command makes a waveform."""

    def __init__(self, kinds: Sequence[type[Values]], *, audio: bool) -> None:
        self._kinds = kinds
        self._rules = {
            name: rule for name, rule in merged_rules(kinds).items() if rule.option and (audio or not rule.audio_only)
        }

    def add_to(self, command: Command) -> Command:
        """A decorator that puts the options in place of a command's `**options`, where typer will find them."""
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        added = [self._parameter(name, rule) for name, rule in self._rules.items()]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    def settings(self, parsed: Mapping[str, object]) -> dict[str, object]:
        """The options that were given, as the library takes them.

        A batch's journal holds a hash of their `repr`. Giving a value another type would redo every finished line.
        """
        given = {name: parsed[name] for name in self._rules if parsed[name] not in (None, (), [])}
        return {name: _value(name, self._rules[name], value) for name, value in given.items()}

    def _parameter(self, name: str, rule: Rule) -> inspect.Parameter:
        kind, metavar = _form(rule)
        option = typer.Option(help=self._help(name), metavar=metavar)
        if isinstance(rule.option, str):
            option = typer.Option(rule.option, help=option.help, metavar=metavar)
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])

    def _help(self, name: str) -> str:
        """Each description that the setting has. One that holds for a single kind of model says for which."""
        described: dict[str, list[type[Values]]] = {}
        for kind in self._kinds:
            if name in rules_of(kind):
                described.setdefault(rules_of(kind)[name].help, []).append(kind)
        parts = []
        for text, kinds in described.items():
            models = _MODELS.get(kinds[0]) if len(kinds) == 1 else None
            parts.append(f"[{models}] {text}" if models else text)
        return " ".join(parts)


def _form(rule: Rule) -> tuple[object, str | None]:
    """The type that typer parses a setting as, and how --help shows its value."""
    match rule:
        case PerCodebook():
            return str, "X[,X...]"
        case Vector():
            return str, "X,X...|FILE"
        case Name():
            return str, None
        case Ids():
            return str, "ID[,ID...]"
        case Control(whole=True):
            return int, None
        case Clips():
            return list[Path], "CLIP"
        case Normalizer():
            return str, NORMALIZE_METAVAR
        case Opaque():
            return str, None
    return rule.json_type, None


def _value(name: str, rule: Rule, parsed: object) -> object:
    option = "--" + name.replace("_", "-")
    match rule, parsed:
        case PerCodebook() | Ids(), str(text):
            values = numbers(option, text)
            return values[0] if len(values) == 1 else values
        case Vector(), str(text):
            return _vector(text)
        case Clips(), [*clips]:
            return clips
        case Normalizer(), str(text):
            return normalizer(text)
        case Text(), str(text) if name == "transcript":
            return transcript_text(text)
        case SecondPrompt(), _:
            return {"instruction": parsed}
    return parsed


def _vector(text: str) -> object:
    """The numbers as they were typed, or those of a NumPy file or a text file."""
    if not os.path.isfile(text):  # noqa: PTH113, since typed numbers may be longer than any file's name
        return text
    if not text.lower().endswith(".npy"):
        return read_text_file(Path(text))

    import numpy

    try:
        return numpy.load(text).tolist()
    except (OSError, ValueError, EOFError) as error:
        raise Error(f"{text} is not a NumPy array of numbers ({error}). Save one with numpy.save.") from error
