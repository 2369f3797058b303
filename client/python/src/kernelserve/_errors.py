"""The exceptions. Their text is the server's message, where the server refused the call."""


class Error(Exception):
    """Any failure. `code` is the name of a gRPC status code.

    `retry_after` is the seconds after which the server expects to take the call, if it said so.
    """

    code = "UNKNOWN"
    retry_after: float | None = None


class InvalidArgument(Error, ValueError):
    """A bad name, shape, dtype, attribute or index value."""

    code = "INVALID_ARGUMENT"


class NotFound(Error):
    """A tensor or session that was released, expired or lost in a restart."""

    code = "NOT_FOUND"


class SessionLost(NotFound):
    """The server does not know the call's session, so it did nothing."""


class CopyLost(NotFound):
    """The server has lost a region or a replicated tensor, which the client can supply again."""


class Unauthenticated(Error, PermissionError):
    """The server needs a token, and got none that it knows."""

    code = "UNAUTHENTICATED"


class ResourceExhausted(Error):
    """A limit on memory, time or queue length. Nothing ran."""

    code = "RESOURCE_EXHAUSTED"


class Unimplemented(Error, NotImplementedError):
    """No kernel takes the problem."""

    code = "UNIMPLEMENTED"


class Unavailable(Error, ConnectionError):
    """The server cannot be reached, or is not serving. The request may have run."""

    code = "UNAVAILABLE"


class NotListening(Unavailable):
    """The connection was refused, so nothing was sent."""


class DeadlineExceeded(Error, TimeoutError):
    """The call's time ran out. The request may have run."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(Error):
    """The call was cancelled, or its client closed."""

    code = "CANCELLED"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def from_status(code: str, message: str, retry_ms: str) -> Error:
    kind = _BY_CODE.get(code, Error)
    if kind is NotFound and message.startswith("session "):
        kind = SessionLost
    error = kind(message)
    error.code = code
    if retry_ms.isdecimal() and int(retry_ms) > 0:
        error.retry_after = int(retry_ms) / 1000
    return error
