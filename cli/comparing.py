"""`framekiln diff`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..artifacts.errors import Error, VerificationError
from ..runtime.outfiles import check_writable
from .checking import as_records
from .shared import AsJson, Device, digest_option, print_json, print_table

if TYPE_CHECKING:
    from ..aot.comparison.results import Difference


def diff(
    before: Annotated[str, typer.Argument(metavar="A", help="The bundle to compare with.")],
    after: Annotated[str, typer.Argument(metavar="B", help="The bundle to judge.")],
    tolerance: Annotated[
        float | None, typer.Option(help="On the logits' relative error. Default: the coarser dtype's bound.")
    ] = None,
    codec_tolerance: Annotated[float | None, typer.Option(help="The same, for the codec's audio and codes.")] = None,
    max_slowdown: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Fail if B is slower than A by more than this.")
    ] = None,
    allow_loss: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="What B may lack: bucket, variant, context, target, speaker or cloning."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on any changed key, file or default too.")] = False,
    seconds: Annotated[float, typer.Option(help="How long to repeat each timing. 0 times nothing.")] = 1.0,
    page: Annotated[
        Path | None,
        typer.Option("--markdown", metavar="FILE", help="Write a summary for a pull request. - prints it instead."),
    ] = None,
    device: Device = None,
    expect: Annotated[str | None, digest_option("Refuse any B but the one with this digest.")] = None,
    expect_baseline: Annotated[str | None, digest_option("The same, for A.")] = None,
    as_json: AsJson = False,
) -> None:
    """Report what changed from A to B in keys, numerics, speed and capacity. Exits with 1 if B is a regression."""
    piped = str(page) == "-"
    if piped and as_json:
        raise Error("--json and --markdown - would both print. Give --markdown a file.")
    if page is not None and not piped:
        check_writable(page)

    from ..aot.comparison import summary
    from ..aot.diff import diff as compare

    with _errors_to(page):
        found = compare(
            before,
            after,
            device,
            tolerance=tolerance,
            codec_tolerance=codec_tolerance,
            max_slowdown=max_slowdown,
            allow_loss=allow_loss or (),
            strict=strict,
            seconds=seconds,
            expect=expect,
            expect_baseline=expect_baseline,
        )
    _write(page, summary.as_markdown(found))
    if as_json:
        print_json({"passed": found.passed, **vars(found), "numerics": as_records(found.numerics)})
    elif not piped:
        _print_difference(found)
    if found.failures:
        lines = [f"From {before} to {after}:"]
        lines += [f"  {failure}: {detail}" for failure, detail in found.details.items()]
        lines += summary.cause_lines(found.cause)
        if any(failure.startswith("lost capacity") for failure in found.failures):
            lines.append("If a loss is meant, name its kind with --allow-loss.")
        raise VerificationError("\n".join(lines))


@contextmanager
def _errors_to(page: Path | None) -> Iterator[None]:
    """Or the summary of an earlier run would stand for this one."""
    from ..aot.comparison.summary import error_markdown

    try:
        yield
    except Exception as error:
        _write(page, error_markdown(str(error)))
        raise


def _write(page: Path | None, document: str) -> None:
    from ..aot.comparison import markdown

    if str(page) == "-":
        sys.stdout.write(document)
    elif page is not None:
        markdown.write(page, document)


def _print_difference(found: "Difference") -> None:
    """The cause of a regression is left to the error."""
    from ..aot.comparison import summary

    for title, lines in (("Model", found.facts), ("Keys", found.keys)):
        print(f"{title}:" if lines else f"{title}: the same.", *lines, sep="\n  ")
    if found.numerics:
        print_table(summary.CHECK_COLUMNS, summary.check_rows(found.numerics))
    if found.speed:
        print_table(summary.SPEED_COLUMNS, summary.speed_rows(found))
    closing = [*summary.cause_lines(found.cause), "Passed."] if found.passed else []
    print("", *found.notes, *closing, sep="\n")
