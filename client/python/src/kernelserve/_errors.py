"""The exceptions. Their text is the server's message, where the server refused the call."""

from typing import Any


class Error(Exception):
    """Any failure. `code` is the name of a gRPC status code."""

    code = "UNKNOWN"


class InvalidArgument(Error, ValueError):
    """A bad name, shape, dtype, attribute or index value."""

    code = "INVALID_ARGUMENT"


class NotFound(Error):
    """A tensor or session that was released, expired or lost in a restart."""

    code = "NOT_FOUND"


class SessionLost(NotFound):
    """The server does not know the call's session, so it did nothing."""


class ResourceExhausted(Error):
    """A limit on memory, time or queue length. Nothing ran."""

    code = "RESOURCE_EXHAUSTED"


class Unimplemented(Error, NotImplementedError):
    """No kernel takes the problem."""

    code = "UNIMPLEMENTED"


class Unavailable(Error, ConnectionError):
    """The server cannot be reached, or is not serving. The request may have run."""

    code = "UNAVAILABLE"


class DeadlineExceeded(Error, TimeoutError):
    """The call's time ran out. The request may have run."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(Error):
    """The call was cancelled, or its client closed."""

    code = "CANCELLED"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def from_rpc(failure: Any, address: str) -> Error:
    """Converts a `grpc.RpcError`."""
    code, message = failure.code().name, failure.details() or ""
    kind = _BY_CODE.get(code, Error)
    if kind is NotFound and message.startswith("session "):
        kind = SessionLost
    if kind is Unavailable:
        message = f"the server at {address} is unavailable: {message}"
    error = kind(message)
    error.code = code
    return error
