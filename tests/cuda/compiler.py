"""Compiles the CUDA back end's kernels with no device, and writes a file of JSON about them for each architecture.

python -m tests.cuda.compiler FOLDER 86 90
"""

import importlib
import json
import pkgutil
import re
import sys
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path

from triton.runtime.jit import JITFunction

from engine.kernels import cuda
from tests.cuda.architectures import EVERY_VARIANT
from tests.cuda.launches import every_launch

_OLDEST, _HOPPER = EVERY_VARIANT
_WITH_MMA = ("attend", "multiply", "multiply_parts")


def chosen_launches(capability):
    """Returns every variant for sm_86, and for the others one of each kernel and those that sm_86 cannot vouch for."""
    launches = every_launch(capability)
    if capability == _OLDEST:
        return launches
    firsts = {launch.kernel: launch for launch in reversed(launches)}

    def proves_more(launch):
        has_own_mma = capability == _HOPPER and launch.name in _WITH_MMA
        return has_own_mma or launch is firsts[launch.kernel] or launch.variant not in _oldest_variants()

    return list(filter(proves_more, launches))


@cache
def _oldest_variants():
    return {launch.variant for launch in every_launch(_OLDEST)}


def describe(launch):
    compiled = launch.compile()
    ptx = compiled.asm["ptx"]
    constants = {launch.kernel.arg_names[path[0]]: str(value) for path, value in launch.source.constants.items()}
    for value in launch.source.constants.values():
        if is_dataclass(value):
            constants |= {name: str(field) for name, field in vars(value).items()}
    return {
        "kernel": launch.name,
        "types": " ".join([*map(str, launch.source.signature.values()), *constants.values()]),
        "constants": constants,
        "binary_bytes": len(compiled.asm["cubin"]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", ptx)),
        "float_sums": len(re.findall(r"arith\.addf[^\n]*\n\s*tt\.reduce\.return", compiled.asm["ttgir"])),
        "wide_async_copies": len(re.findall(r"cp\.async\.cg\.shared\.global.*, (0x10|16)\b", ptx)),
    }


def never_reached(launches):
    """Returns the names of the back end's Triton functions that these launches neither run nor call."""
    reached = set()
    waiting = [launch.kernel for launch in launches]
    while waiting:
        function = waiting.pop()
        if function not in reached:
            reached.add(function)
            waiting += _called_by(function)
    modules = [importlib.import_module(each.name) for each in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    functions = {value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)}
    return sorted(function.__name__ for function in functions - reached)


def _called_by(function):
    for name, member in re.findall(r"(\w+)(?:\.(\w+))?\(", function.src):
        called = function.__globals__.get(name)
        if member:
            called = getattr(called, member, None)
        if isinstance(called, JITFunction):
            yield called


def main(folder, capabilities):
    for capability in capabilities:
        launches = chosen_launches(capability)
        if missed := never_reached(launches):
            sys.exit(f"Never launched, so never compiled for sm_{capability}: {', '.join(missed)}")
        (folder / f"{capability}.json").write_text(json.dumps([describe(launch) for launch in launches]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), map(int, sys.argv[2:]))
