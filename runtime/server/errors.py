"""How a client is refused, in any protocol."""

from ...artifacts.errors import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class RefusalError(Error):
    """An error with its HTTP status, and the field that it is about. Any other `Error` is a 400."""

    def __init__(self, status: int, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def fields(self) -> dict[str, str | None]:
        """In OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def as_refusal(error: Exception) -> RefusalError:
    """What a client may be told of an exception."""
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, Error):
        return RefusalError(400, str(error))
    return RefusalError(500, "The server failed on this request, and its log says why. Try again.")


def shutting_down() -> RefusalError:
    return RefusalError(503, "This server is shutting down. Try again.")
