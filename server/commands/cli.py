"""The `octavo` command's entry point. It imports nothing slow, so that it acts from the process's first moments."""

import signal
import sys

_SERVERS = (["serve"], ["ray"])


def main() -> int:
    """Runs the command. A server ignores SIGHUP, so it outlives its terminal, and so does every process it starts."""
    if sys.argv[1:2] in _SERVERS:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # unlike a handler, this is inherited across exec

    from server.commands.dispatch import run_command

    return run_command()
