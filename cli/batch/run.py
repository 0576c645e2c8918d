"""`speak` and `generate` over a file of requests."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ...artifacts.bundle import WEIGHTS
from ...artifacts.errors import Error
from ...runtime.outfiles import exclusive
from ..progress import progress_bar
from ..shared import note, with_normalizer
from .journal import Journal, Record
from .naming import check_file_name, file_key, id_prefix, numbered_ids
from .requests import Request, RequestFile

if TYPE_CHECKING:
    from ...runtime.audio import Audio
    from ...runtime.model import Model


@dataclass(frozen=True)
class _Line:
    number: int
    id: str
    request: str  # a hash of its content and the command's settings
    item: Record | Error


Keep = Callable[[_Line, Any], Record]  # stores a line's result, and gives the fields of its record


def speak_file(model: "Model", file: RequestFile, folder: Path, ending: str, settings: Record, retries: int) -> None:
    """A second file of the same name, such as another language's, gets a journal and ids of its own."""
    from ...runtime.narration.retries import best_take

    batch = _Batch(model, file, settings, audio=True)
    source = file.path

    def keep(line: _Line, audio: "Audio") -> Record:
        name = f"{line.id}.{ending}"
        if (folder / name).exists() and journal.records.get(line.id, {}).get("file") != name:
            raise Error(f"{folder / name} exists, and was not made from this file. Move it, or change the line's id.")
        assert not isinstance(line.item, Error)
        own: Any = batch.settings | line.item
        text = own.pop("prompt")
        audio, tries, fault = best_take(
            audio, text, own, retries, lambda seed: model.speak(text, **own | {"seed": seed})
        )
        if fault:
            note(f"warning: {source}, line {line.number}, {fault} in {tries_in_words(tries)}: {text[:80]!r}")
        journal.add(line.id, line=line.number, file=name, error="interrupted")  # the file is ours from now on
        audio.save(folder / name)
        size = (folder / name).stat().st_size
        return {"file": name, "bytes": size, "seconds": audio.seconds, "finish_reason": audio.finish_reason}

    usual = folder / f"{source.stem}.{ending}.jsonl"
    with exclusive(usual):
        journal = Journal(usual, source)
        mark = hashlib.sha256(os.fsencode(journal.origin)).hexdigest()[:6]
        marked = folder / f"{source.stem}-{mark}.{ending}.jsonl"
        if marked.exists() or not journal.is_of(batch.hashes.values()):
            journal = Journal(marked, source)
        batch.run(journal, _free_prefix(journal, id_prefix(source.stem), mark, ending), keep)


def generate_file(model: "Model", file: RequestFile, results: Path, settings: Record) -> None:
    batch = _Batch(model, file, settings, audio=False)
    with exclusive(results):
        journal = Journal(results, file.path)
        if not journal.is_of(batch.hashes.values()):
            raise Error(f"{results} holds the results of another {file.path.name}. Choose another output.")
        batch.run(journal, id_prefix(file.path.stem), lambda _, output: fields_of(output))


def fields_of(output: Any) -> Record:
    if output.codes is not None:
        return {"codes": output.codes.tolist(), "finish_reason": output.finish_reason}
    return {"tokens": output.tokens.tolist(), "text": output.text, "finish_reason": output.finish_reason}


def tries_in_words(tries: int) -> str:
    return "its one try" if tries == 1 else f"each of {tries} tries"


def _free_prefix(journal: Journal, usual: str, mark: str, ending: str) -> str:
    """What this journal's numbered ids start with. It has the `mark` if another file's clips have the usual one."""
    numbered = re.compile(rf"({re.escape(usual)}(?:_[0-9a-f]{{6}})?)-\d{{6}}")
    for name, record in journal.records.items():
        found = numbered.match(name)
        if found and "file" in record:
            return found[1]
    clip = re.compile(rf"{re.escape(file_key(usual))}-\d{{6}}[\d_]*\.{re.escape(ending.lower())}")
    taken = any(clip.fullmatch(file_key(path.name)) for path in journal.path.parent.iterdir())
    return f"{usual}_{mark}" if taken else usual


class _Batch:
    """A file's requests, with the command's settings. With `audio`, ids name files."""

    def __init__(self, model: "Model", file: RequestFile, settings: Record, *, audio: bool) -> None:
        if settings.get("n") is not None:
            raise Error("--n does not go with --input. Repeat a line with another seed.")
        self.settings = with_normalizer(model, settings)
        model.check_settings(audio=audio, **self.settings)
        self._model = model
        lacks_speakers = file.table and not model.manifest.plan.decoder.speakers
        self._file = file.without_column("speaker") if lacks_speakers else file  # most corpora have one
        self._audio = audio
        # Journals hold this hash, so what an option's default gives must stay out of it.
        given = sorted(item for item in settings.items() if item != ("normalize", "auto"))
        shared = [model.manifest.files.get(WEIGHTS), given]
        salt = re.sub(" at 0x[0-9a-f]+", "", repr(shared))  # a function's address is no part of it
        self.hashes = {own.number: _hash((salt + own.content).encode()) for own in file.requests}
        self._bundle = _behaviour(model)
        self._clip_hash = cache(_clip_hash)

    def run(self, journal: Journal, prefix: str, keep: Keep) -> None:
        from ...runtime.text.reading import NothingToSayError

        lines = list(self._lines(journal, prefix))
        todo = [line for line in lines if not journal.has(line.id, line.request, **self._facts(line))]
        before = len(lines) - len(todo)
        failed = 0
        skipped = 0
        journal.rewrite()
        with progress_bar("lines") as progress:
            for done, (line, result) in enumerate(self._outcomes(todo), start=before + 1):
                try:
                    if isinstance(result, Error):
                        raise result
                    fields = keep(line, result)
                    journal.add(line.id, line=line.number, **fields, request=line.request, **self._facts(line))
                except NothingToSayError:
                    skipped += 1
                    note(f"{self._file.path}, line {line.number}: skipped, since it has nothing to say.")
                    journal.add(line.id, line=line.number, skipped="nothing to say")
                except Error as error:
                    failed += 1
                    note(f"{self._file.path}, line {line.number}: {error}")
                    journal.add(line.id, line=line.number, error=str(error))
                progress(done, before, len(lines))
        stale = journal.tidy({line.id: line.number for line in lines})
        ends = [journal.records[line.id] for line in lines]
        odd = sum(end.get("finish_reason") in ("length", "repetition") or end.get("seconds") == 0 for end in ends)
        counts = f"{len(todo) - failed - skipped} done, {before} done before, {odd} cut off or empty, {stale} stale"
        print(f"{counts}{f', {skipped} skipped' if skipped else ''}. Results are in {journal.path}.")
        if failed:
            raise Error(f"{failed} of {len(lines)} lines failed. Correct them and run this again; the rest are kept.")

    def _outcomes(self, lines: list[_Line]) -> Iterator[tuple[_Line, Any]]:
        yield from ((line, line.item) for line in lines if isinstance(line.item, Error))
        sound = [line for line in lines if not isinstance(line.item, Error)]
        items: Any = (line.item for line in sound)
        for index, result in self._model.as_completed(items, audio=self._audio, **self.settings):
            yield sound[index], result

    def _facts(self, line: _Line) -> dict[str, str]:
        """What else decides a line's result: the bundle, and what its voice's files hold."""
        clips = () if isinstance(line.item, Error) else (self.settings | line.item).get("voice")
        return {"bundle": self._bundle} | ({"voice": "".join(map(self._clip_hash, clips))} if clips else {})

    def _lines(self, journal: Journal, prefix: str) -> Iterator[_Line]:
        requests = self._file.requests
        unnamed = {own.number: self.hashes[own.number] for own in requests if own.id is None}
        numbered = numbered_ids(prefix, unnamed, journal.records)
        seen = set[str]()
        for request in requests:
            name = numbered[request.number] if request.id is None else request.id
            try:
                self._check(request, name, seen)
                yield _Line(request.number, name, self.hashes[request.number], request.item)
            except Error as error:
                yield _Line(request.number, f"(line {request.number})", "", error)

    def _check(self, request: Request, name: str, seen: set[str]) -> None:
        if isinstance(request.item, Error):
            raise request.item
        if self._audio and request.id is not None:
            check_file_name(name)
        key = file_key(name) if self._audio else name
        if key in seen:
            raise Error(f"Its id {name!r} is another line's too. Give each its own.")
        seen.add(key)


def _behaviour(model: "Model") -> str:
    """A hash of what decides a bundle's results beside its weights. Buckets and devices are no part of it."""
    plan = model.manifest.plan
    files = model.manifest.files
    tokenizer = files.get(plan.prompt.tokenizer_file or "") if plan.prompt else None
    return _hash(
        msgspec.json.encode((plan.prompt, tokenizer, plan.defaults, plan.decoder.context, plan.decoder.recurrent))
    )


def _clip_hash(path: Path) -> str:
    """Of a pipe or a missing file there is none. The model says what is wrong with it."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (OSError, ValueError):
        return ""


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
