"""A manifest of an earlier format, rewritten in memory into today's records. Its files stay as they are."""

from typing import Any

from . import program


def from_format_1(document: dict[str, Any]) -> None:
    """Changes the document in place. One that is malformed raises what indexing it raises."""
    plan = document["plan"]
    program.from_format_1(plan)
    codec = plan.get("codec")
    if codec and codec.get("encoder"):
        codec["kind"] = "bidirectional"
        codec["reach"] = codec.pop("window")
    for build in document["builds"]:
        _sources_to_artifacts(build)


def _sources_to_artifacts(build: dict[str, Any]) -> None:
    """Format 1 has one digest of the sources for all of a back end's programs."""
    digests = {backend: toolchain.pop("sources", "") for backend, toolchain in build["toolchains"].items()}
    for artifact in build["artifacts"]:
        artifact["sources"] = digests.get(artifact["backend"], "")
