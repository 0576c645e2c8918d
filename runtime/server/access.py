"""Who may use the server: its key, and the origins of browsers' pages."""

import re
import secrets
from collections.abc import Iterable

from starlette.requests import HTTPConnection

from ...artifacts.errors import Error
from .errors import RefusalError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*?#]+")


class Access:
    def __init__(self, api_key: str | None, origins: Iterable[str]) -> None:
        if api_key == "":
            raise Error("The API key is empty. Give one, or leave it out to serve without.")
        self._key = api_key
        self.origins = [_origin(origin) for origin in ([origins] if isinstance(origins, str) else origins)]

    async def check(self, connection: HTTPConnection) -> None:
        is_socket = connection.scope["type"] == "websocket"
        if is_socket:
            self._check_origin(connection)
        if self._key is None:
            return
        scheme, _, bearer = connection.headers.get("authorization", "").encode("latin-1").partition(b" ")
        given = [connection.headers.get("x-api-key", "").encode("latin-1")]
        if scheme.lower() == b"bearer":
            given.append(bearer)
        if is_socket:  # to which a browser can add no header
            given.append(connection.query_params.get("api_key", "").encode())
        if not any(secrets.compare_digest(key, self._key.encode()) for key in given):
            raise RefusalError(401, "Send this server's API key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`.")

    def _check_origin(self, connection: HTTPConnection) -> None:
        """Browsers let any page open a socket anywhere, and leave it to the server to refuse."""
        origin = connection.headers.get("origin", "").lower()
        is_own = origin.partition("://")[2] == connection.headers.get("host", "").lower()
        if origin and not is_own and origin not in self.origins and "*" not in self.origins:
            raise RefusalError(403, "Pages of this origin may not use the server. Start it with --allow-origin ORIGIN.")


def _origin(given: str) -> str:
    origin = given.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise Error(f"{given!r} is not an origin. Give a scheme and a host, such as http://localhost:5173, or *.")
    return origin
