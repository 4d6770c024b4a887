"""Describes the nodes that a worker would reserve, to a process that imports neither Ray nor torch.

It reads the settings from its standard input, and writes the nodes, or the reason why there are none, as JSON.
"""

import os
import sys

import msgspec

from config.errors import StartupError
from config.logs import configure_logs, log_writer
from config.settings import Settings
from engine.messages import Node
from engine.startup.cluster.reservation import reserve


def _describe(settings: Settings) -> tuple[Node, ...] | str:
    try:
        reserved = reserve(settings)
    except StartupError as error:
        return str(error)
    for link in reserved.links:
        link.finish_starting()
    reserved.release()
    return reserved.nodes


if __name__ == "__main__":
    given = Settings.from_wire(msgspec.json.decode(sys.stdin.buffer.read()))
    configure_logs(given)
    print(msgspec.json.encode(_describe(given)).decode(), flush=True)
    log_writer().flush()
    os._exit(0)  # Ray's own exit would wait for a connection that never came
