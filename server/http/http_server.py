"""uvicorn, tied to the life of the front end that it serves."""

import asyncio
import functools
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol, cast

import uvicorn
from starlette.types import ASGIApp

from config.settings import Settings
from server.http.client_connection import ClientConnection
from server.http.connection_limit import ConnectionLimit, raise_descriptor_limit
from server.http.socket_connection import SocketConnection

_FAREWELL_SECONDS = 2  # for clients to read their last event


class Hosted(Protocol):
    """What lives as long as the server listens. `FrontEnd` has the meaning of each member."""

    @property
    def settings(self) -> Settings: ...

    @property
    def failure(self) -> str | None: ...

    async def start(self) -> None: ...

    async def stop(self, hurry: Callable[[], bool]) -> None: ...


class HttpServer(uvicorn.Server):
    """Serves an app until a signal comes, or until what it hosts has failed."""

    def __init__(self, app: ASGIApp, hosted: Hosted, on_ready: Callable[[], None]) -> None:
        settings = hosted.settings
        limit = ConnectionLimit(raise_descriptor_limit())
        connection: Any = functools.partial(ClientConnection, patience=settings.slow_client_timeout, limit=limit)
        socket_connection = functools.partial(SocketConnection, limit=limit)
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=connection,
            ws=cast(Any, socket_connection),
            ws_max_size=settings.max_body_bytes,
            ws_per_message_deflate=False,  # like a compressed body, it would hide a message's size
            ws_ping_interval=settings.sse_keep_alive or settings.slow_client_timeout,
            ws_ping_timeout=settings.slow_client_timeout,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients and proxies keep an idle connection, or a request could meet one that is closing.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._hosted = hosted
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._hosted.start()
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._hosted.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._hosted.stop(lambda: self.force_exit)  # the port stays open meanwhile, so that probes see 503
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begins to stop, or hurries at a second signal. Unlike uvicorn's own, it lets the process exit cleanly."""
        self.force_exit = self.should_exit
        self.should_exit = True
