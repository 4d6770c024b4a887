"""Responses over a WebSocket. Each message is a streamed request of its own, under the same checks and limits."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from msgspec import Raw

from server.api.front_end import front_end_of
from server.api.responses.background import respond_or_queue
from server.api.responses.body import ResponsesBody
from server.api.responses.socket_history import SocketHistory
from server.errors import ApiError, openai_error
from server.http.body import parse_within_limits
from server.http.request_log import caller_of, new_request_id
from server.http.socket_connection import connection_of
from server.inference.api_caller import ApiCaller
from server.inference.reply import EndOfStream

router = APIRouter()

_PATH = "/v1/responses"
_MOST_WAITING = 8  # messages behind the one that is being answered
_QUEUE_FULL = ApiError(
    429, f"This WebSocket had {_MOST_WAITING} requests waiting already, so this one was dropped.", code="queue_full"
)
_REFUSAL_BYTES = 256  # what one that waits for its turn counts as, so that they cannot pile up without limit


@router.websocket(_PATH)
async def responses_socket(websocket: WebSocket) -> None:
    """Takes messages of the type `response.create`, and sends the events of each."""
    tenant = caller_of(websocket.scope).tenant
    connection_of(websocket.scope).admit(tenant)
    await websocket.accept()
    with contextlib.closing(SocketHistory(front_end_of(websocket).socket_histories.of(tenant))) as history:
        await _Session(websocket, tenant, history).run()


@router.websocket("/{path:path}")
async def other_socket(websocket: WebSocket) -> None:
    """Refuses a handshake on any other path, with the reason."""
    raise ApiError(404, f"Only {_PATH} takes a WebSocket.")


@dataclass(frozen=True)
class _Message:
    """A message that waits for its turn."""

    stream_id: bytes  # as JSON, or empty
    data: bytes | None  # None if it came when too many were waiting

    @property
    def size(self) -> int:
        return _REFUSAL_BYTES + len(self.stream_id) if self.data is None else len(self.data)


class _Labelled(msgspec.Struct):
    stream_id: Raw = Raw(b"")


class _Session:
    """Answers the messages of one WebSocket, one at a time and in order."""

    def __init__(self, websocket: WebSocket, tenant: str, history: SocketHistory) -> None:
        self._websocket = websocket
        self._tenant = tenant
        self._history = history
        self._front_end = front_end_of(websocket)
        self._connection = connection_of(websocket.scope)
        self._is_open_responses = "openresponses-version" in websocket.headers
        self._waiting = asyncio.Queue[_Message | None]()
        self._unanswered: list[_Message] = []  # of those accepted: the running one, and those behind it
        self._gone = asyncio.Event()

    async def run(self) -> None:
        """Returns when the client has gone."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while (message := await self._waiting.get()) is not None and not self._gone.is_set():
                self._connection.add_waiting(-message.size)
                if message.data is None:
                    await self._refuse(_QUEUE_FULL, message.stream_id)
                else:
                    # A body's memory counts until its task ends.
                    await tasks.create_task(self._answer(message.data, message.stream_id))
                    self._unanswered.remove(message)

    async def _listen(self) -> None:
        while (received := await self._websocket.receive())["type"] == "websocket.receive":
            data = received.get("bytes") or received.get("text", "").encode()
            stream_id = _stream_id_of(data)
            if len(self._unanswered) <= _MOST_WAITING:
                message = _Message(stream_id, data)
                self._unanswered.append(message)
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
        """Sends the events of one message, or its refusal."""
        continues = None
        try:
            fields = _fields_of(data)
            continues = self._history.extend(fields)
            caller = ApiCaller(new_request_id(), self._tenant, path=_PATH, left=self._gone)
            with self._front_end.request_log.recording(caller), self._connection.busy():
                await self._stream(msgspec.json.encode(fields | {"stream": True}), caller, continues, stream_id)
        except ApiError as error:
            await self._refuse(error, stream_id)
        if continues:
            self._history.forget(continues)  # as specified, even where nothing has taken its place

    async def _stream(self, raw: bytes, caller: ApiCaller, continues: str | None, stream_id: bytes) -> None:
        body = await parse_within_limits(raw, ResponsesBody, self._front_end.settings, caller.tenant)
        pending = respond_or_queue(self._front_end, body, raw, caller, self._is_open_responses, continues)
        async with pending as reply, contextlib.aclosing(reply.events()) as groups:
            async for events in groups:
                # Sending lets other tasks run only while the socket is full, so only then is the caller seen blocked.
                caller.is_blocked = True
                for event in events:
                    if not isinstance(event, EndOfStream):
                        self._history.notice(event)
                        await self._send(event, stream_id)
                caller.is_blocked = False

    async def _refuse(self, error: ApiError, stream_id: bytes) -> None:
        detail = openai_error(error).error
        detail.code = detail.code or detail.type
        status = 400 if error.code == "previous_response_not_found" else error.status
        await self._send({"type": "error", "status": status, "error": detail}, stream_id)

    async def _send(self, event: object, stream_id: bytes) -> None:
        """Sends an event, with the `stream_id` of its request if that has one."""
        text = msgspec.json.encode(event)
        if stream_id:
            text = b'%b,"stream_id":%b}' % (text.removesuffix(b"}"), stream_id)
        try:
            async with asyncio.timeout(self._front_end.settings.slow_client_timeout):
                await self._websocket.send_text(text.decode())
        except (WebSocketDisconnect, OSError, RuntimeError):  # the client has left, was closed on, or does not read
            self._gone.set()
            self._connection.shed()


def _stream_id_of(data: bytes) -> bytes:
    """The JSON of a message's `stream_id`, or nothing."""
    try:
        return bytes(msgspec.json.decode(data.decode("utf-8-sig"), type=_Labelled).stream_id)
    except (ValueError, RecursionError):  # the message gets that error in its turn
        return b""


def _fields_of(data: bytes) -> dict[str, Any]:
    """The fields of a `response.create` message apart from its type, each as unparsed JSON."""
    try:
        fields = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Raw])
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The message is not a JSON object: {error}.", code="invalid_json") from None
    if bytes(fields.pop("type", b"")) != b'"response.create"':
        raise ApiError(400, "This WebSocket takes only messages of the type 'response.create'.", "type")
    return fields
