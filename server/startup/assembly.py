"""Puts a served app together around a worker that has just been spawned, overlapping their slow imports."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from config.settings import Settings
from server.worker.process import WorkerProcess

if TYPE_CHECKING:
    from server.http.served_app import ServedApp
    from server.inference.service import Service


def assemble(settings: Settings, worker: WorkerProcess, guarded: bool = True) -> tuple["ServedApp", "Service"]:
    """Blocks until the worker is ready. Without `guarded`, the host checks keys and origins and logs requests."""
    # Each import stands where it is first needed, so that the worker never waits for a later one.
    from server.startup.model_set import ModelSet

    models = ModelSet(settings, serving=True)
    start = models.fetch()
    worker.start(start)

    from server.api.app import build_app
    from server.http.served_app import ServedApp
    from server.inference.model_defaults import read_defaults
    from server.inference.service import Service
    from server.text.chat_template import load_chat_template
    from server.worker.link import WorkerLink
    from server.worker.supervisor import Supervisor

    spec, path, tokenizer, embedding = start.spec, models.target.files.path, models.tokenizer, models.embedding
    sampling = settings.override_generation_config, settings.generation_config == "auto"
    defaults = read_defaults(path, tokenizer.end_ids, spec.vocab_size, *sampling)
    template = load_chat_template(tokenizer, settings.chat_template, defaults.eos_ids, spec.family)
    app = build_app(guarded)
    link = WorkerLink(worker, worker.wait_until_ready())
    service = app.state.service = Service(settings, spec.vocab_size, tokenizer, template, defaults, link)
    app.state.embedder = embedding.embedder(link, service.queue) if embedding else None
    defaults.log()
    supervisor = Supervisor(link, worker, replace(start, machine=link.ready.machine), settings.stall_timeout)
    return ServedApp(app, link, settings, supervisor), service
