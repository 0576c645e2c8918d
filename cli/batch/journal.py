"""The results of a file of requests, as JSON Lines. They are also what a rerun resumes from."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...artifacts.atomic import new_file
from ...artifacts.errors import Error

Record = dict[str, Any]
_START = b'{"source": '  # of every line
_LONGEST_LINE = 2**28  # bytes, so that some other huge file is not read whole


class Journal:
    """A later record of an id replaces an earlier one. `source` is the file of requests.

    A record has that file's name, and as its `origin` the way there from the journal, since two files may share a name.
    """

    def __init__(self, path: Path, source: Path) -> None:
        self.path = path
        self.origin = _way(path.parent, source)
        self._source = source.name
        self.records: dict[str, Record] = {}
        try:
            ours = not path.exists() or (path.is_file() and self._read())  # reading a pipe would wait for ever
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            ours = False
        if not ours:
            raise Error(f"{path} exists and does not hold results for {source.name}. Choose another output.")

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

    def is_of(self, requests: Iterable[str]) -> bool:
        """Whether it is the journal of the source, which has these requests and may have been edited or moved."""
        origins = {str(record.get("origin", self.origin)) for record in self.records.values()}
        if not origins or self.origin in origins:
            return True
        done = {record["request"] for record in self.records.values() if "request" in record}
        shared = done.intersection(requests)
        moved = not any((self.path.parent / origin).exists() for origin in origins)
        return shared == done or (moved and 2 * len(shared) > len(done))

    def has(self, name: str, request: str, **facts: str) -> bool:
        """Whether this request's result is there, whole. A fact that a record does not have counts as the same."""
        record = self.records.get(name, {})
        if record.get("request") != request or any(record.get(key, fact) != fact for key, fact in facts.items()):
            return False
        if "file" not in record:
            return True
        clip = self.path.parent / record["file"]
        return clip.is_file() and clip.stat().st_size >= record.get("bytes", 1)

    def add(self, name: str, **fields: Any) -> None:
        """A record keeps naming the file that was once written for it, so that a rerun may replace that."""
        written = {key: value for key, value in self.records.get(name, {}).items() if key == "file"}
        self.records[name] = {"source": self._source, "id": name, **written, **fields, "origin": self.origin}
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
        self.records = {name: record | {"origin": self.origin} for name, record in (current | stale).items()}
        self.rewrite()
        return len(stale)

    def rewrite(self) -> None:
        with new_file(self.path) as draft:
            draft.write_text("".join(json.dumps(record) + "\n" for record in self.records.values()), encoding="utf-8")


def _way(folder: Path, file: Path) -> str:
    try:
        return Path(os.path.relpath(file, folder)).as_posix()
    except ValueError:  # they are on two of Windows' drives
        return file.absolute().as_posix()
