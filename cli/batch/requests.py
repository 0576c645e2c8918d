"""A file of requests, as plain lines, JSON Lines or a table."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ...artifacts.errors import Error
from ...runtime.text.files import read_text_file
from ..shared import note
from .journal import Record
from .tables import field_name, table_rows

_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")


class Request(NamedTuple):
    number: int  # of its line
    id: str | None  # if it has one of its own
    content: str  # all that it says, by which a rerun knows it
    item: Record | Error  # for `Model.as_completed`


class RequestFile(NamedTuple):
    path: Path
    requests: list[Request]
    plain: bool  # whether its lines are just text
    table: bool = False

    def without_column(self, name: str) -> "RequestFile":
        """A table less a column that this model has no use for, which is named to the user."""
        items = [request.item for request in self.requests if not isinstance(request.item, Error)]
        if not (self.table and any(name in item for item in items)):
            return self
        note(f"{self.path}: the column {name!r} is no setting of this model, and is not read.")
        requests = []
        for number, own_id, content, item in self.requests:
            kept = item if isinstance(item, Error) else {key: value for key, value in item.items() if key != name}
            requests.append(Request(number, own_id, content, kept))
        return RequestFile(self.path, requests, self.plain, self.table)


def read_requests(source: Path) -> RequestFile:
    """It is read before the model loads, so that a bad file is refused at once. A bad line fails alone."""
    text = read_text_file(source)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines or _is_one_json_value(text, len(lines)):
        raise Error(
            f"{source} is empty, a JSON array or one JSON object over several lines. "
            "Put one request on each line, as text or a JSON object."
        )
    if source.suffix.lower() in _JSON_ENDINGS or re.match(r'\s*\{\s*"[^"\n]*"\s*:', text):
        return RequestFile(source, [_request(number, line, _parsed(line), source) for number, line in lines], False)
    rows = table_rows(source, text)
    if rows is None:
        return RequestFile(source, [Request(number, None, line, {"prompt": line}) for number, line in lines], True)
    if not rows:
        raise Error(f"{source} has a header and no rows. Put one request on each row.")
    requests = [_request(number, json.dumps(row, sort_keys=True, default=str), row, source) for number, row in rows]
    return RequestFile(source, requests, False, table=True)


def _is_one_json_value(text: str, lines: int) -> bool:
    """Text may start with a bracket too, as a stage direction does."""
    if not re.match(r'\s*\[\s*["{]' if lines == 1 else r'\s*(?:\[\s*["{]|\{\s*\n)', text):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return bool(re.match(r'\s*\[\s*\{\s*"', text))
    return True


def _parsed(line: str) -> Record | Error:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Error(f"It is not valid JSON: {error}.")
    if not isinstance(fields, dict):
        return {}
    named = {field_name(name): value for name, value in fields.items()}
    return named if len(named) == len(fields) else Error("It has one key in two spellings. Keep one.")


def _request(number: int, content: str, fields: Record | Error, source: Path) -> Request:
    if isinstance(fields, Error):
        return Request(number, None, content, fields)
    if ("text" in fields) == ("prompt" in fields) or "n" in fields:
        refusal = 'It must be an object with a "text", and perhaps an "id" and settings other than "n".'
        return Request(number, None, content, Error(refusal))
    own_id = fields.pop("id", None)
    item = {"prompt" if name == "text" else name: _whole(value) for name, value in fields.items()}
    voice = fields.get("voice")
    if voice:
        item["voice"] = [source.parent / str(clip) for clip in (voice if isinstance(voice, list) else [voice])]
    return Request(number, None if own_id is None else str(own_id), content, item)


def _whole(value: object) -> object:
    """pandas and spreadsheets write the whole numbers of a column with gaps as 7.0, and the gaps as NaN."""
    if not isinstance(value, float):
        return value
    return None if value != value else int(value) if value.is_integer() else value
