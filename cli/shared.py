"""Arguments and output that several commands have in common."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
import typer

from ..artifacts.errors import Error

BundlePath = Annotated[str, typer.Argument(metavar="BUNDLE", help="A folder made by `framekiln build`, or a hub id.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def note(message: str) -> None:
    """Progress and warnings go to standard error, and results to standard output."""
    print(message, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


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
