"""The `framekiln` command. Commands import torch only once they run, so that --help is quick."""

import sys
from typing import Annotated

import typer

from .. import __version__
from ..artifacts.errors import Error, VerificationError
from . import building, cache, checking, running, serving

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    building.build,
    building.rebind,
    running.speak,
    running.generate,
    serving.serve,
    checking.verify,
    checking.inspect,
    checking.diff,
    checking.bench,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"framekiln {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Build speech and text models ahead of time, and run them from the bundle."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 if a numerical check failed, or with 2 for anything else that the user can mend."""
    try:
        app(arguments, prog_name="framekiln")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, VerificationError) else 2)
