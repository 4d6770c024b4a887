"""A reply read as typed events, with no HTTP around it."""

import asyncio
from contextlib import aclosing

from engine.messages import Output
from server.api.chat.writer import ChatChunk, ChatWriter
from server.api.completions.writer import TextWriter
from server.errors import ApiError, ErrorReply
from server.inference.reply import EndOfStream, GenerationReply
from tests.server.fronts import front, parsed


def groups_of(happen, **body):
    """A stream's reply and its groups of events, where `happen` acts on the generation once the stream has begun."""
    generation = front("hermes").prepare(**body)
    writer = (TextWriter if "prompt" in body else ChatWriter)(generation, parsed(body))
    reply = GenerationReply(generation, writer, True, {})

    async def read():
        async with aclosing(reply.events()) as groups:
            assert await anext(groups) == []
            happen(generation)
            return [group async for group in groups if group]

    return reply, asyncio.run(read())


def test_an_error_comes_after_the_earlier_chunks_as_the_protocols_own_event():
    def break_off(generation):
        generation.on_output(Output(0, 0, generation.tokenizer.encode("hi", False), None))
        generation.fail(ApiError(503, "The worker has gone."))

    reply, [chunks, last] = groups_of(break_off)
    assert [(type(chunk), chunk.choices[0].delta.content) for chunk in chunks] == [(ChatChunk, ""), (ChatChunk, "hi")]
    assert [type(event) for event in last] == [ErrorReply, EndOfStream]
    assert reply.error.status == 503


def test_choices_that_each_echo_their_prompt_are_never_held_together():
    def finish_all(generation):
        for choice in range(3):
            generation.on_output(Output(0, choice, [], "stop"))

    _, groups = groups_of(finish_all, prompt="abc", echo=True, n=3)
    assert [[chunk.choices[0].text for chunk in group] for group in groups[:-1]] == [["abc"]] * 3
    assert groups[-1] == [EndOfStream()]
