"""`speak` and `generate` over a file of requests."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ..artifacts.errors import Error
from ..runtime.text.files import read_text_file
from .journal import Journal, Record
from .shared import note

if TYPE_CHECKING:
    from ..runtime.model import Model

_ID = re.compile(r"\w[\w .-]{0,49}")


@dataclass(frozen=True)
class _Line:
    number: int
    id: str
    request: str  # a hash of all that decides its result
    item: Record | Error


def read_requests(source: Path) -> str:
    """The text of a file of requests. It is read before the model loads, so that a bad one is refused at once."""
    text = read_text_file(source)
    if not text.strip() or re.match(r'\s*\[\s*["{]', text):
        raise Error(f"{source} is empty or a JSON array. Put one request on each line, as text or a JSON object.")
    return text


def speak_file(model: "Model", source: Path, text: str, folder: Path, ending: str, settings: Record) -> None:
    journal = Journal(folder / f"{source.stem}.{ending}.jsonl", source.name)

    def keep(line: _Line, audio: Any) -> Record:
        name = f"{line.id}.{ending}"
        if (folder / name).exists() and journal.records.get(line.id, {}).get("file") != name:
            raise Error(f"{folder / name} exists, and was not made from this file. Move it, or change the line's id.")
        journal.add(line.id, line=line.number, file=name, error="interrupted")  # the file is ours from now on
        audio.save(folder / name)
        return {"file": name, "seconds": audio.seconds, "finish_reason": audio.finish_reason}

    _run(model, source, text, journal, settings, keep, audio=True)


def generate_file(model: "Model", source: Path, text: str, results: Path, settings: Record) -> None:
    _run(model, source, text, Journal(results, source.name), settings, lambda _, output: fields_of(output), audio=False)


def fields_of(output: Any) -> Record:
    if output.codes is not None:
        return {"codes": output.codes.tolist(), "finish_reason": output.finish_reason}
    return {"tokens": output.tokens.tolist(), "text": output.text, "finish_reason": output.finish_reason}


def _run(
    model: "Model",
    source: Path,
    text: str,
    journal: Journal,
    settings: Record,
    keep: Callable[[_Line, Any], Record],
    *,
    audio: bool,
) -> None:
    """`keep` stores a line's result, and gives the fields of its record."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if settings.get("n") is not None:
        raise Error("--n does not go with --input. Repeat a line with another seed.")
    model.check_settings(audio=audio, **settings)
    shared = [model.manifest.files.get("weights.safetensors"), sorted(settings.items())]
    bundle = _behaviour(model)
    lines = list(_lines(source, text, shared, name_files=audio))
    todo = [line for line in lines if not journal.has(line.id, line.request, bundle)]
    sound = [line for line in todo if not isinstance(line.item, Error)]

    def outcomes() -> Iterator[tuple[_Line, Any]]:
        yield from ((line, line.item) for line in todo if isinstance(line.item, Error))
        items: Any = (line.item for line in sound)
        yield from ((sound[index], result) for index, result in model.as_completed(items, audio=audio, **settings))

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    failed = 0
    journal.rewrite()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(source.name, total=len(lines), completed=len(lines) - len(todo))
        for line, result in outcomes():
            try:
                if isinstance(result, Error):
                    raise result
                journal.add(line.id, line=line.number, **keep(line, result), request=line.request, bundle=bundle)
            except Error as error:
                failed += 1
                note(f"{source}, line {line.number}: {error}")
                journal.add(line.id, line=line.number, error=str(error))
            bar.advance(task)
    stale = journal.tidy({line.id: line.number for line in lines})
    ends = [journal.records[line.id] for line in lines]
    odd = sum(end.get("finish_reason") in ("length", "repetition") or end.get("seconds") == 0 for end in ends)
    counts = f"{len(todo) - failed} done, {len(lines) - len(todo)} done before, {odd} cut off or empty, {stale} stale"
    print(f"{counts}. Results are in {journal.path}.")
    if failed:
        raise Error(f"{failed} of {len(lines)} lines failed. Correct them and run this again; the rest are kept.")


def _behaviour(model: "Model") -> str:
    """A hash of what decides a bundle's results beside its weights. Buckets and devices are no part of it."""
    plan = model.manifest.plan
    files = model.manifest.files
    tokenizer = files.get(plan.prompt.tokenizer_file or "") if plan.prompt else None
    facts = (plan.prompt, tokenizer, plan.defaults, plan.decoder.context, plan.decoder.recurrent)
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def _lines(source: Path, text: str, shared: object, *, name_files: bool) -> Iterator[_Line]:
    """Plain lines, or JSON Lines if the name or the first line says so. Ids that `name_files` ignore case."""
    as_json = source.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text)
    salt = re.sub(" at 0x[0-9a-f]+", "", repr(shared))  # a function's address is no part of it
    ids = set[str]()
    stem = re.sub(r"\W", "_", source.stem)[:40]
    for number, line in enumerate(text.split("\n"), start=1):
        line = line.strip()
        if line:
            name = f"{stem}-{number:06}"
            item = Record(prompt=line)
            try:
                if as_json:
                    name, item = _parse(line, name, source.parent)
                    if name_files:
                        _check_file_name(name)
                key = name.casefold() if name_files else name
                if key in ids:
                    raise Error(f"Its id {name!r} is another line's too. Give each its own.")
                ids.add(key)
                yield _Line(number, name, hashlib.sha256((salt + line).encode()).hexdigest()[:16], item)
            except Error as error:
                yield _Line(number, f"(line {number})", "", error)


def _check_file_name(name: str) -> None:
    if not _ID.fullmatch(name):
        raise Error(f"Its id {name!r} must be a plain file name of up to 50 characters.")
    try:
        os.fsencode(name)
    except UnicodeEncodeError as error:
        encoding = sys.getfilesystemencoding()
        raise Error(f"Its id {name!r} cannot name a file in this locale ({encoding}). Set PYTHONUTF8=1.") from error


def _parse(line: str, name: str, folder: Path) -> tuple[str, Record]:
    try:
        item = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Error(f"It is not valid JSON: {error}.") from error
    if not isinstance(item, dict) or ("text" in item) == ("prompt" in item) or "n" in item:
        raise Error('It must be an object with a "text", and perhaps an "id" and settings other than "n".')
    own_id = item.pop("id", None)
    if own_id is not None:
        name = str(own_id)
    voice = item.get("voice")
    if voice:
        item["voice"] = [folder / str(clip) for clip in (voice if isinstance(voice, list) else [voice])]
    return name, {"prompt" if key == "text" else key: value for key, value in item.items()}
