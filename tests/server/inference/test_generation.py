"""The real app over a real socket, with the test playing the worker, for outputs that no model gives on demand."""

import asyncio
import json
import socket
from types import SimpleNamespace

import httpx
import msgspec
import pytest

from config.settings import Settings
from engine.messages import Abort, Failure, FromWorker, Output, Ready, Stats, Step, Submit, ToWorker
from engine.sampling import Logprob
from engine.wire import Unframer, frame
from server.api.app import App
from server.inference.loaded_model import LoadedModel
from server.inference.model_defaults import API_DEFAULTS, ModelDefaults
from server.inference.response_store import ResponseStores
from server.inference.service import Service
from server.registry.registry import ModelRegistry
from server.worker.link import WorkerLink

STATS = msgspec.convert(dict.fromkeys(Stats.__struct_fields__, 0) | {"attention_launches": {}}, Stats)


@pytest.fixture
def exchange(byte_level):
    """Posts a completion, answers its Submit with the given outputs, and gives the reply and what the worker heard."""

    async def run(body, outputs, failures, delay, settings):
        ours, theirs = socket.socketpair()
        link = WorkerLink(SimpleNamespace(socket=ours, unframer=Unframer(FromWorker)), Ready(64, {}, STATS))
        await link.connect()
        defaults = ModelDefaults(API_DEFAULTS, None, {}, frozenset({2}))
        service = Service(Settings(**settings), byte_level.size, byte_level, None, defaults, link)
        app = App(service.settings, ModelRegistry.of_one(LoadedModel(service, ResponseStores(0))))
        reader, writer = await asyncio.open_unix_connection(sock=theirs)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
            reply = asyncio.create_task(client.post("/v1/completions", json={"prompt": [5, 6]} | body))
            heard = await reader.read(1)
            await asyncio.sleep(delay)
            writer.write(frame(Step(outputs, failures, STATS)))
            response = await reply
        link.close("The test is over.")
        heard += await reader.read()
        writer.close()
        return response, Unframer(ToWorker).feed(heard)

    def exchange(body, outputs, failures=(), delay=0, **settings):
        return asyncio.run(asyncio.wait_for(run(body, outputs, list(failures), delay, settings), 60))

    return exchange


def chunks(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def scored(choice, tokens, finish=None):
    return Output(0, choice, tokens, finish, [Logprob(-1.0 - place) for place in range(len(tokens))])


def test_a_stop_string_inside_a_run_of_tokens_cuts_text_logprobs_and_usage_there(exchange, byte_level):
    run = byte_level.encode(" one two three four five", add_special_tokens=False)
    outputs = [scored(0, run), scored(1, run[:1]), scored(0, run), scored(1, [2], "stop")]
    response, heard = exchange({"stop": "o thr", "logprobs": 0, "n": 2}, outputs)
    cut, other = response.json()["choices"]
    assert (cut["text"], cut["finish_reason"]) == (" one tw", "stop")
    assert cut["logprobs"]["tokens"] == [" one", " two", " three"]
    assert cut["logprobs"]["token_logprobs"] == [-1.0, -2.0, -3.0]
    assert cut["logprobs"]["text_offset"] == [0, 4, 8]
    assert (other["text"], other["logprobs"]["tokens"]) == (" one", [" one", "<|im_end|>"])
    assert response.json()["usage"]["completion_tokens"] == 5
    assert heard[1:] == [Abort(0, 0)]


def test_a_stop_string_in_the_last_run_outranks_length_and_a_held_tail_is_released(exchange, byte_level):
    run = byte_level.encode(" one two", add_special_tokens=False)
    outputs = [Output(0, 0, run, "length"), Output(0, 1, run[:1], "length")]
    response, _ = exchange({"stop": "e t", "n": 2}, outputs)
    ends = [(choice["text"], choice["finish_reason"]) for choice in response.json()["choices"]]
    assert ends == [(" on", "stop"), (" one", "length")]


def test_a_failure_in_mid_stream_follows_the_text_so_far_and_gives_no_finish_reason(exchange, byte_level):
    outputs = [Output(0, 0, byte_level.encode(" one", add_special_tokens=False))]
    response, _ = exchange({"stream": True}, outputs, [Failure(0, "Out of memory.")])
    text, error = chunks(response)
    assert (text["choices"][0]["text"], text["choices"][0]["finish_reason"]) == (" one", None)
    assert (error["error"]["message"], error["error"]["type"]) == ("Out of memory.", "server_error")


def test_a_failure_of_one_prompt_fails_the_reply_and_stops_the_others(exchange):
    response, heard = exchange({"prompt": [[5], [6]]}, [], [Failure(0, "Out of memory.")])
    assert (response.status_code, response.json()["error"]["message"]) == (500, "Out of memory.")
    assert Abort(1) in heard


@pytest.mark.parametrize(("interval", "expected"), [(0.01, True), (0, False)])
def test_a_silent_stream_gets_comments_unless_they_are_turned_off(exchange, interval, expected):
    response, _ = exchange({"stream": True}, [Output(0, 0, [2], "stop")], delay=0.1, sse_keep_alive=interval)
    assert response.text.startswith(": keep-alive\n\n") == expected
    assert chunks(response)[-1]["choices"][0]["finish_reason"] == "stop"


def test_an_infinite_logprob_is_still_a_number(exchange):
    response, _ = exchange({"logprobs": 0}, [Output(0, 0, [9], "length", [Logprob(float("-inf"))])])
    assert response.json()["choices"][0]["logprobs"]["token_logprobs"] == [-9999.0]


def test_the_worker_gets_only_values_that_it_can_use(exchange):
    body = {"max_tokens": 10**30, "seed": -2, "top_k": 10**30, "temperature": 1e-300, "top_p": 0}
    _, [submit] = exchange(body, [Output(0, 0, [2], "stop")])
    sampling = submit.sampling
    assert (sampling.max_tokens, sampling.seed, sampling.top_k, sampling.temperature) == (62, 2**64 - 2, 0, 0)


def test_each_unseeded_prompt_gets_a_seed_of_its_own(exchange):
    _, heard = exchange({"prompt": [[5], [5]]}, [Output(0, 0, [2], "stop"), Output(1, 0, [2], "stop")])
    assert len({message.sampling.seed for message in heard if isinstance(message, Submit)}) == 2
