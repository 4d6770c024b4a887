"""Responses over a WebSocket. Each message becomes a streamed POST, and so meets the same checks and limits."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from config.settings import Settings
from server.errors import ApiError
from server.http.body_memory import FULL_BODIES
from server.http.connection_limit import CROWDED
from server.http.error_reply import error_reply, openai_error
from server.http.reply import encode_json
from server.http.scope import CONTINUED, TENANT
from server.http.socket_connection import CONNECTION, SocketConnection
from server.http.socket_history import SocketHistory
from server.inference.response_store import ResponseStores

_PATH = "/v1/responses"
_HANDSHAKE = "octavo.handshake"
_MOST_WAITING = 8  # messages behind the one that is being answered
_QUEUE_FULL = ApiError(
    429, f"This WebSocket had {_MOST_WAITING} requests waiting already, so this one was dropped.", code="queue_full"
)
_REFUSAL_BYTES = 256  # what one that waits for its turn counts as, so that they cannot pile up without limit
_DROPPED_HEADERS = (b"content-length", b"content-encoding", b"x-request-id")


def admit_sockets(app: ASGIApp) -> ASGIApp:
    """Stands behind the guards, and answers a handshake that has passed them."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        reply = app
        if scope.get(_HANDSHAKE):
            refusal = ApiError(404, f"Only {_PATH} takes a WebSocket.")
            reply = Response(status_code=101) if scope["path"] == _PATH else error_reply(scope, refusal)
        await reply(scope, receive, send)

    return answer


class ResponsesSockets:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._patience = app, settings.slow_client_timeout
        self._histories = ResponseStores(FULL_BODIES * settings.max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            await self._app(scope, receive, send)
            return
        await receive()
        plain = scope | {"type": "http", "scheme": "http", "extensions": {}}  # type: ignore[operator]
        handshake, said = plain | {"method": "GET", _HANDSHAKE: True}, list[Message]()

        async def keep(message: Message) -> None:
            said.append(message)

        await self._app(handshake, receive, keep)
        if said[0]["status"] != 101:
            for message in said:
                await send({**message, "type": f"websocket.{message['type']}"})
            return
        tenant = str(handshake.get(TENANT, ""))
        scope["state"][CONNECTION].admit(tenant)
        await send({"type": "websocket.accept", "headers": said[0]["headers"]})
        headers = [header for header in scope["headers"] if header[0] not in _DROPPED_HEADERS]
        with contextlib.closing(SocketHistory(self._histories.of(tenant))) as history:
            post = plain | {"method": "POST", "headers": headers}
            await _Socket(self._app, post, send, history, self._patience).run(receive)


@dataclass(frozen=True)
class _Message:
    stream_id: bytes  # as JSON, or empty
    data: bytes | None  # None if it came when too many were waiting

    @property
    def size(self) -> int:
        return _REFUSAL_BYTES + len(self.stream_id) if self.data is None else len(self.data)


class _Labelled(msgspec.Struct):
    stream_id: msgspec.Raw = msgspec.Raw(b"")


class _Socket:
    """Answers its messages one at a time, in order."""

    def __init__(self, app: ASGIApp, post: Scope, send: Send, history: SocketHistory, patience: float) -> None:
        self._app, self._post, self._send, self._history, self._patience = app, post, send, history, patience
        self._connection: SocketConnection = post["state"][CONNECTION]
        self._waiting = asyncio.Queue[_Message | None]()
        self._unanswered: list[_Message] = []  # of those accepted: the running one, and those behind it
        self._gone = asyncio.Event()

    async def run(self, receive: Receive) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen(receive))
            while (message := await self._waiting.get()) is not None and not self._gone.is_set():
                self._connection.add_waiting(-message.size)
                if message.data is None:
                    await self._refuse(_QUEUE_FULL, message.stream_id)
                else:
                    # A body's memory counts until its task ends.
                    await tasks.create_task(self._answer(message.data, message.stream_id))
                    self._unanswered.remove(message)

    async def _listen(self, receive: Receive) -> None:
        while (received := await receive())["type"] == "websocket.receive":
            data = received.get("bytes") or received.get("text", "").encode()
            stream_id = _stream_id_of(data)
            if len(self._unanswered) <= _MOST_WAITING:
                self._unanswered.append(message := _Message(stream_id, data))
                self._queue(message)
            elif any(each.stream_id == stream_id for each in self._unanswered):
                self._queue(_Message(stream_id, None))  # refused now, it would look like the end of an earlier one
            else:
                await self._refuse(_QUEUE_FULL, stream_id)
        self._gone.set()
        self._waiting.put_nowait(None)

    def _queue(self, message: _Message) -> None:
        self._waiting.put_nowait(message)
        self._connection.add_waiting(message.size)

    async def _answer(self, data: bytes, stream_id: bytes) -> None:
        try:
            fields = _fields_of(data)
            continued = self._history.extend(fields)
        except ApiError as error:
            await self._refuse(error, stream_id)
            return
        unsent, status, refusal = [encode_json(fields | {"stream": True})], 0, bytearray()

        async def receive() -> Message:
            if unsent:
                return {"type": "http.request", "body": unsent.pop()}
            await self._gone.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status != 200:
                refusal.extend(message.get("body", b""))
                return
            for line in message.get("body", b"").split(b"\n"):  # a body holds only whole events
                if line.startswith(b"data: {"):
                    self._history.notice(event := line.removeprefix(b"data: "))
                    await self._emit(event, stream_id)

        with self._connection.busy() as admitted:
            scope = {**self._post, CROWDED: not admitted} | ({CONTINUED: continued} if continued else {})
            await self._app(scope, receive, send)
        if continued:
            self._history.forget(continued)  # as specified, even where nothing has taken its place
        if status != 200:
            await self._emit_error(status, msgspec.json.decode(refusal), stream_id)

    async def _refuse(self, error: ApiError, stream_id: bytes) -> None:
        await self._emit_error(error.status, msgspec.to_builtins(openai_error(error)), stream_id)

    async def _emit_error(self, status: int, reply: dict[str, Any], stream_id: bytes) -> None:
        error = reply["error"] | {"code": reply["error"]["code"] or reply["error"]["type"]}
        status = 400 if error["code"] == "previous_response_not_found" else status
        await self._emit(encode_json({"type": "error", "status": status, "error": error}), stream_id)

    async def _emit(self, event: bytes, stream_id: bytes) -> None:
        if stream_id:
            event = b'%b,"stream_id":%b}' % (event[:-1], stream_id)
        try:
            async with asyncio.timeout(self._patience):
                await self._send({"type": "websocket.send", "text": event.decode()})
        except (OSError, RuntimeError):  # the client has left, has been closed on, or does not read
            self._gone.set()
            self._connection.shed()


def _stream_id_of(data: bytes) -> bytes:
    try:
        return bytes(msgspec.json.decode(data.decode("utf-8-sig"), type=_Labelled).stream_id)
    except (ValueError, RecursionError):  # the message gets that error in its turn
        return b""


def _fields_of(data: bytes) -> dict[str, Any]:
    """Each as unparsed JSON."""
    try:
        fields = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The message is not a JSON object: {error}.", code="invalid_json") from None
    if bytes(fields.pop("type", b"")) != b'"response.create"':
        raise ApiError(400, "This WebSocket takes only messages of the type 'response.create'.", "type")
    return fields
