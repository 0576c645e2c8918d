"""Checks that a build has passed, kept in the store, so that building the same bundle again need not rerun them."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from ...artifacts.errors import Error
from ...artifacts.keys import Facts, artifact_key
from ...artifacts.manifest import Build, Manifest
from ...artifacts.store import Store


class Verdict(msgspec.Struct):
    builds: list[Build]  # with what their checks found
    files: dict[str, bytes]  # that checking added


def verdict_facts(unchecked: Manifest) -> Facts:
    """The manifest has the plan, the targets, and the checksums of the weights and of the compiled programs."""
    return {"bundle": hashlib.sha256(msgspec.json.encode(unchecked)).hexdigest(), "framekiln": _own_code()}


def recall(facts: Facts) -> Verdict | None:
    content = Store.default().get(artifact_key(facts))
    return None if content is None else msgspec.msgpack.decode(content, type=Verdict)


def remember(facts: Facts, verdict: Verdict) -> None:
    with suppress(Error):  # the store may be read-only
        Store.default().put("(checks)", facts, msgspec.msgpack.encode(verdict))


@cache
def _own_code() -> str:
    root = Path(__file__).parents[2]
    packages = ("aot", "artifacts", "kernels", "recipes", "runtime")
    files = sorted(file for package in packages for file in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
