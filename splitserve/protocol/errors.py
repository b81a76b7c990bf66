"""The errors that a caller can get. The server raises them and the client raises them again."""

from typing import ClassVar

ERROR_CODE = "x-error-code"  # in the trailing metadata of a gRPC call that failed


class SplitserveError(Exception):
    """The base of all errors here. Raised as itself, it reports a fault of the server."""

    grpc_status: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500
    code: ClassVar[str | None] = None  # OpenAI's
    request_id: str | None = None  # set by the client; the server's log has the same id


class InvalidRequestError(SplitserveError):
    """The request is malformed or past a limit. Sending it again will not help."""

    grpc_status = "INVALID_ARGUMENT"
    http_status = 400


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and `max_tokens` together, do not fit the context."""

    code = "context_length_exceeded"


class AuthenticationError(SplitserveError):
    """The key is missing or unknown."""

    grpc_status = "UNAUTHENTICATED"
    http_status = 401
    code = "invalid_api_key"


class PermissionDeniedError(SplitserveError):
    """The key is valid but does not allow this call."""

    grpc_status = "PERMISSION_DENIED"
    http_status = 403


class NotFoundError(SplitserveError):
    """The server does not serve the model that the request names."""

    grpc_status = "NOT_FOUND"
    http_status = 404
    code = "model_not_found"


class OverloadedError(SplitserveError):
    """A queue is full. Try again later."""

    grpc_status = "RESOURCE_EXHAUSTED"
    http_status = 429
    code = "rate_limit_exceeded"


class UnavailableError(SplitserveError):
    """The server cannot be reached, or cannot serve at the moment."""

    grpc_status = "UNAVAILABLE"
    http_status = 503


class DeadlineExceededError(SplitserveError):
    """The caller's deadline passed before the answer was complete."""

    grpc_status = "DEADLINE_EXCEEDED"
    http_status = 504


class StartupError(SplitserveError):
    """A service cannot start. The message is one line, with the cause and the fix."""


def error_for_status(grpc_status: str, message: str, code: str | None = None) -> SplitserveError:
    """The error that a gRPC status stands for, and the `ERROR_CODE` beside it."""
    if code == ContextLengthError.code:
        return ContextLengthError(message)
    if grpc_status == "RESOURCE_EXHAUSTED" and "larger than max" in message:
        # gRPC's own refusal of a huge message has the code of a full queue, but no retry helps.
        return InvalidRequestError(
            f"The request is too large ({message}); send less or raise --max-request-size."
        )
    if grpc_status == "CANCELLED":  # by a server that shuts down
        return UnavailableError(message)
    for kind in SplitserveError.__subclasses__():
        if kind.grpc_status == grpc_status != SplitserveError.grpc_status:
            return kind(message)
    return SplitserveError(message)
