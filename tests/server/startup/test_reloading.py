"""Which files a load answers for, and what happens when they change during it. The test plays the worker."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from structlog.testing import capture_logs

from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from engine.messages import Ready
from server.http.scope import OWN_CALL, OwnCall
from server.startup import assembly, model_set, reloading
from server.startup.assembly import assemble, assemble_at_start
from server.startup.reloading import ReloadingApp
from tests.e2e.tiny_model import write_tiny_model
from tests.engine.adapters import save_adapter
from tests.engine.gguf_files import gguf_model
from tests.engine.harness import load_oracle
from tests.server.scripted import CACHE, STATS
from tests.server.startup.encoder_models import save_model
from tests.server.worker.played_workers import Request, Worker, settle, until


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
    for module in "server.startup.assembly", "server.startup.reloading", "server.worker.supervisor":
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
    app, _ = assemble(Settings(model=str(gguf), lora_modules=f"tuned={tmp_path}/adapter", **others), worker)
    (tmp_path / "unrelated.gguf").touch()
    assert app.files.changed() == []
    read = [*tmp_path.glob("model-*.gguf"), draft, *tmp_path.glob("adapter/adapter_*")]
    read += [tmp_path / "encoder" / name for name in ("model.safetensors", "tokenizer.json", "2_Dense/config.json")]
    for path in read:
        append_to(path)
    assert app.files.changed() == sorted(read)


def test_a_config_that_changes_once_the_front_end_has_read_it_is_not_served(tmp_path, worker, monkeypatch):
    def read_and_then_change(*arguments, read=model_set.read_spec, **options):
        spec = read(*arguments, **options)
        append_to(tmp_path / "config.json")
        return spec

    monkeypatch.setattr(model_set, "read_spec", read_and_then_change)
    with pytest.raises(FilesChangedError, match=r"config\.json"):
        assemble(Settings(model=str(write_tiny_model(tmp_path))), worker)


def test_a_server_whose_files_change_while_it_starts_loads_them_again(gguf):
    with capture_logs() as events:
        app, _ = assemble_at_start(Settings(model=str(gguf)), first := Loader(lambda: append_to(gguf)))
    assert app.worker is not first and app.files.changed() == []
    assert [event["files"] for event in events if event["event"] == "model_files_changed"] == [[str(gguf)]]


def test_a_paused_request_resumes_only_with_the_same_files(gguf, worker):
    async def test():
        app, _ = assemble(Settings(model=str(gguf)), worker)
        await app.start()
        request = Request(app.link, [5])
        await app.suspend()
        await app.resume()
        await settle()
        assert [message.prompt for message in app.worker.heard()] == [[5]] and app.link.restarts == 0
        await app.suspend()
        append_to(gguf)
        with pytest.raises(FilesChangedError):
            await app.resume()
        assert request.error.code == "model_files_changed" and app.files_changed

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

        async def as_stored_work(scope, receive, send):
            await app(scope | {OWN_CALL: OwnCall("")}, receive, send)

        async def post(through, path):
            async with httpx.AsyncClient(transport=httpx.ASGITransport(through), base_url="http://localhost") as http:
                return await http.post(path, json={"prompt": "the"})

        monkeypatch.setattr(reloading, "settled", settled)
        app = ReloadingApp(*assemble(Settings(model=str(gguf), max_waiting_requests=1), worker))
        await app.start()
        append_to(gguf)
        worker.kill()
        await until(lambda: app.current.files_changed)
        stored = await post(as_stored_work, "/v1/completions")
        waiting = asyncio.create_task(post(app, "/tokenize"))
        await until(lambda: app._waiting)
        for refused in stored, await post(app, "/v1/completions"):
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "model_files_changed")
        saved.set()
        assert (await waiting).status_code == 200 and not app.current.files_changed
        await app.drain()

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
        app = ReloadingApp(*assemble(Settings(model=str(gguf)), worker))
        await app.start()
        handle = SimpleNamespace(add=SimpleNamespace(remote=add), latest=SimpleNamespace(remote=latest))
        first, following = app.current, asyncio.create_task(loads.follow_loads(app, handle, "this node"))
        await until(lambda: len(looks) > 1)
        append_to(gguf)
        looks.clear()
        await until(lambda: len(looks) > 2)
        assert not first.files_changed
        record.add("another node", first.files.now())
        await until(lambda: record.latest("this node")[0] == 3)
        assert first.files_changed and app.current.files.changed() == []
        following.cancel()
        await app.drain()

    with capture_logs() as events:
        asyncio.run(asyncio.wait_for(test(), 120))
    assert [event["event"] for event in events if event["log_level"] != "info"] == ["model_files_changed"]
