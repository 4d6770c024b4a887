"""Counts a generic model's parameters without its weights, in a process that may have to keep torch out."""

import json
import subprocess
import sys
from functools import cache

from config.errors import StartupError


@cache
def count_parameters(config: str, code: str | None = None) -> tuple[int, int]:
    """Those in packed matrices, and the others."""
    if sys.modules.get("torch", True) is not None:
        from engine.models.generic.building import count_on_meta

        return count_on_meta(config, code)
    command = [sys.executable, "-P", "-m", __name__, *([code] if code else [])]
    child = subprocess.run(command, input=config, capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        raise StartupError(lines[-1] if lines else f"Counting the model's weights ended in status {child.returncode}.")
    packed, others = json.loads(child.stdout.splitlines()[-1])
    return packed, others


if __name__ == "__main__":
    try:
        print(json.dumps(count_parameters(sys.stdin.read(), *sys.argv[1:])))
    except StartupError as error:
        sys.exit(str(error))
