"""Puts a served app together around a worker that has just been spawned, overlapping their slow imports."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from config.settings import Settings
from server.worker.process import WorkerProcess

if TYPE_CHECKING:
    from server.http.served_app import ServedApp
    from server.inference.service import Service
    from server.startup.model_set import ModelSet


def assemble(settings: Settings, worker: WorkerProcess, guarded: bool = True) -> tuple["ServedApp", "Service"]:
    """Blocks until the worker is ready. Without `guarded`, the host checks keys and origins and logs requests."""
    # Each import stands where it is first needed, so that the worker never waits for a later one.
    from server.startup.model_set import ModelSet, read_models

    models = read_models(settings, serving=True)
    start = models.fetch()
    worker.start(start)

    from server.api.app import build_app
    from server.http.served_app import ServedApp
    from server.inference.service import Service
    from server.worker.link import WorkerLink
    from server.worker.supervisor import Supervisor

    app = build_app(guarded)
    if isinstance(models, ModelSet):
        service, encoders = _generating_service(settings, models, worker), models.encoders
    else:
        main, encoders, link = next(iter(models)), models, WorkerLink(worker, worker.wait_until_ready())
        service = Service(settings, main.spec.vocab_size, main.tokenizer, None, None, link)
    app.state.service, link = service, service.link
    encoders.attach(app, service)
    supervisor = Supervisor(link, worker, replace(start, machine=link.ready.machine), settings.stall_timeout)
    return ServedApp(app, link, settings, supervisor), service


def _generating_service(settings: Settings, models: "ModelSet", worker: WorkerProcess) -> "Service":
    from server.inference.images.reader import Sight
    from server.inference.model_defaults import read_defaults
    from server.inference.service import Service
    from server.startup.vision import without_images
    from server.text.chat_template import load_chat_template
    from server.worker.link import WorkerLink

    spec, path, tokenizer, tower = models.target.spec, models.target.files.path, models.tokenizer, models.tower
    sampling = settings.override_generation_config, settings.generation_config == "auto"
    defaults = read_defaults(path, tokenizer.end_ids, spec.vocab_size, *sampling)
    placeholder = "" if isinstance(tower, str) else tower.placeholder(tokenizer.piece)
    template = load_chat_template(tokenizer, settings.chat_template, defaults.eos_ids, spec.family, placeholder)
    link = WorkerLink(worker, worker.wait_until_ready())
    if link.ready.blind_because:
        tower = without_images(settings.model_names[0], link.ready.blind_because)
    sight = Sight(None, None, tower) if isinstance(tower, str) else Sight(tower, spec.vision)
    adapters = [adapter.name for adapter in spec.adapters]
    defaults.log()
    return Service(settings, spec.vocab_size, tokenizer, template, defaults, link, sight, adapters, models.base_name)
