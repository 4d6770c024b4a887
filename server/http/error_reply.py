"""An error as a reply, in the shape of the protocol that was called."""

from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from server.errors import ApiError, messages_error, openai_error
from server.http.reply import JsonResponse
from server.http.request_log import caller_of

_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def error_reply(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    """The HTTP response that tells a request of an error, which is also noted for the log."""
    headers = {**_HEADERS.get(error.status, {}), **(headers or {})}
    if any(name == b"expect" for name, _ in scope["headers"]):
        headers["connection"] = "close"  # the body may never come, and the next request would be read as it
    if error.code:
        caller_of(scope).log["code"] = error.code
    shape = messages_error if scope["path"].startswith("/v1/messages") else openai_error
    return JsonResponse(shape(error), error.status, headers)
