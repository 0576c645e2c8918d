"""The results of a file of requests, as JSON Lines. They are also what a rerun resumes from."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..artifacts.atomic import new_file
from ..artifacts.errors import Error

Record = dict[str, Any]
_START = b'{"source": '  # of every line
_LONGEST_LINE = 2**28  # bytes, so that some other huge file is not read whole


class Journal:
    """A later record of an id replaces an earlier one. `source` is the name of the file of requests."""

    def __init__(self, path: Path, source: str) -> None:
        self.path = path
        self._source = source
        self.records: dict[str, Record] = {}
        try:
            ours = not path.exists() or (path.is_file() and self._read())  # reading a pipe would wait for ever
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            ours = False
        if not ours:
            raise Error(f"{path} exists and does not hold results for {source}. Choose another output.")

    def _read(self) -> bool:
        """Take in the file's records, and say whether they are this source's. An interruption may tear the last."""
        with self.path.open("rb") as file:
            for line in iter(partial(file.readline, _LONGEST_LINE), b""):
                if not line.endswith(b"\n"):
                    return _START.startswith(line[: len(_START)]) and not file.read(1)
                record = json.loads(line)
                if record["source"] != self._source or not record["line"]:
                    return False
                self.records[record["id"]] = record
        return True

    def has(self, name: str, request: str, bundle: str | None = None) -> bool:
        """A record that names no `bundle` counts for any."""
        record = self.records.get(name, {})
        same = record.get("request") == request and (bundle is None or record.get("bundle", bundle) == bundle)
        return same and (self.path.parent / record.get("file", ".")).exists()

    def add(self, name: str, **fields: Any) -> None:
        """A record keeps naming the file that was once written for it, so that a rerun may replace that."""
        written = {key: value for key, value in self.records.get(name, {}).items() if key == "file"}
        self.records[name] = {"source": self._source, "id": name, **written, **fields}
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.records[name]) + "\n")
        except OSError as error:
            raise Error(f"Cannot write {self.path}: {error.strerror}. Free some space, and run this again.") from error

    def tidy(self, lines: Mapping[str, int]) -> int:
        """Put these ids' records in order. Other results follow, marked as stale; returns how many there are."""
        current = {name: self.records.pop(name) | {"line": number} for name, number in lines.items()}
        for record in current.values():
            record.pop("stale", None)
        stale = {name: old | {"stale": True} for name, old in self.records.items() if old.keys() & {"request", "file"}}
        self.records = current | stale
        self.rewrite()
        return len(stale)

    def rewrite(self) -> None:
        with new_file(self.path) as draft:
            draft.write_text("".join(json.dumps(record) + "\n" for record in self.records.values()), encoding="utf-8")
