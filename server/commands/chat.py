"""`octavo chat`: a conversation with a running server, at a terminal or through pipes."""

import argparse
import contextlib
import http.client
import json
import os
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not be able to drive the terminal


class ChatError(Exception):
    """One line that says why a turn got no whole reply."""


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="The server. Default: where `octavo serve` would listen.")
    parser.add_argument(
        "--api-key", metavar="KEY", help="Sent as a bearer token. Default: the local server's, for it alone."
    )
    parser.add_argument("--system-prompt", metavar="TEXT", help="Starts the conversation.")
    parser.add_argument("--temperature", type=float, help="Default: the server's.")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="For each reply. Default: the server's.")
    parser.add_argument("-q", "--quick", metavar="TEXT", help="Sends one message and exits; - reads it from the input.")


class _Chat:
    def __init__(self, args: argparse.Namespace, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._options = {"stream": True, "temperature": args.temperature, "max_tokens": args.max_tokens}
        self._headers = {"content-type": "application/json"}
        if args.api_key:
            if not (args.api_key.isascii() and args.api_key.isprintable()):  # http.client's error would quote it
                raise ChatError("The API key holds a character that is not printable ASCII.")
            self._headers["authorization"] = f"Bearer {args.api_key}"
        self._system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        self.history: list[dict[str, str]] = []
        with self._open("/v1/models") as response:
            self.model: str = json.load(response)["data"][0]["id"]

    def say(self, text: str) -> None:
        """Prints the reply as it comes. A turn that fails or is interrupted stays out of the history."""
        turn = {"role": "user", "content": text}
        body = self._options | {"model": self.model, "messages": [*self._system, *self.history, turn]}
        reply, thinking, finish = "", False, None
        try:
            for choice in self._stream(body):
                delta, finish = choice["delta"], choice["finish_reason"]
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
            raise ChatError(f"The server at {self.url} closed the connection before the reply was complete.")
        if finish == "length":
            _write(sys.stderr, "[The reply was cut off at the token limit.]\n", dim=True)
        self.history += [turn, {"role": "assistant", "content": reply}]

    def _stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open("/v1/chat/completions", json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise ChatError(chunk["error"]["message"])
                    yield from chunk["choices"]

    @contextlib.contextmanager
    def _open(self, path: str, data: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy cannot reach this machine
        try:
            request = urllib.request.Request(self.url + path, data)
            for name, value in self._headers.items():
                request.add_unredirected_header(name, value)  # a redirect must not carry the key elsewhere
            with direct.open(request) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise ChatError(f"The server at {self.url} answered {error.code}: {_reason(error)}") from None
        except urllib.error.URLError as error:
            reason = getattr(error.reason, "strerror", None) or error.reason
            advice = "Start one with `octavo serve`, or give its --url."
            raise ChatError(f"No server answers at {self.url} ({reason}). {advice}") from None
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise ChatError(f"Cannot talk to a server at {self.url}: {error!r}") from None


def run_chat(args: argparse.Namespace, url: str) -> int:
    try:
        chat = _Chat(args, url)
        if args.quick is not None:
            chat.say(sys.stdin.read() if args.quick == "-" else args.quick)
        elif sys.stdin.isatty():
            _converse(chat)
        else:
            for line in filter(str.strip, sys.stdin):
                chat.say(line.rstrip("\r\n"))
    except (ChatError, UnicodeError) as error:  # the second: input or output in an encoding that cannot hold it
        _report(error)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _converse(chat: _Chat) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing

    _write(sys.stderr, f"{chat.model} at {chat.url}. /clear starts over, Ctrl-C stops a reply, Ctrl-D leaves.\n", True)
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
            elif line:
                chat.say(line)
        except ChatError as error:
            _report(error)
        except KeyboardInterrupt:
            _write(sys.stderr, "[Stopped.]\n", dim=True)


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return error.reason


def _report(error: Exception) -> None:
    _write(sys.stderr, f"octavo: {' '.join(str(error).split())}\n")


def _write(stream: TextIO, text: str, dim: bool = False) -> None:
    if stream.isatty():
        text = _CONTROL.sub("", text)
        text = f"\x1b[2m{text}\x1b[0m" if dim and not os.environ.get("NO_COLOR") else text
    print(text, end="", file=stream, flush=True)
