"""An error as a reply, in the shape of the protocol that was called."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from starlette.responses import Response
from starlette.types import Scope

from server.errors import ApiError
from server.http.reply import JsonResponse
from server.http.request_log import caller_of

_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
_Refusal = Literal["authentication_error", "permission_error", "not_found_error", "request_too_large"]
_Kind = Literal[_Refusal, "invalid_request_error", "rate_limit_error", "api_error"]
_KINDS: dict[int, _Kind] = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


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
    if error.status == 429 or error.status >= 500:
        detail.type = "rate_limit_error" if error.status == 429 else "server_error"
    return ErrorReply(detail)


def messages_error(error: ApiError) -> MessagesError:
    """An error in the shape of Anthropic's protocol."""
    kind = _KINDS.get(error.status) or ("api_error" if error.status >= 500 else "invalid_request_error")
    # Anthropic's clients look for these words before they shorten a conversation.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return MessagesError(MessagesErrorDetail(kind, opening + error.message))


def error_reply(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    """The HTTP response that tells a request of an error, which is also noted for the log."""
    headers = {**_HEADERS.get(error.status, {}), **(headers or {})}
    if any(name == b"expect" for name, _ in scope["headers"]):
        headers["connection"] = "close"  # the body may never come, and the next request would be read as it
    if error.code:
        caller_of(scope).log["code"] = error.code
    shape = messages_error if scope["path"].startswith("/v1/messages") else openai_error
    return JsonResponse(shape(error), error.status, headers)
