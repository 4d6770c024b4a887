"""A reply on its way from a replica to a client, without Ray."""

import asyncio
import contextlib
from types import SimpleNamespace

from server.errors import ApiError
from server.http.reply import ReplyResponse
from server.inference.api_caller import ApiCaller
from server.inference.journal import Journal
from server.replicas.answering import Outbox
from server.replicas.exchange import Progress


def outbox_after(progress):
    journal = Journal(progress.identity, [], was_accepted=False, was_seen=False, node="node", files=dict)
    return Outbox("replica", journal, progress)


def test_events_that_pile_up_go_in_bounded_pieces_and_in_order():
    async def events():
        yield []
        yield range(300)
        yield range(300, 600)

    async def run():
        outbox = outbox_after(Progress())
        await outbox.fill(SimpleNamespace(streams=True, events=events, error=None), bool)
        outbox.end(ApiCaller("id"), None)
        return [await outbox.take() for _ in range(3)]

    pieces = asyncio.run(run())
    assert [(len(piece.events), piece.is_last) for piece in pieces] == [(256, False), (256, False), (88, True)]
    assert [event for piece in pieces for event in piece.events] == list(range(600))
    assert all(piece.streams for piece in pieces)


def test_a_whole_reply_that_was_partly_sent_goes_on_at_the_next_byte():
    async def whole():
        for piece in b"012", b"345", b"678":
            yield piece

    async def run():
        outbox = outbox_after(Progress(json_bytes=4))
        await outbox.fill(SimpleNamespace(streams=False, whole=whole), bool)
        return await outbox.take()

    assert asyncio.run(run()).json == b"45678"


def test_a_long_whole_reply_that_breaks_off_is_left_unfinished_and_the_log_says_why():
    async def whole():
        yield b" " * (5 << 20)
        raise ApiError(503, "The replica that had this request was lost.")

    async def send(message):
        sent.append(message)

    caller, sent = ApiCaller("id"), []
    response = ReplyResponse(contextlib.nullcontext(SimpleNamespace(streams=False, whole=whole)), keep_alive=0)
    asyncio.run(response({"state": {"caller": caller}}, asyncio.Event().wait, send))
    assert sent[0]["status"] == 200 and sent[-1]["more_body"] and caller.log["status"] == 503
