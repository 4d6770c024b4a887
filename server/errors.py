"""The error that a client sees. Each protocol gives it its own shape."""

from typing import Any

CLIENT_LEFT = 499  # the status in the log of a request whose caller did not wait for its end


class ApiError(Exception):
    """A refusal or a failure, with its HTTP status and the request's field that is to blame, if there is one."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def copy(self) -> "ApiError":
        """The same error without its traceback, whose frames may hold a whole request."""
        return ApiError(self.status, self.message, self.param, self.code)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets it be pickled, for the way from a replica on Ray."""
        return ApiError, (self.status, self.message, self.param, self.code)


def internal_error() -> ApiError:
    """All that a client is told of an error that nobody foresaw."""
    return ApiError(500, "The server met an internal error.")


def unsupported(param: str, what: str | None = None) -> ApiError:
    """The refusal of a field, or of `what` it asks for."""
    return ApiError(400, f"{what or repr(param)} is not supported by this server.", param, "unsupported_parameter")
