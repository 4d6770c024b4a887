"""`octavo serve`: starts the worker and the HTTP server, overlapping their slow imports."""

import errno
import gc
import signal
import socket

import structlog

from config.errors import StartupError
from config.logs import startup_warnings
from config.settings import Settings
from engine.messages import Start
from engine.models.families import read_spec
from server.hub import fetch_model
from server.worker_process import WorkerProcess

log = structlog.get_logger()


def run_serve(settings: Settings) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the HTTP server takes both signals over
    try:
        with _listen(settings.host, settings.port) as listener, WorkerProcess() as worker:
            _serve(settings, listener, worker)
    except KeyboardInterrupt:
        pass
    log.info("stopped", message="Stopped.")
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is already in use. Choose another with --port.") from error
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from error


def _serve(settings: Settings, listener: socket.socket, worker: WorkerProcess) -> None:
    # Each import stands where it is first needed, so that the worker never waits for a later one.
    from server.draft_model import fetch_draft_model
    from server.embedding_model import fetch_embedding_model
    from server.tokenizer import load_tokenizer

    spec = read_spec(fetch_model(settings.model, weights=False))  # a refusal should not wait for a download
    folder = fetch_model(settings.model, weights=True)
    tokenizer = load_tokenizer(folder)
    draft = fetch_draft_model(settings, tokenizer)
    embedding = fetch_embedding_model(settings, weights=True)
    encoder = embedding.spec if embedding else None
    size = min(tokenizer.size, spec.vocab_size)
    worker.start(Start(settings.to_wire(), spec, str(folder), size, draft, encoder))

    from server.app import build_app
    from server.chat_template import load_chat_template
    from server.embedder import Embedder
    from server.grammar_check import vocabulary_of
    from server.http_server import HttpServer
    from server.model_defaults import read_defaults
    from server.service import Service
    from server.worker_link import WorkerLink

    defaults = read_defaults(folder, tokenizer.eos_id, spec.vocab_size, settings.override_generation_config)
    template = load_chat_template(tokenizer, settings.chat_template)
    app = build_app()
    link = WorkerLink(worker, worker.wait_until_ready(), lambda: vocabulary_of(tokenizer))
    service = app.state.service = Service(settings, spec.vocab_size, tokenizer, template, defaults, link)
    app.state.embedder = Embedder(embedding, link, settings.max_waiting_requests) if embedding else None

    def announce() -> None:
        startup_warnings()  # closes the list
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info(
            "ready",
            message=f"Serving {service.model_name} at {url}",
            url=url,
            port=port,
            model=service.model_name,
            max_model_len=service.max_model_len,
            worker_pid=worker.pid,
        )

    defaults.log()
    gc.freeze()  # a full collection would otherwise walk every imported module in the middle of a stream
    HttpServer(app, link, announce).run([listener])
