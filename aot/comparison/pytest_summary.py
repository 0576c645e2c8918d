"""What the pytest plugin shows once its tests have run: their figures, and a summary for a pull request."""

from pathlib import Path
from typing import Any

import pytest

from ...runtime.outfiles import check_writable
from . import markdown

_LONGEST_SHOWN = 1000  # characters of a failure


class Summary:
    """A plugin. It goes by reports alone, which also come from other processes."""

    def __init__(self, page: str | None) -> None:
        self._page = None if page is None else Path(page).absolute()  # a test may change the working folder
        self._reports: list[pytest.TestReport] = []
        if self._page is not None:
            check_writable(self._page)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or (report.when == "call" and "framekiln" in report.keywords):
            self._reports.append(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for report in self._reports:
            figures = _property(report, "figures")
            if figures:
                terminalreporter.write_sep("-", report.nodeid)
                terminalreporter.write_line(figures)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if self._page is None:
            return
        blocks = [f"### framekiln tests: {'failed' if exitstatus else 'passed'}"]
        if self._reports:
            blocks.append(markdown.table(("Test", "Result", "Found"), map(_row, self._reports)))
        blocks += filter(None, (_property(report, "markdown").strip() for report in self._reports))
        markdown.write(self._page, "\n\n".join(blocks) + "\n")


def _property(report: pytest.TestReport, name: str) -> str:
    return str(dict(report.user_properties).get(f"framekiln_{name}", ""))


def _row(report: pytest.TestReport) -> tuple[str, str, str]:
    if _property(report, "markdown"):
        found = "See below."
    elif not report.failed:
        found = _property(report, "figures")
    else:  # of a user's own test, the message without the traceback
        found = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
    return report.nodeid, "FAILED" if report.failed else report.outcome, found[:_LONGEST_SHOWN]
