"""What was found when a GPU was looked for, and why torch finds none. Needs no torch."""

import ctypes
import subprocess
import sys

import msgspec

_LIBRARY = "libcuda.so.1"
_STUB, _NO_DEVICE = 34, 100  # the statuses of cuInit that mean that there is no GPU
_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA, on Linux


class Gpu(msgspec.Struct, frozen=True, tag=True):
    """A GPU that can be used, as plain figures that the front end can plan with."""

    name: str
    multiprocessors: int
    free_bytes: int  # before anything is loaded
    interpreted: bool = False  # the host stands in for it, under Triton's interpreter
    profiled_free_bytes: int | None = None  # with the weights, the reserve, the graphs and the widest step in memory
    total_bytes: int | None = None  # None under the interpreter
    index: int = 0  # CUDA's number for it on its machine


class NoGpu(msgspec.Struct, frozen=True, tag=True):
    """Why no GPU can be used."""

    reason: str
    present: bool = True  # there is one, but it cannot be used


def survey_gpus(device: str) -> tuple[Gpu, ...] | NoGpu:
    """Has a child process describe the GPUs that this `device` setting may use, so that this one opens none of them."""
    command = [sys.executable, "-P", "-m", "engine.kernels.cuda.card", device]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.strip().splitlines() or [f"status {child.returncode}"]
        return NoGpu(f"looking for the GPU failed ({lines[-1]})")
    found: tuple[Gpu, ...] | NoGpu = msgspec.json.decode(child.stdout.splitlines()[-1], type=tuple[Gpu, ...] | NoGpu)
    return found


def explain_absence(torch_version: str, torch_cuda: str | None) -> NoGpu:
    """Asks NVIDIA's driver directly why torch finds no GPU.

    `torch_cuda` is the version of CUDA that torch was built for.
    """
    reason = "torch finds no NVIDIA GPU; check the driver and CUDA_VISIBLE_DEVICES"
    if torch_cuda is None:
        reason = f"this build of torch, {torch_version}, has no CUDA"
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return NoGpu(reason, present=False)
    if (status := driver.cuInit(0)) in (_STUB, _NO_DEVICE):
        return NoGpu(reason, present=False)
    if torch_cuda is None:
        return NoGpu(f"{reason}; install its CUDA build, as make run does here once .venv is removed")
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    needed = int(torch_cuda.partition(".")[0])
    if 0 < major < needed:
        oldest = f"one for CUDA {needed}"
        if needed in _OLDEST_DRIVERS:
            oldest = f"version {_OLDEST_DRIVERS[needed]} or newer"
        return NoGpu(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and torch {torch_version} needs CUDA "
            f"{needed}; update the driver to {oldest}, or install a build of torch for CUDA {major}"
        )
    if status:
        return NoGpu(f"the NVIDIA driver does not start (CUDA error {status}); check it with nvidia-smi")
    return NoGpu(reason)
