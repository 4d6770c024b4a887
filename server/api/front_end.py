"""What every route works with: the models, the request log and any stored work, from the server's start to its stop."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import structlog
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from config.settings import Settings
from server.errors import ApiError
from server.http.body import read_body
from server.http.reply import ReplyResponse
from server.http.request_log import RequestLog, caller_of
from server.inference.models import Body, Handler, Models, PendingReply
from server.inference.response_store import ResponseStores
from server.jobs.stored_work import StoredWork

log = structlog.get_logger()

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class FrontEnd:
    """One server, apart from its sockets. Its host awaits `start`, serves it, and at the end awaits `stop`."""

    settings: Settings
    models: Models
    request_log: RequestLog
    stored_work: StoredWork | None  # with --data-dir
    socket_histories: ResponseStores  # the latest response of each WebSocket

    @property
    def failure(self) -> str | None:
        """Why nothing can be served any more, so that its host has to stop it."""
        return self.models.failure

    async def start(self) -> None:
        await self.models.start()
        if self.stored_work:
            self.stored_work.start()

    async def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Refuses new work, lets the rest finish until the deadline or `hurry`, and fails what is left."""
        try:
            if self.stored_work:
                await self.stored_work.stop()
            self.models.drain()
            await self._let_requests_finish(hurry)
        finally:
            try:
                await self.models.close(hurry)
            finally:
                if self.stored_work:
                    await self.stored_work.close()

    def require_stored_work(self, what: str, param: str | None = None) -> StoredWork:
        """The stored work, or else a 400 which says that `what` needs a data folder."""
        if self.stored_work:
            return self.stored_work
        message = (
            f"{what} are kept on disk, and this server has no folder for that. Start `octavo serve` with --data-dir."
        )
        raise ApiError(400, message, param, "unsupported_parameter" if param else "data_dir_not_set")

    async def _let_requests_finish(self, hurry: Callable[[], bool]) -> None:
        now = asyncio.get_running_loop().time
        seconds = self.settings.shutdown_timeout
        deadline = now() + seconds
        if self.request_log.unfinished and not (self.failure or hurry()):
            message = f"Stopping. Running requests have {seconds:g} seconds to finish; a second signal stops at once."
            log.info("draining", message=message, requests=self.request_log.unfinished)
        while self.request_log.unfinished and now() < deadline and not (hurry() or self.failure):
            await asyncio.sleep(_POLL_SECONDS)


def front_end_of(connection: HTTPConnection) -> FrontEnd:
    """The front end that serves a request or a WebSocket."""
    front_end: FrontEnd = connection.app.front_end
    return front_end


def tenant_of(request: Request) -> str:
    """The public name of the caller's API key, or "" where it has none."""
    return caller_of(request.scope).tenant


async def respond_over_http(request: Request, handler: Handler[Body]) -> Response:
    """The whole of most routes that need a model: reads the body, and sends what the handler makes of it."""
    front_end = front_end_of(request)
    body = await read_body(request, handler.body, front_end.settings)
    return http_response(request, front_end.models.respond(handler, body, caller_of(request.scope)))


def http_response(request: Request, reply: PendingReply) -> Response:
    """The response that carries a reply to this request's client."""
    return ReplyResponse(reply, front_end_of(request).settings.sse_keep_alive)
