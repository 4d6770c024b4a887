"""`octavo serve`: serves the app on a port until a signal comes, or the worker cannot be replaced."""

import contextlib
import errno
import gc
import importlib
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from config.errors import StartupError
from config.logs import startup_warnings
from config.settings import Settings
from server.inference.response_store import ResponseStores
from server.startup.assembly import assemble_at_start
from server.store.records import Records, open_records
from server.store.responses import DiskStores
from server.worker.process import WorkerProcess

if TYPE_CHECKING:
    from server.inference.models import Models

log = structlog.get_logger()


def run_serve(settings: Settings) -> int:
    """Serves one model, which is loaded before the server answers."""

    def serve(listener: socket.socket) -> None:
        with WorkerProcess() as worker, open_records(settings) as records:
            loaded = assemble_at_start(settings, worker, _response_stores(settings, records), _import_front_end)

            from server.registry.registry import ModelRegistry

            fields = {"max_model_len": loaded.service.max_model_len, "worker_pid": loaded.worker.pid}
            name = loaded.service.model_name
            models = ModelRegistry.of_one(loaded)
            _run(settings, models, records, listener, lambda: announce(listener, name, **fields))

    return serve_until_stopped(settings, serve)


def run_serve_models(settings: Settings, tables: dict[str, Settings]) -> int:
    """Serves the models of a models file, each of which is loaded on demand."""

    def serve(listener: socket.socket) -> None:
        with open_records(settings) as records:
            from server.registry.registry import ModelRegistry

            models = ModelRegistry.of_several(settings, tables, _response_stores(settings, records))
            _run(settings, models, records, listener, lambda: announce(listener, ", ".join(tables)))

    return serve_until_stopped(settings, serve)


def serve_until_stopped(settings: Settings, serve: Callable[[socket.socket], None]) -> int:
    """Opens the port, and runs `serve` on it. A signal ends it cleanly, even while it is still starting."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the HTTP server takes both signals over
    with contextlib.suppress(KeyboardInterrupt), listen(settings.host, settings.port) as listener:
        serve(listener)
    log.info("stopped", message="Stopped.")
    return 0


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens on the address. Raises StartupError with the remedy if there can be none."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is already in use. Choose another with --port.") from error
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from error


def announce(listener: socket.socket, model: str, **fields: int) -> None:
    """Logs the `ready` event."""
    startup_warnings()  # closes the list
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("ready", message=f"Serving {model} at {url}", url=url, port=port, model=model, **fields)


def _response_stores(settings: Settings, records: Records | None) -> ResponseStores:
    return DiskStores(settings, records) if records else ResponseStores(settings.response_store_bytes)


def _import_front_end() -> None:
    """Imports the slow modules while the worker loads the model. Any earlier, they would keep it waiting."""
    for module in ("server.api.app", "server.http.http_server", "server.registry.registry"):
        importlib.import_module(module)


def _run(
    settings: Settings, models: "Models", records: Records | None, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Serves until a signal comes. Raises StartupError if the models fail first."""
    from server.api.app import App
    from server.http.http_server import HttpServer
    from server.http.keys import warn_if_open

    app = App(settings, models, records)
    warn_if_open(settings, listener.getsockname()[0])
    gc.freeze()  # a full collection would otherwise walk every imported module in the middle of a stream
    HttpServer(app, app.front_end, on_ready).run([listener])
    if models.failure:
        raise StartupError(models.failure)
