"""An error as a reply, in the shape of the protocol that was called."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from server.errors import ApiError
from server.http.reply import JsonResponse
from server.http.request_log import log_fields

_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def messages_error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Anthropic's clients look for these words before they shorten a conversation.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": opening + error.message}}


def error_reply(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**_HEADERS.get(error.status, {}), **(headers or {})}
    if any(name == b"expect" for name, _ in scope["headers"]):
        headers["connection"] = "close"  # the body may never come, and the next request would be read as it
    if error.code:
        log_fields(scope)["code"] = error.code
    word = messages_error if scope["path"].startswith("/v1/messages") else openai_error
    return JsonResponse(word(error), error.status, headers)
