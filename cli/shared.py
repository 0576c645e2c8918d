"""Arguments and output that several commands have in common."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, BinaryIO

import msgspec
import typer

from ..artifacts.errors import Error
from .process import write_output

if TYPE_CHECKING:
    from ..runtime.model import Model

BundlePath = Annotated[str, typer.Argument(metavar="BUNDLE", help="A folder made by `framekiln build`, or a hub id.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")]
Slots = Annotated[int | None, typer.Option(help="Requests under way at once. Default: the largest bucket.")]
LowMemory = Annotated[bool, typer.Option("--low-memory", help="OmniVoice: hold only weights between requests.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_MOST_INPUT = 256 * 2**20  # bytes


def note(message: str) -> None:
    """Progress and warnings go to standard error, and results to standard output."""
    print(message, file=sys.stderr, flush=True)


def load_model(bundle: str, device: str | None, slots: int | None = None, *, low_memory: bool = False) -> "Model":
    from ..runtime.model import load

    model = load(bundle, device, slots, low_memory=low_memory)
    if model.manifest.random_weights:
        note("warning: this bundle has random weights, so its output is noise.")
    return model


def read_input(file: BinaryIO, name: str) -> str:
    """The text of a file or a pipe. One that is too large is refused without being read to its end."""
    try:
        data = file.read(_MOST_INPUT + 1)
    except OSError as error:
        raise Error(f"{name} cannot be read: {error.strerror}. Give a text file.") from error
    if len(data) > _MOST_INPUT:
        raise Error(f"{name} is larger than the limit of {_MOST_INPUT // 2**20} MiB. Split it.")
    return read_text(data, name)


def read_text(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def print_json(value: object) -> None:
    """In UTF-8, whatever the locale is."""
    content = msgspec.json.format(msgspec.json.encode(value)) + b"\n"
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


def numbers(option: str, text: str) -> list[int | float]:
    """Parse a comma-separated list. Whether the values are in range is the library's to say."""
    try:
        return [int(item) if item.strip().lstrip("-").isdecimal() else float(item) for item in text.split(",")]
    except ValueError:
        raise Error(f"{option} takes numbers separated by commas, not {text!r}.") from None
