"""Arguments and output that several commands have in common."""

import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ..artifacts.bundle import parse_digest
from ..artifacts.errors import Error, UnknownError
from ..runtime.settings.rules import NORMALIZERS
from ..runtime.text.files import read_text_file
from .process import write_output

if TYPE_CHECKING:
    from ..runtime.model import Model


def _checked_digest(given: str | None) -> str | None:
    """A bad digest is refused as the options are read, before any slow work."""
    return None if given is None else parse_digest(given)


def digest_option(about: str) -> Any:
    return typer.Option(metavar="DIGEST", callback=_checked_digest, help=about)


BundlePath = Annotated[str, typer.Argument(metavar="BUNDLE", help="A folder made by `framekiln build`, or a hub id.")]
Expect = Annotated[str | None, digest_option("Refuse any bundle but the one with this digest, which `inspect` prints.")]
ExpectBaseline = Annotated[str | None, digest_option("The same, for the bundle that it is compared with.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")]
Slots = Annotated[int | None, typer.Option(help="Requests under way at once. Default: the largest bucket.")]
LowMemory = Annotated[bool, typer.Option("--low-memory", help="OmniVoice: hold only weights between requests.")]
Adapters = Annotated[
    list[str] | None,
    typer.Option(metavar="MODEL[:WEIGHT]", help="A LoRA to merge in: a hub id, a folder or a file. May be repeated."),
]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="The weights, where a repository holds several.")]
Recipe = Annotated[str | None, typer.Option(metavar="FILE.py", help="Your own recipe. Default: the model type's.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]
JSON_PRINTED = ContextVar("JSON_PRINTED", default=False)  # by this command, whose output is then complete
_LONGEST_TRANSCRIPT = 2**20  # bytes
NORMALIZE_METAVAR = "auto|none|MODULE:FUNCTION"
Normalize = Annotated[
    str, typer.Option(metavar=NORMALIZE_METAVAR, help="auto reads markdown, numbers and dates as a person would.")
]


def note(message: str) -> None:
    """Progress and warnings go to standard error, and results to standard output."""
    print(message, file=sys.stderr, flush=True)


def load_model(bundle: str, device: str | None, slots: int | None, *, low_memory: bool, expect: str | None) -> "Model":
    from ..runtime.model import load

    model = load(bundle, device, slots, low_memory=low_memory, expect=expect)
    if model.manifest.random_weights:
        note("warning: this bundle has random weights, so its output is noise.")
    return model


def write_text(text: str) -> bool:
    return write_output(text.encode(sys.stdout.encoding, "replace"))


def warn_if_cut(finish_reason: str | None, option: str) -> None:
    if finish_reason == "repetition":
        note("warning: the model fell into a loop, and was stopped. Try another --seed.")
    if finish_reason == "length":
        note(f"warning: the output was cut off by {option} or by the bundle's context, before the model stopped.")


def print_json(value: object) -> None:
    """In UTF-8, whatever the locale is."""
    content = msgspec.json.format(msgspec.json.encode(value)) + b"\n"
    JSON_PRINTED.set(True)
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.flush()
        write_output(content)
    else:
        sys.stdout.write(content.decode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    print()
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def normalizer(text: str) -> str | Callable[[str], str]:
    """Parse --normalize into the library's `normalize` setting."""
    if text.lower() in NORMALIZERS:
        return text.lower()
    wanted = "--normalize takes auto, none, or MODULE:FUNCTION of an installed module"
    try:
        function = pkgutil.resolve_name(text)
    except Exception as error:  # importing the user's module can fail in any way
        raise Error(f"{wanted}: {error}.") from error
    if not callable(function):
        raise Error(f"{wanted}, and {text} is no function.")
    return function


def transcript_text(argument: str) -> str:
    """Parse --transcript, which is the words or a .txt or .lab file of them."""
    if argument.lower().endswith((".txt", ".lab")):
        return read_text_file(argument, _LONGEST_TRANSCRIPT).strip()
    return argument


def with_normalizer(model: "Model", settings: dict[str, Any]) -> dict[str, Any]:
    """A command's settings. Unlike the library, it normalises by default, if the model is one that speaks."""
    try:
        model.check_settings(normalize="auto")
    except UnknownError:
        return settings
    except Error:  # the model will say so again, of the settings that were really given
        pass
    return {"normalize": "auto"} | settings


def numbers(option: str, text: str) -> list[int | float]:
    """Parse a comma-separated list. Whether the values are in range is the library's to say."""
    try:
        return [int(item) if item.strip().lstrip("-").isdecimal() else float(item) for item in text.split(",")]
    except ValueError:
        raise Error(f"{option} takes numbers separated by commas, not {text!r}.") from None
