"""Asks NVIDIA's driver directly, to explain why torch finds no GPU on a machine that has one. Needs no torch."""

import ctypes

from engine.kernels.gpu import NoGpu

_LIBRARY = "libcuda.so.1"
_STUB, _NO_DEVICE = 34, 100  # of cuInit
_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA, on Linux


def explain_absence(torch_version: str, torch_cuda: str | None) -> NoGpu:
    """`torch_cuda` is the version of CUDA that torch was built for."""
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
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    (major, minor), needed = divmod(version.value // 10, 100), int(torch_cuda.partition(".")[0])
    if 0 < major < needed:
        oldest = (
            f"version {_OLDEST_DRIVERS[needed]} or newer" if needed in _OLDEST_DRIVERS else f"one for CUDA {needed}"
        )
        return NoGpu(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and torch {torch_version} needs CUDA "
            f"{needed}; update the driver to {oldest}, or install a build of torch for CUDA {major}"
        )
    return NoGpu(
        f"the NVIDIA driver does not start (CUDA error {status}); check it with nvidia-smi" if status else reason
    )
