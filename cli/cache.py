"""`framekiln cache`: the store of compiled programs."""

import re
from datetime import datetime
from typing import Annotated

import typer

from ..artifacts.errors import Error, check_number
from ..artifacts.store import Entry, Store
from .shared import AsJson, print_json, print_table

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List or prune the store of compiled programs.")
_DAYS = 30


@app.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """List the store, which FRAMEKILN_CACHE chooses. The most recently used comes first."""
    store = Store.default()
    _print(store, store.entries(), "", as_json)


@app.command()
def prune(
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", help=f"Remove what no build has used for this long. Default: {_DAYS}."),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least recently used beyond this, such as 500M or 2G.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the store.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would go, and keep it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove programs from the store. Bundles hold their own copies, and a running build is not disturbed."""
    if everything and (older_than is not None or max_size is not None):
        raise Error("--all empties the store, whatever the limits are. Give one or the other.")
    size = None if max_size is None else _bytes(max_size)
    usual = _DAYS if size is None else None
    days = usual if older_than is None else check_number("--older-than", older_than, 0, 1e6)
    store = Store.default()
    entries = store.entries() if everything else store.stale(days=days, size=size)
    for entry in [] if dry_run else entries:
        store.remove(entry.key)
    _print(store, entries, "Would remove " if dry_run else "Removed ", as_json)


def _bytes(text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)B?", text.strip().upper())
    if not size:
        raise Error(f"--max-size takes a size such as 500M or 2G, not {text!r}.")
    return int(float(size[1]) * 1000 ** " KMGT".index(size[2] or " "))


def _print(store: Store, entries: list[Entry], verb: str, as_json: bool) -> None:
    if as_json:
        print_json({"folder": str(store.root), "entries": entries})
        return
    rows = [
        (
            entry.key[:12],
            entry.about.program,
            *(entry.about.facts.get(name, "") for name in ("batch", "pinned", "device", "backend")),
            f"{entry.size / 1e6:.1f}",
            f"{datetime.fromtimestamp(entry.used):%Y-%m-%d}",
        )
        for entry in entries
    ]
    if rows:
        print_table(("Key", "Program", "Batch", "Pinned", "Device", "Back end", "MB", "Used"), rows)
    print(f"{verb}{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:.1f} MB, in {store.root}.")
