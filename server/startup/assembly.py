"""Puts a served app together around a worker that has just been spawned, overlapping their slow imports."""

import asyncio
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from config.errors import StartupError
from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from engine.messages import Start
from server.background import beside
from server.worker.process import WorkerProcess
from server.worker.supervisor import Supervisor, warn_of_changed_files

if TYPE_CHECKING:
    from server.http.served_app import ServedApp
    from server.inference.service import Service
    from server.startup.encoders.encoder_set import EncoderSet
    from server.startup.model_set import ModelSet

_IMPORT_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60, 10 << 20  # by which a worker that never finishes loading is told
_QUIET_SECONDS = 2  # without a write, after which files count as saved. Some file systems keep times no finer.
_MIXED_SECONDS = 60  # for the rest of a set of shards to follow


def assemble_at_start(settings: Settings, worker: WorkerProcess) -> tuple["ServedApp", "Service"]:
    """Blocks until a worker is ready: this one, or another if the model's files change while it loads them."""
    while True:
        try:
            return assemble(settings, worker)
        except FilesChangedError as error:
            worker.end()
            warn_of_changed_files(error)
            asyncio.run(settled(error.files))
            worker = WorkerProcess()
        except BaseException:
            worker.end()
            raise


async def assemble_beside(settings: Settings, worker: WorkerProcess) -> tuple["ServedApp", "Service"]:
    """Assembles in a thread, while the server runs. Raises StartupError if the worker takes far too long."""
    assembled = beside(lambda: assemble(settings, worker))
    try:
        while not (await asyncio.wait([assembled], timeout=1))[0]:
            patience = settings.stall_timeout + _IMPORT_SECONDS + worker.loading_bytes / _SLOWEST_BYTES_PER_SECOND
            if worker.loading_seconds > patience:
                raise StartupError(f"The worker process had not loaded the model after {patience:.0f} seconds.")
    finally:
        assembled.cancel()
    return assembled.result()


async def settled(earlier: FileStamps) -> FileStamps:
    """Waits until the files seem to have been saved in full, and gives the stamps that they then have.

    Old and new shards would load together without complaint, so such a mixture has to last much longer.
    """
    files, since = await beside(earlier.now), time.monotonic()
    while True:
        await asyncio.sleep(_QUIET_SECONDS)
        if (latest := await beside(files.now)) != files:
            files, since = latest, time.monotonic()
        elif not files.mixes_shards_with(earlier) or time.monotonic() > since + _MIXED_SECONDS:
            return files


def assemble(settings: Settings, worker: WorkerProcess) -> tuple["ServedApp", "Service"]:
    """Blocks until the worker is ready. The app's host checks keys and origins, and logs requests.

    Raises FilesChangedError unless both processes have read the same files.
    """
    # Each import stands where it is first needed, so that the worker never waits for a later one.
    from server.startup.model_set import read_models

    models = read_models(settings, serving=True)
    start = models.fetch()
    files = models.stamps()
    worker.start(start, files.bytes)
    try:
        return _served_app(settings, models, worker, start, files)
    finally:
        files.check()  # which also explains a failure better than its own words


def _served_app(
    settings: Settings,
    models: "ModelSet | EncoderSet",
    worker: WorkerProcess,
    start: Start,
    files: FileStamps,
) -> tuple["ServedApp", "Service"]:
    from server.api.app import build_app
    from server.http.served_app import ServedApp
    from server.inference.service import Service
    from server.startup.model_set import ModelSet
    from server.worker.link import WorkerLink

    app = build_app(guarded=False)
    if isinstance(models, ModelSet):
        service, encoders = _generating_service(settings, models, worker), models.encoders
    else:
        main, encoders, link = next(iter(models)), models, WorkerLink(worker, worker.wait_until_ready())
        service = Service(settings, main.spec.vocab_size, main.tokenizer, None, None, link)
    app.state.service, link = service, service.link
    encoders.attach(app, service)
    supervisor = Supervisor(link, worker, replace(start, machine=link.ready.machine), settings.stall_timeout, files)
    return ServedApp(app, link, settings, supervisor), service


def _generating_service(settings: Settings, models: "ModelSet", worker: WorkerProcess) -> "Service":
    from server.inference.images.reader import Sight
    from server.inference.model_defaults import read_defaults
    from server.inference.service import Service
    from server.startup.vision import without_images
    from server.text.chat_template import load_chat_template
    from server.worker.link import WorkerLink

    spec, path = models.target.spec, models.target.files.path
    tokenizer = models.tokenizer
    images = models.images
    sampling = settings.override_generation_config, settings.generation_config == "auto"
    defaults = read_defaults(path, tokenizer.end_ids, spec.vocab_size, *sampling)
    placeholder = images.tower.placeholder(tokenizer.piece) if images.tower else ""
    template = load_chat_template(tokenizer, settings.chat_template, defaults.eos_ids, spec.family, placeholder)
    link = WorkerLink(worker, worker.wait_until_ready())
    if link.ready.tower_failure:
        images = without_images(settings.model_names[0], link.ready.tower_failure)
    sight = Sight(images.tower, images.spec, images.refusal or "")
    adapters = [adapter.name for adapter in spec.adapters]
    defaults.log()
    return Service(settings, spec.vocab_size, tokenizer, template, defaults, link, sight, adapters, models.base_name)
