"""The speed of 32 streaming clients under a JSON schema, against the same load without one.

python -m benchmarks.structured [--rounds N] [--tokens N] [--temperature T] [MODEL] [any flag of octavo serve]

It starts a server of its own. The two loads take turns, with the same prompts, and every reply has the same number
of tokens. Speculation is off unless a flag turns it on, since JSON repeats itself and would gain more from it.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CLIENTS = 32
TOPICS = ["tides", "bread", "chess", "volcanoes", "jazz", "bees", "maps", "sleep"]
KINDS = ["books", "films", "museums", "courses"]
PROMPTS = [f"List twenty {kind} about {topic}, as JSON." for kind in KINDS for topic in TOPICS]
ENTRY = {
    "title": {"type": "string"},
    "year": {"type": "integer", "minimum": 1500, "maximum": 2100},
    "level": {"enum": ["beginner", "intermediate", "expert"]},
    "summary": {"type": "string", "maxLength": 200},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 4},
    "free": {"type": "boolean"},
}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMA = _object({"entries": {"type": "array", "items": _object(ENTRY), "minItems": 20}})  # outlasts max_tokens
LOADS: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}},
}


def ask(port: int, body: dict[str, Any]) -> None:
    """Sends one chat request, and raises unless its reply has all of `max_tokens`."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    reply = connection.getresponse().read().decode()
    connection.close()
    if f'"completion_tokens":{body["max_tokens"]},' not in reply:
        raise RuntimeError(f"A reply does not have {body['max_tokens']} tokens. It ends: {reply[-500:]}")


def measure(port: int, fields: dict[str, Any]) -> float:
    """Output tokens per second, over all clients."""
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [
        fields | stream | {"messages": [{"role": "user", "content": prompt}], "seed": seed}
        for seed, prompt in enumerate(PROMPTS)
    ]
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda body: ask(port, body), bodies))
    return float(len(bodies) * fields["max_tokens"] / (time.perf_counter() - started))


def wait_for_port(server: subprocess.Popen[str]) -> int:
    """Reads the server's log until it is ready, and returns its port."""
    assert server.stderr is not None
    lines = []
    for line in server.stderr:
        lines.append(line)
        event = json.loads(line) if line.startswith("{") else {}
        if event.get("event") == "ready":
            threading.Thread(target=server.stderr.read, daemon=True).start()  # a full pipe would block the server
            return int(event["port"])
    sys.exit("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    options, flags = parser.parse_known_args()
    shared = {"max_tokens": options.tokens, "temperature": options.temperature}
    command = [sys.executable, "-m", "server", "serve", "--speculative=off", *flags, "--port=0", "--log-format=json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = wait_for_port(server)
            for fields in LOADS.values():  # fills the prefix cache, and builds the grammars' tokenizer
                measure(port, fields | shared | {"max_tokens": 2})
            shares = []
            for turn in range(options.rounds):
                order = sorted(LOADS, reverse=bool(turn % 2))
                speed = {name: measure(port, LOADS[name] | shared) for name in order}
                shares.append(speed["schema"] / speed["plain"])
                print(
                    f"plain {speed['plain']:.0f}, schema {speed['schema']:.0f} tokens/s: {shares[-1]:.0%}", flush=True
                )
            print(f"median {statistics.median(shares):.0%} with {CLIENTS} clients and {options.tokens} tokens each")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
