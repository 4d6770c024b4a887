"""Has another process do what takes torch, for a process that may have to keep torch out."""

import subprocess
import sys

import msgspec

from config.errors import StartupError
from engine.models.layers.attention import Attention
from engine.models.spec import ModelSpec


def ask_child(module: str, question: str, *arguments: str) -> str:
    """The last line that the module prints. Its last words on failing become the error."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    child = subprocess.run(command, input=question, capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        raise StartupError(lines[-1] if lines else f"Examining the model ended in status {child.returncode}.")
    return "".join(child.stdout.splitlines()[-1:])


def rehearse_start(spec: ModelSpec, context: int) -> None:
    """Raises the StartupError that the probe would, once the weights were there."""
    if spec.generic and isinstance(spec.layers[0].mixer, Attention):
        ask_child(f"{__package__}.rehearsal", msgspec.json.encode(spec).decode(), str(context))
