"""The `framekiln` command. Commands import torch only once they run, so that --help is quick."""

import sys
import traceback
from typing import Annotated

import typer

from .. import __version__
from ..artifacts.errors import Error, VerificationError
from . import building, cache, checking, evaluating, running, serving
from .process import guarded_streams, unwinding_on_signals
from .shared import note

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
app.command("eval")(evaluating.evaluate)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"framekiln {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Build speech and text models ahead of time, and run them from the bundle."""
    context.with_resource(unwinding_on_signals())


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0; 1 if a numerical check failed; 2 for what the user can mend; or 3 for a defect of our own."""
    with guarded_streams():
        try:
            app(arguments, prog_name="framekiln")
        except (Error, OSError, MemoryError, UnicodeEncodeError) as error:
            note(f"error: {_message(error)}")
            sys.exit(1 if isinstance(error, VerificationError) else 2)
        except Exception:
            traceback.print_exc()
            sys.exit(3)


def _message(error: Exception) -> str:
    """The machine can refuse at any point, so its refusals are worded here if no nearer code has done so."""
    match error:
        case OSError():
            return f"{error}. Check the path, its permissions and the free space."
        case MemoryError():
            return "This machine ran out of memory. Free some, or give a smaller input."
        case UnicodeEncodeError():
            text = error.object[max(0, error.start - 40) : error.end + 40]
            return f"{text!r} cannot be written in {error.encoding}. Give it as UTF-8, and set PYTHONUTF8=1."
    return str(error)
