"""A table of requests: CSV, TSV, or LJSpeech's `id|text`."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from ...artifacts.errors import Error
from ...runtime.settings.kinds import KINDS
from ...runtime.settings.reading import merged_rules
from ...runtime.settings.rules import Clips, Text
from ..shared import note
from .journal import Record

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_ENDINGS = (".csv", ".tsv", ".psv", ".tab")
_DELIMITERS = "\t|;,"
_TEXT_COLUMNS = ("text", "prompt", "sentence")
_ID_COLUMNS = ("id", "name", "file", "filename", "file_name")
_SOUND_ENDING = re.compile(r"\.(?:wav|flac|ogg|mp3)\Z", re.IGNORECASE)
_LINES_ABOVE = 20  # a header may have a title, notes or Excel's `sep=;` over it
_RULES = merged_rules(KINDS)


def table_rows(source: Path, text: str) -> list[tuple[int, Record | Error]] | None:
    """Each row's line and its fields, as a line of JSON would have them. None if the file is no table."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip(' "' + _DELIMITERS)]
    named = source.suffix.lower() in _ENDINGS
    headers = [
        (number, delimiter, [field_name(cell) for cell in _cells(line, delimiter)])
        for number, line in lines[: _LINES_ABOVE if named else 1]
        for delimiter in _DELIMITERS
    ]
    headers = [header for header in headers if _is_header(header[2], named=named)]
    if headers:
        number, delimiter, names = max(headers, key=lambda header: (len(header[2]), -header[0]))
        delimiter = delimiter if len(names) > 1 else "\t" if source.suffix.lower() == ".tsv" else ","
        if number > lines[0][0]:
            note(f"{source}: the header is on line {number}, and what is above it is not read.")
        return list(_with_header(source, names, _rows(source, text, delimiter, after=number)))
    for delimiter in _DELIMITERS if named else _DELIMITERS[:2]:
        if _has_ids([line for _, line in lines], delimiter, named=named):
            return [(number, _id_and_text(cells, delimiter)) for number, cells in _rows(source, text, delimiter)]
    if named and any(delimiter in line for _, line in lines for delimiter in _DELIMITERS):
        raise Error(
            f"{source} has no header with a column named text, and its lines are not all id|text. "
            "Add a header such as id,text, or for plain lines name the file .txt."
        )
    return None


def field_name(typed: str) -> str:
    """A column's or a key's name as a setting's is written."""
    return re.sub(r"[\s-]+", "_", typed.strip().lower())


def _is_header(names: list[str], *, named: bool) -> bool:
    """Outside a table's file, it must also name an id or a setting."""
    known = [name for name in names if name in _ID_COLUMNS or name in _RULES]
    return any(name in _TEXT_COLUMNS for name in names) and (named or bool(known))


def _has_ids(lines: list[str], delimiter: str, *, named: bool) -> bool:
    """Whether lines with no header start with ids. A word before a comma is one only if it has a digit."""
    pattern = re.compile(rf" *\"?([^\s\"{_DELIMITERS}]+)\"? *{re.escape(delimiter)}")
    ids = [found[1] for line in lines if (found := pattern.match(line))]
    numbered = [any(map(str.isdigit, name)) for name in ids]
    if delimiter in ",;":
        return bool(ids) and len(ids) == len(lines) and all(numbered)
    if len(ids) > 1 and not numbered[0] and all(numbered[1:]) and named:  # the first is a header of other names
        return False
    return 2 * len(ids) > len(lines) and (named or len(ids) > 1 or numbered[0])


def _cells(line: str, delimiter: str) -> list[str]:
    """Of one line. Where its quotation marks do not enclose cells, they are part of the text."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.split(delimiter)


def _rows(source: Path, text: str, delimiter: str, after: int = 0) -> list[Row]:
    """The rows that are not empty, below a line. Speech corpora quote nothing, so there a line is always a row."""
    rows: list[Row] = []
    start = after + 1
    reader = csv.reader(islice(io.StringIO(text), after, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if delimiter in "|\t" and any("\n" in cell and delimiter in cell for cell in cells):
                raise csv.Error
            rows.append((start, cells))
            start = after + reader.line_num + 1
    except csv.Error as error:
        if delimiter not in "|\t":
            cure = 'Put the cell within quotation marks, and double any inside it: "He said ""no""."'
            raise Error(f"{source}, line {start}, is not valid CSV ({error}). {cure}") from error
        numbered = islice(enumerate(text.split("\n"), start=1), after, None)
        rows = [(number, _cells(line, delimiter)) for number, line in numbered]
    return [(number, [cell.strip() for cell in cells]) for number, cells in rows if "".join(cells).strip()]


def _with_header(source: Path, names: list[str], rows: list[Row]) -> Iterator[tuple[int, Record | Error]]:
    columns = {name: name for name in names if name in _RULES}
    for field, synonyms in (("id", _ID_COLUMNS), ("text", _TEXT_COLUMNS)):
        columns |= dict.fromkeys([name for name in synonyms if name in names][:1], field)
    twice = [name for name in columns if names.count(name) > 1]
    if twice:
        raise Error(f"{source} has two columns named {twice[0]}. Keep one.")
    unread = [name for name in names if name and name not in columns]
    if unread:
        note(f"{source}: these columns are no settings, and are not read: {', '.join(map(repr, unread))}.")
    width = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in rows:
        if [field_name(cell) for cell in cells] == names:  # tables joined end to end
            continue
        fields = {columns[name]: cell for name, cell in zip(names, cells, strict=False) if name in columns and cell}
        if any(cells[width:]):
            yield number, Error("It has more cells than the header. Put a text that has the separator within quotes.")
        elif "text" not in fields:
            yield number, Error("Its text is empty. Give one, or remove the row.")
        else:
            yield number, {name: _value(name, cell) for name, cell in fields.items()}


def _id_and_text(cells: list[str], delimiter: str) -> Record | Error:
    """Of two cells after the id, the text is the longer: the other is a speaker, or LJSpeech's text with digits."""
    texts = [cell for cell in cells[1:] if cell]
    if not texts or len(texts) > (2 if delimiter in "|\t" else 1):
        return Error(f"It must be an id and a text, with {delimiter!r} between them. For more columns, add a header.")
    return {"id": _value("id", cells[0]), "text": max(reversed(texts), key=len)}


def _value(name: str, cell: str) -> object:
    """A setting that is not what its rule wants stays text, for the model to refuse by name."""
    if name == "id":
        return PurePosixPath(cell).stem if _SOUND_ENDING.search(cell) else cell  # wavs/LJ001.wav
    if name != "text" and not isinstance(_RULES[name], Text | Clips):
        with suppress(ValueError, RecursionError):
            return json.loads(cell.lower())
    return cell
