"""The error that a client sees, and the shape that each protocol gives it."""

from typing import Any, Literal

from msgspec import Struct

CLIENT_LEFT = 499  # the status in the log of a request whose caller did not wait for its end

# Anthropic's names for the kinds of error.
_Refusal = Literal["authentication_error", "permission_error", "not_found_error", "request_too_large"]
_Kind = Literal[_Refusal, "invalid_request_error", "rate_limit_error", "api_error"]
_KINDS: dict[int, _Kind] = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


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


class Error(Struct):
    message: str
    param: str | None
    code: str | None
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"] = "invalid_request_error"


class ErrorReply(Struct):
    error: Error


class MessagesErrorDetail(Struct):
    type: _Kind
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail


def openai_error(error: ApiError) -> ErrorReply:
    """An error in the shape of OpenAI's protocols."""
    detail = Error(error.message, error.param, error.code)
    if error.status == 429:
        detail.type = "rate_limit_error"
    elif error.status >= 500:
        detail.type = "server_error"
    return ErrorReply(detail)


def messages_error(error: ApiError) -> MessagesError:
    """An error in the shape of Anthropic's protocol."""
    kind = _KINDS.get(error.status) or ("api_error" if error.status >= 500 else "invalid_request_error")
    # Anthropic's clients look for these words before they shorten a conversation.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return MessagesError(MessagesErrorDetail(kind, opening + error.message))
