"""An error as a reply, in the shape of the protocol that was called."""

from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from server.errors import ApiError
from server.protocols import messages_writer, openai
from server.reply import JsonResponse
from server.request_log import log_fields

_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def error_reply(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**_HEADERS.get(error.status, {}), **(headers or {})}
    if any(name == b"expect" for name, _ in scope["headers"]):
        headers["connection"] = "close"  # the body may never come, and the next request would be read as it
    if error.code:
        log_fields(scope)["code"] = error.code
    word = messages_writer.error_body if scope["path"].startswith("/v1/messages") else openai.error_body
    return JsonResponse(word(error), error.status, headers)
