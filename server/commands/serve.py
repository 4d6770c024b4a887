"""`octavo serve`: serves the app on a port until a signal comes, or the worker cannot be replaced."""

import contextlib
import errno
import gc
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from config.errors import StartupError
from config.logs import startup_warnings
from config.settings import Settings
from server.startup.assembly import assemble_at_start
from server.store.folder import open_records
from server.store.records import Records
from server.store.responses import DiskStores
from server.worker.process import WorkerProcess

if TYPE_CHECKING:
    from server.http.served_app import HostedApp

log = structlog.get_logger()


def run_serve(settings: Settings) -> int:
    def serve(listener: socket.socket) -> None:
        with WorkerProcess() as worker, open_records(settings) as records:
            _serve(settings, listener, worker, records)

    return serve_until_stopped(settings, serve)


def run_serve_models(settings: Settings, tables: dict[str, Settings]) -> int:
    def serve(listener: socket.socket) -> None:
        with open_records(settings) as records:
            from server.fleet.app import FleetApp
            from server.jobs.durable_app import DurableApp

            responses = DiskStores(settings, records) if records else None
            fleet = FleetApp(settings, tables, responses)
            app = DurableApp(fleet, records, responses, fleet.accounts) if records and responses else fleet
            _run(app, listener, ", ".join(tables))

    return serve_until_stopped(settings, serve)


def serve_until_stopped(settings: Settings, serve: Callable[[socket.socket], None]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the HTTP server takes both signals over
    with contextlib.suppress(KeyboardInterrupt), listen(settings.host, settings.port) as listener:
        serve(listener)
    log.info("stopped", message="Stopped.")
    return 0


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is already in use. Choose another with --port.") from error
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from error


def announce(listener: socket.socket, model: str, **fields: int) -> None:
    startup_warnings()  # closes the list
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("ready", message=f"Serving {model} at {url}", url=url, port=port, model=model, **fields)


def _serve(settings: Settings, listener: socket.socket, worker: WorkerProcess, records: Records | None) -> None:
    served, service = assemble_at_start(settings, worker)

    from server.startup.reloading import ReloadingApp

    app: HostedApp = ReloadingApp(served, service)
    if records:
        from server.jobs.durable_app import DurableApp

        service.responses = responses = DiskStores(settings, records)
        app = DurableApp(app, records, responses, lambda: {service.model_name: service.metrics.accounts})
    _run(app, listener, service.model_name, max_model_len=service.max_model_len, worker_pid=served.worker.pid)


def _run(app: "HostedApp", listener: socket.socket, model: str, **fields: int) -> None:
    from server.http.http_server import HttpServer  # these would have kept the worker waiting
    from server.http.keys import warn_if_open

    warn_if_open(app.settings, listener.getsockname()[0])
    gc.freeze()  # a full collection would otherwise walk every imported module in the middle of a stream
    HttpServer(app, lambda: announce(listener, model, **fields)).run([listener])
    if app.failure:
        raise StartupError(app.failure)
