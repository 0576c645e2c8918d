"""A difference in words and tables: for a terminal, and as Markdown for a pull request."""

from collections.abc import Iterable, Sequence

from ...artifacts.manifest import Check
from .markdown import code, folded, table, text
from .results import Cause, Difference

CHECK_COLUMNS = ("Check", "Found", "Bound", "Result")
SPEED_COLUMNS = ("A step", "A, ms", "B, ms", "Change")


def check_rows(checks: Iterable[Check]) -> list[Sequence[str]]:
    return [
        (
            f"{check.name}: {check.measure}",
            "not finite" if check.error is None else f"{check.error:.2g}",
            "" if check.bound is None else f"{check.bound:g}",
            "FAILED" if not check.passed else "recorded" if check.bound is None else "passed",
        )
        for check in checks
    ]


def speed_rows(found: Difference) -> list[Sequence[str]]:
    return [
        (item.name, f"{item.before_ms:.3f}", f"{item.after_ms:.3f}", f"{item.after_ms / item.before_ms - 1:+.1%}")
        for item in found.speed
    ]


def spell_figure(check: Check) -> str:
    found = "not finite" if check.error is None else f"{check.error:.3g}"
    return f"{check.measure} {found}" + ("" if check.bound is None else f", bound {check.bound:g}")


def cause_lines(cause: Cause | None) -> list[str]:
    if cause is None:
        return []
    return [f"Cause: {cause.explanation}", f"{cause.advice}: {cause.command}" if cause.command else cause.advice]


def as_markdown(found: Difference) -> str:
    sides = {"A": found.before, "B": found.after}
    blocks = [
        f"### framekiln diff: {'passed' if found.passed else 'regression'}",
        "\n".join(f"- {letter} is {code(side.name)}, digest {code(side.digest)}" for letter, side in sides.items()),
    ]
    if found.failures:
        blocks.append(table(("Regression", "Figures"), found.details.items()))
    if found.cause:
        command = f": {code(found.cause.command)}" if found.cause.command else ""
        blocks.append(f"**Cause:** {text(found.cause.explanation)} {text(found.cause.advice)}{command}")
    if found.numerics:
        blocks.append(table(CHECK_COLUMNS, check_rows(found.numerics)))
    if found.speed:
        blocks.append(table(SPEED_COLUMNS, speed_rows(found)))
    blocks += [f"Note: {text(note)}" for note in found.notes]
    for title, lines in (("Changed facts and files", found.facts), ("Changed programs", found.keys)):
        if lines:
            blocks.append(folded(f"{title} ({len(lines)})", lines))
    return "\n\n".join(blocks) + "\n"


def error_markdown(message: str) -> str:
    return f"### framekiln diff: not compared\n\nError: {text(message)}\n"
