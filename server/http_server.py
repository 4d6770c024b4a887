"""uvicorn, tied to the life of the link to the worker."""

import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from server.worker_link import WorkerLink


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, link: WorkerLink, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http="httptools",
            ws="none",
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
        self._link = link
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._link.connect()
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._link.close("The server is shutting down.")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, does not raise the signal again afterwards: a requested stop is a clean exit."""
        self.force_exit = self.should_exit
        self.should_exit = True
