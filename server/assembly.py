"""Puts a served app together around a worker that has just been spawned, overlapping their slow imports."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from config.settings import Settings
from engine.messages import Start
from engine.models.families import read_spec
from server.hub import fetch_model
from server.worker_process import WorkerProcess

if TYPE_CHECKING:
    from server.served_app import ServedApp
    from server.service import Service


def assemble(settings: Settings, worker: WorkerProcess, guarded: bool = True) -> tuple["ServedApp", "Service"]:
    """Blocks until the worker is ready. Without `guarded`, the host checks keys and origins and logs requests."""
    # Each import stands where it is first needed, so that the worker never waits for a later one.
    from server.draft_model import fetch_draft_model
    from server.embedding_model import fetch_embedding_model
    from server.tokenizer import load_tokenizer

    trust = settings.trust_remote_code
    spec = read_spec(fetch_model(settings.model, weights=False, code=trust), trust)  # a refusal needs no download
    folder = fetch_model(settings.model, weights=True, code=trust)
    tokenizer = load_tokenizer(folder, trust)
    draft = fetch_draft_model(settings, tokenizer)
    embedding = fetch_embedding_model(settings, weights=True)
    encoder = embedding.spec if embedding else None
    size = min(tokenizer.size, spec.vocab_size)
    start = Start(settings.to_wire(), spec, str(folder), size, draft, encoder, tokenizer.vocabulary)
    worker.start(start)

    from server.app import build_app
    from server.chat_template import load_chat_template
    from server.embedder import Embedder
    from server.model_defaults import read_defaults
    from server.served_app import ServedApp
    from server.service import Service
    from server.supervision.supervisor import Supervisor
    from server.worker_link import WorkerLink

    defaults = read_defaults(folder, tokenizer.eos_id, spec.vocab_size, settings.override_generation_config)
    template = load_chat_template(tokenizer, settings.chat_template)
    app = build_app(guarded)
    link = WorkerLink(worker, worker.wait_until_ready())
    service = app.state.service = Service(settings, spec.vocab_size, tokenizer, template, defaults, link)
    app.state.embedder = Embedder(embedding, link, service.queue) if embedding else None
    defaults.log()
    supervisor = Supervisor(link, worker, replace(start, machine=link.ready.machine), settings.stall_timeout)
    return ServedApp(app, link, settings, supervisor), service
