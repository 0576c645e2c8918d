"""`speak` and `generate` over a file of requests. Its results file is also the record that a rerun resumes from."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..artifacts.atomic import new_file
from ..artifacts.errors import Error
from .shared import note, read_text

if TYPE_CHECKING:
    from ..runtime.model import Model

Record = dict[str, Any]
_TORN = re.compile(rb'\{"id": "[^"]*", "line": ')
_ID = re.compile(r"\w[\w .-]{0,49}")


@dataclass(frozen=True)
class _Line:
    number: int
    id: str
    request: str  # a hash of all that decides its result
    item: Record | Error


def run_file(
    model: "Model", source: Path, results: Path, settings: Record, keep: Callable[[str, Any], Record], *, audio: bool
) -> None:
    """`keep` stores a line's result under its id, and gives the fields of its record."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if settings.get("n") is not None:
        raise Error("--n does not go with --input. Repeat a line with another seed.")
    lines = list(_read(source, [model.manifest.files.get("weights.safetensors"), sorted(settings.items())]))
    records = _earlier(results)
    todo = [line for line in lines if not _finished(records.get(line.id), line, results.parent)]
    sound = [line for line in todo if not isinstance(line.item, Error)]

    def outcomes() -> Iterator[tuple[_Line, Any]]:
        yield from ((line, line.item) for line in todo if isinstance(line.item, Error))
        items: Any = (line.item for line in sound)
        yield from ((sound[index], result) for index, result in model.as_completed(items, audio=audio, **settings))

    _write(results, records)
    columns, failed = (*Progress.get_default_columns(), MofNCompleteColumn()), 0
    try:
        with (
            results.open("a", encoding="utf-8", buffering=1) as journal,
            Progress(*columns, console=Console(stderr=True)) as bar,
        ):
            task = bar.add_task(source.name, total=len(lines), completed=len(lines) - len(todo))
            for line, result in outcomes():
                if isinstance(result, Error):
                    failed += 1
                    note(f"{source}, line {line.number}: {result}")
                fields = {"error": str(result)} if isinstance(result, Error) else keep(line.id, result)
                records[line.id] = {"id": line.id, "line": line.number, **fields, "request": line.request}
                journal.write(json.dumps(records[line.id]) + "\n")
                bar.advance(task)
    except OSError as error:
        raise Error(f"Cannot write {results}: {error.strerror}. Free some space, and run this again.") from error
    in_order = {line.id: records.pop(line.id) | {"line": line.number} for line in lines}
    _write(results, in_order | records)  # results of lines that have since been removed stay, at the end
    cut = sum(record.get("finish_reason") in ("length", "repetition") for record in in_order.values())
    print(f"{len(todo) - failed} done, {len(lines) - len(todo)} done before, {cut} cut off. Results are in {results}.")
    if failed:
        raise Error(f"{failed} of {len(lines)} lines failed. Correct them and run this again; the rest are kept.")


def _read(source: Path, shared: object) -> Iterator[_Line]:
    """Plain lines, or JSON Lines if the name or the first line says so."""
    try:
        text = read_text(source.read_bytes(), str(source))
    except OSError as error:
        raise Error(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    if not text.strip():
        raise Error(f"{source} is empty. Put one request on each line.")
    as_json, ids = source.suffix.lower() in (".jsonl", ".ndjson") or text.lstrip().startswith('{"'), set[str]()
    salt = re.sub(" at 0x[0-9a-f]+", "", repr(shared))  # a function's address is no part of it
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.strip():
            name, item = f"{number:06}", Record(prompt=line)
            try:
                if as_json:
                    name, item = _parse(line, name, source.parent, ids)
                ids.add(name.casefold())
                yield _Line(number, name, hashlib.sha256((salt + line).encode()).hexdigest()[:16], item)
            except Error as error:
                yield _Line(number, f"line {number}!", "", error)


def _parse(line: str, name: str, folder: Path, ids: set[str]) -> tuple[str, Record]:
    try:
        item = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Error(f"It is not valid JSON: {error}.") from error
    if not isinstance(item, dict) or ("text" in item) == ("prompt" in item) or "n" in item:
        raise Error('It must be an object with a "text", and perhaps an "id" and settings other than "n".')
    name = str(item.pop("id", name))
    if not _ID.fullmatch(name) or name.casefold() in ids:
        raise Error(f"Its id {name!r} must be a plain file name of up to 50 characters that no other line has.")
    if voice := item.get("voice"):
        item["voice"] = [folder / str(clip) for clip in (voice if isinstance(voice, list) else [voice])]
    return name, {"prompt" if key == "text" else key: value for key, value in item.items()}


def _earlier(results: Path) -> dict[str, Record]:
    """The records so far. An interruption may have torn the last."""
    try:
        *whole, torn = results.read_bytes().split(b"\n") if results.exists() else [b""]
        records = [json.loads(line) for line in whole]
        ours = bool(records) or not torn or _TORN.match(torn)
        if ours and all(record["request"] is not None for record in records):
            return {record["id"]: record for record in records if "error" not in record}
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise Error(f"{results} exists and does not hold results of this command. Choose another output.")


def _finished(record: Record | None, line: _Line, folder: Path) -> bool:
    return bool(record and record["request"] == line.request and (folder / record.get("file", ".")).exists())


def _write(results: Path, records: dict[str, Record]) -> None:
    with new_file(results) as draft:
        draft.write_text("".join(json.dumps(record) + "\n" for record in records.values()), encoding="utf-8")
