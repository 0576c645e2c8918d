"""The `framekiln` command. Commands import torch only once they run, so that --help is quick."""

import sys
import traceback
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..artifacts.errors import Error, HubError, MisfitError, VerificationError
from . import building, cache, checking, comparing, evaluating, running, serving
from .process import guarded_streams, unwinding_on_signals
from .shared import JSON_PRINTED, note, print_json

_KINDS = {VerificationError: "check", MisfitError: "misfit", HubError: "hub"}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    building.build,
    building.rebind,
    running.speak,
    running.generate,
    serving.serve,
    checking.verify,
    checking.inspect,
    comparing.diff,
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
    words = sys.argv[1:] if arguments is None else arguments
    JSON_PRINTED.set(False)
    with guarded_streams():
        try:
            app(arguments, prog_name="framekiln")
        except (Error, OSError, MemoryError, UnicodeEncodeError) as error:
            note(f"error: {_message(error)}")
            kind = next((name for base, name in _KINDS.items() if isinstance(error, base)), "input")
            _fail(words, _message(error), kind, 1 if kind == "check" else 2)
        except SystemExit as ended:
            if not isinstance(ended.code, int) or not ended.code:
                raise
            # typer exits while it handles a usage error, whose class only some of its releases export.
            usage = getattr(ended.__context__, "format_message", None)
            if usage:
                _fail(words, usage(), "usage", ended.code)
            _fail(words, "The command was stopped before it finished.", "stopped", ended.code)
        except Exception as error:
            traceback.print_exc()
            _fail(words, f"{type(error).__name__}: {error}", "defect", 3)


def _fail(words: list[str], message: str, kind: str, status: int) -> NoReturn:
    """Exit. With --json the output is one document: the error, unless a result such as `verify`'s has been printed.

    The option is looked for in the words themselves, since the error may be that they cannot be parsed.
    """
    if "--json" in takewhile("--".__ne__, words) and not JSON_PRINTED.get():
        with suppress(Error):  # standard output may be what failed
            print_json({"error": message.encode(errors="backslashreplace").decode(), "kind": kind, "status": status})
    sys.exit(status)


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
