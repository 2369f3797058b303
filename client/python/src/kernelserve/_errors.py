"""The exceptions. Their text is the server's message, where the server refused the call."""

# Values of `Error.reason`.
NOT_RUN = "NOT_RUN"
OUTPUT_UNSAFE = "OUTPUT_UNSAFE"
PROGRAM_LOST = "PROGRAM_LOST"
SESSION_LOST = "SESSION_LOST"


class Error(Exception):
    """Any failure. `code` is the name of a gRPC status code.

    `reason` is a name for programs to act on, such as "NOT_RUN", if there is one.
    `retry_after` is the seconds after which the server expects to take the call, if it said so.
    """

    code = "UNKNOWN"
    reason: str | None = None
    retry_after: float | None = None


class InvalidArgument(Error, ValueError):
    """A bad name, shape, dtype, attribute or index value."""

    code = "INVALID_ARGUMENT"


class NotFound(Error):
    """A tensor, program or session that was released, expired or lost in a restart."""

    code = "NOT_FOUND"


class SessionLost(NotFound):
    """The server does not know the call's session, so it did nothing."""


class CopyLost(NotFound):
    """The server has lost a region or a replicated tensor, which the client can supply again."""


class RegionRevoked(CopyLost):
    """Another thread unregistered a region before the server had admitted this request."""


class ProgramLost(CopyLost):
    """The server does not have the program that the call names."""


class Unauthenticated(Error, PermissionError):
    """The server needs a token, and got none that it knows."""

    code = "UNAUTHENTICATED"


class ResourceExhausted(Error):
    """A limit on memory, time or queue length. The request may have run, unless `NOT_RUN`."""

    code = "RESOURCE_EXHAUSTED"


class Unimplemented(Error, NotImplementedError):
    """No kernel takes the problem."""

    code = "UNIMPLEMENTED"


class Unavailable(Error, ConnectionError):
    """The server is unreachable or not serving. The request may have run, unless `NOT_RUN`."""

    code = "UNAVAILABLE"


class NotListening(Unavailable):
    """The connection was refused, so nothing was sent."""

    reason = NOT_RUN


class DeadlineExceeded(Error, TimeoutError):
    """The call's time ran out. The request may have run."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(Error):
    """The call was cancelled, or its client closed."""

    code = "CANCELLED"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
_BY_REASON: dict[str | None, type[Error]] = {SESSION_LOST: SessionLost, PROGRAM_LOST: ProgramLost}


def from_status(code: str, message: str, reason: str | None = None, retry_ms: str = "") -> Error:
    error = (_BY_REASON.get(reason) or _BY_CODE.get(code, Error))(message)
    error.code, error.reason = code, reason
    if retry_ms.isdecimal() and int(retry_ms) > 0:
        error.retry_after = int(retry_ms) / 1000
    return error


def proves_not_run(error: Error) -> bool:
    """The server checks the caller and looks up every name before it admits a request."""
    return error.reason == NOT_RUN or isinstance(error, NotFound | Unauthenticated)


def proves_finished(error: BaseException | None) -> bool:
    """Whether the server is known to have finished with the request, and kept no output."""
    return isinstance(error, Error) and (
        proves_not_run(error) or isinstance(error, InvalidArgument | Unimplemented)
    )
