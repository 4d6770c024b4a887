"""`octavo chat`: a conversation with a running server, at a terminal or through pipes."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import AsyncIterator
from typing import Any, TextIO

import uvloop

from server.commands.client import ClientError, Endpoint

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not be able to drive the terminal
_COMMAND = re.compile(r"/[a-z?]+")
_HELP = """/clear   starts the conversation over
/help    shows this
/exit    leaves, as /quit and Ctrl-D do
//word   sends /word to the model
Ctrl-C   stops a reply, and leaves that turn out of the conversation
"""


class _Chat(Endpoint):
    """A conversation with the first model that a server lists."""

    unreachable = "No server answers at {url} ({reason}). Start one with `octavo serve`, or give its --port or --url."

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args.url, args.api_key, patience=None)
        self._options = {"stream": True, "temperature": args.temperature, "max_tokens": args.max_tokens}
        self._system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        self.history: list[dict[str, str]] = []
        self.model = uvloop.run(self.first_model(advice=""))

    async def say(self, text: str) -> None:
        """Sends a message, and prints the reply as it comes. A turn that fails or is interrupted is forgotten."""
        turn = {"role": "user", "content": text}
        body = self._options | {"model": self.model, "messages": [*self._system, *self.history, turn]}
        reply = ""
        thinking = False
        finish = None
        try:
            async for choice in self._choices(body):
                delta = choice["delta"]
                finish = choice["finish_reason"]
                if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                    thinking = True
                    _write(sys.stderr, thought, dim=True)
                if content := delta.get("content"):
                    if thinking and not reply:
                        _write(sys.stderr, "\n")
                    reply += content
                    _write(sys.stdout, content)
        finally:
            if reply or finish:
                _write(sys.stdout, "\n")
        if finish is None:
            raise ClientError(f"The server at {self.url} closed the connection before the reply was complete.")
        if finish == "length":
            _write(sys.stderr, "[The reply was cut off at the token limit.]\n", dim=True)
        self.history += [turn, {"role": "assistant", "content": reply}]

    async def _choices(self, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """Sends a chat request, and yields the choices of each streamed chunk."""
        rest = b""
        try:
            async with self.open("POST", "/v1/chat/completions", json.dumps(body).encode()) as stream:
                async for data in stream:
                    *lines, rest = (rest + data).split(b"\n")  # httpx's lines would also end at a U+2028 in the text
                    for line in lines:
                        if not line.startswith(b"data: {"):
                            continue
                        chunk = json.loads(line.removeprefix(b"data: "))
                        if "error" in chunk:
                            raise ClientError(chunk["error"]["message"])
                        for choice in chunk["choices"]:
                            yield choice
        except (ValueError, LookupError, TypeError) as error:
            raise ClientError(f"Cannot talk to a server at {self.url}: {error!r}") from None


def run_chat(args: argparse.Namespace) -> int:
    """Sends one message, converses at a terminal, or answers each line of the input. Returns the exit status."""
    try:
        chat = _Chat(args)
        if args.quick is not None:
            uvloop.run(chat.say(sys.stdin.read() if args.quick == "-" else args.quick))
        elif sys.stdin.isatty():
            _converse(chat)
        else:
            for line in filter(str.strip, sys.stdin):
                uvloop.run(chat.say(line.rstrip("\r\n")))
    except (ClientError, UnicodeError) as error:  # the second: input or output in an encoding that cannot hold it
        _report(error)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _converse(chat: _Chat) -> None:
    """Reads messages and /commands at a terminal until the user leaves."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing

    _write(sys.stderr, f"{chat.model} at {chat.url}. /help lists the commands, and Ctrl-D leaves.\n", dim=True)
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            print()
            return
        if line in ("/exit", "/quit"):
            return
        try:
            if line == "/clear":
                chat.history.clear()
                _write(sys.stderr, "[The conversation starts over.]\n", dim=True)
            elif line in ("/help", "/?"):
                _write(sys.stderr, _HELP)
            elif _COMMAND.fullmatch(line):
                _write(sys.stderr, f"[{line} is no command. /help lists them.]\n")
            elif line.startswith("/") and _COMMAND.fullmatch(line[1:]):  # //word sends /word
                uvloop.run(chat.say(line[1:]))
            elif line:
                uvloop.run(chat.say(line))
        except ClientError as error:
            _report(error)
        except KeyboardInterrupt:
            _write(sys.stderr, "[Stopped.]\n", dim=True)


def _report(error: Exception) -> None:
    _write(sys.stderr, f"octavo: {' '.join(str(error).split())}\n")


def _write(stream: TextIO, text: str, dim: bool = False) -> None:
    if stream.isatty():
        text = _CONTROL.sub("", text)
        if dim and not os.environ.get("NO_COLOR"):
            text = f"\x1b[2m{text}\x1b[0m"
    print(text, end="", file=stream, flush=True)
