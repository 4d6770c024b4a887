"""Slow preparation never keeps the event loop from its other work."""

import asyncio
import json
import sys
import threading

import pytest

from server.api.chat.body import ChatBody
from server.errors import ApiError
from server.http.body import parse_body
from server.http.body_memory import BodyMemory
from server.text import enforcement
from server.text.chat_template import ChatTemplate, load_chat_template
from server.text.conversation import Conversation, Message
from server.text.tokenizer import Tokenizer
from tests.e2e.live import PATIENCE
from tests.server.fronts import ASK, front


@pytest.mark.parametrize(
    ("owner", "step"), [(Tokenizer, "encode"), (ChatTemplate, "render"), (enforcement, "reply_grammar")]
)
def test_the_loop_runs_while_a_step_of_preparation_is_held(monkeypatch, owner, step):
    prepare, real = front("hermes")._service.prepare, getattr(owner, step)
    body = json.dumps({"messages": ASK, "response_format": {"type": "json_object"}}).encode()
    turns = []

    async def main():
        loop, loop_thread = asyncio.get_running_loop(), threading.current_thread()

        def held(*args, **kwargs):
            assert threading.current_thread() is not loop_thread
            turns.append(asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "ran"), loop).result(PATIENCE))
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, step, held)
        await prepare(parse_body(body, ChatBody, 128).to_request())

    asyncio.run(main())
    assert set(turns) == {"ran"}


@pytest.mark.parametrize("text", ["plain ", "<|im_end|> "], ids=["tokenizer", "twin"])
def test_tokenizing_lets_go_of_the_gil(byte_level, text):
    """With no forced switches, this thread can run before the other has ended only if that gives the GIL up."""
    template = load_chat_template(byte_level, None)
    rendered, done = template.render(Conversation([Message("user", text * 20_000)])), []

    def work():
        while not seen and len(done) < 50:
            done.append(template.encode(rendered))

    seen, interval, thread = [], sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(PATIENCE)
    try:
        thread.start()
        seen.append(len(done))
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert seen[0] < 50


def test_a_very_long_text_is_bounded_from_below_without_tokenizing_all_of_it(byte_level):
    assert 1000 < byte_level.fewest_tokens_in("1" * 2**21, 1000) < 2**21
    assert 2**15 < byte_level.fewest_tokens_in("1" * 2**21, 2**15) <= 2**16
    assert byte_level.fewest_tokens_in(" international" * 80_000, 80_000) <= 80_000


def test_one_keys_large_bodies_leave_room_for_anothers_and_end_with_their_requests():
    memory = BodyMemory()

    async def hold(owner, release):
        memory.hold(100, owner, 100)
        await release.wait()

    async def main():
        for _ in range(2):
            release = asyncio.Event()
            tasks = [asyncio.create_task(hold(owner, release)) for owner in "aaaaaaaaabb"]
            await asyncio.sleep(0)
            release.set()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            assert [isinstance(each, ApiError) for each in outcomes] == [False] * 8 + [True, False, True]

    asyncio.run(main())
