"""Which files a load answers for, and what happens when they change during it. The test plays the worker."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from structlog.testing import capture_logs

from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from engine.messages import Ready
from server.api.app import App
from server.api.completions.body import CompletionBody
from server.api.completions.routes import COMPLETIONS
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.response_store import ResponseStores
from server.registry import loader
from server.registry.registry import ModelRegistry
from server.startup import assembly, model_set
from server.startup.assembly import assemble, assemble_at_start
from tests.e2e.tiny_model import write_tiny_model
from tests.engine.adapters import save_adapter
from tests.engine.gguf_files import gguf_model
from tests.engine.harness import load_oracle
from tests.server.scripted import CACHE, STATS
from tests.server.startup.encoder_models import save_model
from tests.server.worker.played_workers import Request, Worker, settle, until

STORES = ResponseStores(0)


class Loader(Worker):
    loading_seconds = loading_bytes = 0

    def __init__(self, meanwhile=lambda: None):
        super().__init__()
        self._meanwhile = meanwhile

    def wait_until_ready(self):
        self._meanwhile()
        return Ready(64, CACHE, STATS)


def append_to(path):
    with path.open("ab") as file:
        file.write(b" ")


@pytest.fixture(autouse=True)
def played_workers(monkeypatch):
    workers = []

    def spawn():
        workers.append(Loader())
        return workers[-1]

    monkeypatch.setattr(assembly, "_QUIET_SECONDS", 0)
    for module in "server.startup.assembly", "server.registry.registered_model", "server.worker.supervisor":
        monkeypatch.setattr(f"{module}.WorkerProcess", spawn)
    yield
    for worker in workers:
        worker.end()


@pytest.fixture
def worker():
    yield (worker := Loader())
    worker.end()


@pytest.fixture
def gguf(tmp_path):
    return gguf_model(tmp_path / "model.gguf")[0]


def test_a_load_answers_for_every_model_that_it_serves(tmp_path, worker):
    gguf = gguf_model(tmp_path / "model.gguf", shard_tensors=9)[0]
    draft = gguf_model(tmp_path / "draft.gguf")[0]
    save_adapter(load_oracle(tmp_path / "model.source"), tmp_path / "adapter")
    save_model(tmp_path / "encoder")
    others = {"speculative": str(draft), "embedding_model": str(tmp_path / "encoder")}
    loaded = assemble(Settings(model=str(gguf), lora_modules=f"tuned={tmp_path}/adapter", **others), worker, STORES)
    (tmp_path / "unrelated.gguf").touch()
    assert loaded.files.changed() == []
    read = [*tmp_path.glob("model-*.gguf"), draft, *tmp_path.glob("adapter/adapter_*")]
    read += [tmp_path / "encoder" / name for name in ("model.safetensors", "tokenizer.json", "2_Dense/config.json")]
    for path in read:
        append_to(path)
    assert loaded.files.changed() == sorted(read)


def test_a_config_that_changes_once_the_front_end_has_read_it_is_not_served(tmp_path, worker, monkeypatch):
    def read_and_then_change(*arguments, read=model_set.read_spec, **options):
        spec = read(*arguments, **options)
        append_to(tmp_path / "config.json")
        return spec

    monkeypatch.setattr(model_set, "read_spec", read_and_then_change)
    with pytest.raises(FilesChangedError, match=r"config\.json"):
        assemble(Settings(model=str(write_tiny_model(tmp_path))), worker, STORES)


def test_a_server_whose_files_change_while_it_starts_loads_them_again(gguf):
    with capture_logs() as events:
        loaded = assemble_at_start(Settings(model=str(gguf)), first := Loader(lambda: append_to(gguf)), STORES)
    assert loaded.worker is not first and loaded.files.changed() == []
    assert [event["files"] for event in events if event["event"] == "model_files_changed"] == [[str(gguf)]]


def test_a_paused_request_resumes_only_with_the_same_files(gguf, worker):
    async def test():
        loaded = assemble(Settings(model=str(gguf)), worker, STORES)
        await loaded.start()
        request = Request(loaded.link, [5])
        await loaded.suspend()
        await loaded.resume()
        await settle()
        assert [message.prompt for message in loaded.worker.heard()] == [[5]] and loaded.link.restarts == 0
        await loaded.suspend()
        append_to(gguf)
        with pytest.raises(FilesChangedError):
            await loaded.resume()
        assert request.error.code == "model_files_changed" and loaded.files_changed

    asyncio.run(asyncio.wait_for(test(), 120))


def test_a_save_that_pauses_between_two_shards_is_waited_for(tmp_path):
    async def test():
        first, second = (tmp_path / f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
        for path in first, second, tmp_path / "config.json":
            path.touch()
        earlier = FileStamps.of(tmp_path)
        append_to(first)
        waiting = asyncio.create_task(assembly.settled(earlier))
        assert (await asyncio.wait([waiting], timeout=0.2))[1] == {waiting}
        append_to(second)
        assert (await waiting).differences(earlier) == [first, second]

    asyncio.run(test())


def test_during_a_reload_callers_wait_within_the_limit_and_stored_work_gets_503(gguf, worker, monkeypatch):
    async def test():
        saved = asyncio.Event()

        async def settled(files):
            await saved.wait()
            return files.now()

        async def post(path):
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
                return await http.post(path, json={"prompt": "the"})

        monkeypatch.setattr(loader, "settled", settled)
        settings = Settings(model=str(gguf), max_waiting_requests=1)
        models = ModelRegistry.of_one(assemble(settings, worker, STORES))
        app = App(settings, models)
        await models.start()
        append_to(gguf)
        worker.kill()
        await until(lambda: models.resident.files_changed)
        with pytest.raises(ApiError) as stored:
            async with models.respond(COMPLETIONS, CompletionBody(prompt="the"), ApiCaller("id", kind="batch")):
                pass
        assert (stored.value.status, stored.value.code) == (503, "model_files_changed")
        waiting = asyncio.create_task(post("/tokenize"))
        await until(lambda: models.models[0].queued)
        refused = await post("/v1/completions")
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "model_files_changed")
        saved.set()
        assert (await waiting).status_code == 200 and not models.resident.files_changed
        await models.close()

    asyncio.run(asyncio.wait_for(test(), 120))


def test_a_replica_keeps_its_files_until_another_has_loaded_the_new_ones(gguf, worker, monkeypatch):
    loads = pytest.importorskip("server.replicas.loads")
    monkeypatch.setattr(loads, "_LOOK_SECONDS", 0)
    record, looks = loads.LoadRecord(), []

    async def add(*arguments):
        record.add(*arguments)

    async def latest(node):
        looks.append(node)
        return record.latest(node)

    async def test():
        models = ModelRegistry.of_one(assemble(Settings(model=str(gguf)), worker, STORES))
        await models.start()
        handle = SimpleNamespace(add=SimpleNamespace(remote=add), latest=SimpleNamespace(remote=latest))
        first, following = models.resident, asyncio.create_task(loads.follow_loads(models, handle, "this node"))
        await until(lambda: len(looks) > 1)
        append_to(gguf)
        looks.clear()
        await until(lambda: len(looks) > 2)
        assert not first.files_changed
        record.add("another node", first.files.now())
        await until(lambda: record.latest("this node")[0] == 3)
        assert first.files_changed and models.resident.files.changed() == []
        following.cancel()
        await models.close()

    with capture_logs() as events:
        asyncio.run(asyncio.wait_for(test(), 120))
    assert [event["event"] for event in events if event["log_level"] != "info"] == ["model_files_changed"]
