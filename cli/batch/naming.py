"""The ids of a file's requests, which name their clips."""

import os
import re
import sys
import unicodedata
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import count

import regex

from ...artifacts.errors import Error
from .journal import Record

_ID = regex.compile(r"[\w\p{N}][\w\p{N} .-]{0,49}")  # here \w has the vowel signs of Hindi and Thai


def file_key(name: str) -> str:
    """Equal for names that some file system takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def check_file_name(name: str) -> None:
    if not _ID.fullmatch(unicodedata.normalize("NFC", name)) or len(name.encode(errors="replace")) > 200:
        raise Error(f"Its id {name!r} must be a plain file name of up to 50 characters.")
    try:
        os.fsencode(name)
    except UnicodeEncodeError as error:
        encoding = sys.getfilesystemencoding()
        raise Error(f"Its id {name!r} cannot name a file in this locale ({encoding}). Set PYTHONUTF8=1.") from error


def id_prefix(stem: str) -> str:
    return re.sub(r"\W", "_", stem)[:40]


def numbered_ids(prefix: str, requests: Mapping[int, str], records: Mapping[str, Record]) -> dict[int, str]:
    """An id for each line number that has none of its own, given the hash of its request.

    It is the line's number, but a line that has moved keeps the id of its result. A new line among those is named so
    that it sorts after the one before it.
    """
    ids = {number: f"{prefix}-{number:06}" for number in requests}
    kept = {number: name for number, name in ids.items() if records.get(name, {}).get("request") == requests[number]}
    taken = set(kept.values())
    moved: dict[object, deque[str]] = defaultdict(deque)
    for name in sorted(records.keys() - taken):
        if name.startswith(f"{prefix}-"):
            moved[records[name].get("request")].append(name)
    for number, request in requests.items():
        if number not in kept and moved.get(request):
            kept[number] = moved[request].popleft()
    taken.update(kept.values())
    anchor = f"{prefix}-{0:06}"
    suffixes = count(1)
    for number, name in ids.items():
        if number in kept or (name not in taken and name > anchor):
            anchor = kept.get(number, name)
            ids[number] = anchor
            suffixes = count(1)
        else:
            ids[number] = next(new for suffix in suffixes if (new := f"{anchor}_{suffix:03}") not in taken)
        taken.add(ids[number])
    return ids
