"""The real HTTP server in a thread, with a worker that says what the test tells it to."""

import contextlib
import queue
import socket
import threading
from types import SimpleNamespace

import httpx
import msgspec

from config.settings import Settings
from engine.messages import Failure, FromWorker, Output, Ready, Stats, Step, Submit, ToWorker
from engine.sampling import Logprob
from engine.wire import Unframer, frame
from server.api.app import App
from server.http.http_server import HttpServer
from server.inference.loaded_model import LoadedModel
from server.inference.model_defaults import API_DEFAULTS, ModelDefaults
from server.inference.response_store import ResponseStores
from server.inference.service import Service
from server.registry.registry import ModelRegistry
from server.store.records import open_records
from server.store.responses import DiskStores
from server.text.chat_template import load_chat_template
from server.worker.link import WorkerLink
from tests.e2e.live import PATIENCE, LiveServer

STATS = msgspec.convert(dict.fromkeys(Stats.__struct_fields__, 0) | {"attention_launches": {}}, Stats)
CACHE = {"blocks": 64, "block_tokens": 32, "slab_blocks": 32, "block_bytes": 1, "state_bytes": 0}
TEMPLATE = (
    "{% for tool in tools or [] %}TOOL {{ tool.function.name }} {{ tool.function.description }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class ScriptedServer(LiveServer):
    def __init__(self, tokenizer, source=TEMPLATE, ends=(), family="", **settings):
        super().__init__("scripted")
        self.prompts = []  # as text, in the order that the worker got them
        self.seeds = []  # in the same order
        self._tokenizer, self._ends = tokenizer, ends
        self._template = load_chat_template(tokenizer, source, ends, family)
        self._settings = Settings(model=self.model, **settings)
        self._script = queue.SimpleQueue()

    def will_say(self, text, finish="stop"):
        """Queues the reply to one request. A finish of None fails the request after the text; "never" hangs."""
        self._script.put((text, finish))

    def __enter__(self):
        ours, theirs = map(self._cleanup.enter_context, socket.socketpair())
        link = WorkerLink(SimpleNamespace(socket=ours, unframer=Unframer(FromWorker)), Ready(2048, CACHE, STATS))
        self.records = self._cleanup.enter_context(open_records(self._settings))
        app, ready = self._app(link), threading.Event()
        listener = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = HttpServer(app, app.front_end, ready.set)
        for work, argument in [(self._work, theirs), (server.run, [listener])]:
            thread = threading.Thread(target=work, args=[argument], daemon=True)
            thread.start()
            self._cleanup.callback(thread.join, PATIENCE)
        self.signal = lambda: server.handle_exit(0, None)
        self._cleanup.callback(self.signal)
        assert ready.wait(PATIENCE)
        self.http = self._cleanup.enter_context(httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False))
        return self

    def _app(self, link):
        settings, tokenizer = self._settings, self._tokenizer
        defaults = ModelDefaults(API_DEFAULTS, None, {}, frozenset({tokenizer.eos_id, *self._ends}))
        service = Service(settings, tokenizer.size, tokenizer, self._template, defaults, link)
        responses = (
            DiskStores(settings, self.records) if self.records else ResponseStores(settings.response_store_bytes)
        )
        return App(settings, ModelRegistry.of_one(LoadedModel(service, responses)), self.records)

    def _work(self, link):
        unframer = Unframer(ToWorker)
        with contextlib.suppress(ConnectionError):
            while data := link.recv(1 << 16):
                for message in unframer.feed(data):
                    if isinstance(message, Submit):
                        link.sendall(frame(self._answer(message)))

    def _answer(self, submit):
        self.seeds.append(submit.sampling.seed)
        self.prompts.append(self._tokenizer.backend.decode(submit.prompt, skip_special_tokens=False))
        text, finish = ("", None) if self._script.empty() else self._script.get()
        tokens, scored = self._tokenizer.encode(text, False), submit.sampling.logprobs is not None
        outputs = [Output(submit.request, 0, [each], None, [Logprob.of(-1, [(each, -1)])] * scored) for each in tokens]
        if finish == "never":
            return Step(outputs, [], STATS)
        if finish is None:
            return Step(outputs, [Failure(submit.request, "Out of memory.")], STATS)
        return Step([*outputs, Output(submit.request, 0, [], finish)], [], STATS)
