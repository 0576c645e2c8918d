"""What other packages add to framekiln, through entry points."""

from collections.abc import Collection
from importlib import metadata
from typing import NamedTuple

from .errors import Error


class Plugin(NamedTuple):
    loaded: object
    origin: str  # MODULE:NAME


def find_plugin(group: str, name: object, what: str) -> Plugin | None:
    """Import what a package has registered under `name`. `what` says what that is, for messages."""
    found = {point.value: point for point in metadata.entry_points(group=group) if point.name == name}
    if len(found) > 1:
        raise Error(f"Two packages have a {what} for {name}: {' and '.join(sorted(found))}. Uninstall one.")
    for origin, point in found.items():
        try:
            return Plugin(point.load(), origin)
        except Exception as error:  # importing another package can fail in any way
            raise Error(f"Cannot load {origin}, the {what} for {name}: {error!r}. Reinstall it.") from error
    return None


def known_names(group: str, built_in: Collection[str]) -> str:
    return ", ".join(sorted({*built_in, *metadata.entry_points(group=group).names}))
