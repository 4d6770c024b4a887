"""Asks a child process about the GPU, since the front end keeps torch out."""

import subprocess
import sys
from pathlib import Path

import msgspec

from config.settings import Settings
from engine.kernels.gpu import Gpu, NoGpu

_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's


def probe_gpu(settings: Settings) -> Gpu | NoGpu:
    if settings.device == "cpu" or (settings.device == "auto" and not any(path.exists() for path in _DRIVERS)):
        return NoGpu("it was not looked for", present=False)  # importing torch takes seconds
    command = [sys.executable, "-P", "-m", "engine.kernels.cuda.card", settings.device]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.strip().splitlines() or [f"status {child.returncode}"]
        return NoGpu(f"looking for the GPU failed ({lines[-1]})")
    found: Gpu | NoGpu = msgspec.json.decode(child.stdout.splitlines()[-1], type=Gpu | NoGpu)
    return found
