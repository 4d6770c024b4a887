"""Learns the type of a model's tensors from the headers of its files, without downloading the weights."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog

from config.errors import StartupError
from engine.models.checkpoints.stored_dtype import dtype_in_files
from engine.models.precision import DType
from server.startup.hub import HubFiles, ModelFiles

_REQUESTS_AT_ONCE = 8  # a large model has over a hundred files


def tensor_dtype(files: ModelFiles) -> DType | None:
    """The type in which the model's matrices are stored. None if its files do not show it."""
    names = files.weight_files()
    absent = files.absent(names)
    if not (absent and isinstance(files, HubFiles)):
        return dtype_in_files(files.folder / name for name in names)
    from server.startup.download import write_hollow_weights

    files.check_weights()
    with tempfile.TemporaryDirectory(prefix="octavo-") as temporary, ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        hollow = {name: Path(temporary, str(number)) for number, name in enumerate(absent)}

        def write(name: str) -> None:
            write_hollow_weights(files.name, files.commit, name, hollow[name])

        list(threads.map(write, absent))  # waits for all, and raises the first error
        return dtype_in_files(hollow.get(name, files.folder / name) for name in names)


def tensor_dtype_for_plan(files: ModelFiles) -> DType | None:
    """The matrices' type, for a plan. That can be made from a config alone, so a failure is only logged."""
    try:
        if dtype := tensor_dtype(files):
            return dtype
        reason = "Its weights are not there to show one."
    except StartupError as error:
        reason = str(error)
    message = (
        f"The config of {files.name} names no dtype. {reason} The plan takes a quantized model to be in bfloat16 and "
        "any other in float32, unless --dtype says otherwise."
    )
    structlog.get_logger().info("dtype_assumed", message=message, model=files.name)
    return None
