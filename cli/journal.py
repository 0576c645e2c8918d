"""The results of a file of requests, as JSON Lines. They are also what a rerun resumes from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..artifacts.atomic import new_file
from ..artifacts.errors import Error

Record = dict[str, Any]
_START = b'{"source": '  # of every line


class Journal:
    """A later record of an id replaces an earlier one. `source` is the name of the file of requests."""

    def __init__(self, path: Path, source: str) -> None:
        self.path = path
        self._source = source
        try:
            if path.exists() and not path.is_file():  # reading a pipe would wait for ever
                raise OSError
            *whole, torn = path.read_bytes().split(b"\n") if path.exists() else [b""]  # by an interruption
            self.records: dict[str, Record] = {record["id"]: record for record in map(json.loads, whole)}
            ours = _START.startswith(torn[: len(_START)])
            if ours and all(record["source"] == source and record["line"] for record in self.records.values()):
                return
        except (OSError, ValueError, LookupError, TypeError):
            pass
        raise Error(f"{path} exists and does not hold results for {source}. Choose another output.")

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
