"""What one server takes of its clients."""

from dataclasses import dataclass

from ...artifacts.errors import check_count, check_number

_LONGEST = 86400  # seconds


@dataclass(frozen=True)
class Limits:
    text: int = 4096  # characters of a request, or of a message
    body: int = 10 * 2**20  # bytes, which is what bounds a clip before it is decoded
    queue: int = 64  # requests and contexts beyond the slots
    message: int = 2**17  # bytes, on a socket
    contexts: int = 64  # on one socket
    ahead: float = 30.0  # seconds of audio that a context is sent before a player would need it
    idle: float = 300.0  # seconds that a socket may have no context
    stall: float = 20.0  # seconds for a request's head, for its body, for each send, and for a context's next text

    def __post_init__(self) -> None:
        for name, least in (("text", 1), ("body", 1), ("queue", 0), ("message", 1), ("contexts", 1)):
            check_count(f"The limit on the {name}", getattr(self, name), least)
        for name in ("ahead", "idle", "stall"):
            check_number(f"The limit on the seconds {name!r}", getattr(self, name), 0.01, _LONGEST)
