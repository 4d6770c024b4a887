"""Compiles every launch of the CUDA back end for one architecture, with no device, and prints a line of JSON for each.

python -m tests.cuda.compiler 90

The launchers run as they are, on host tensors, so the signatures are those that a GPU would see. Nothing is executed.
"""

import importlib
import json
import pkgutil
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from engine.kernels import cuda
from tests.cuda.launches import launch_everything


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    backend, seen, reached = make_backend(target), set(), set()

    def compile_instead(kernel, *args, grid, warmup, **keywords):
        bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **keywords
        )
        if (key := (kernel, str(specialization), str(options))) in seen:
            return
        seen.add(key)
        options, signature, constants, hints = kernel._pack_args(backend, keywords, bound, specialization, options)
        compiled = triton.compile(ASTSource(kernel, signature, constants, hints), target, options.__dict__)
        ptx = compiled.asm["ptx"]
        reach(kernel)
        report = {
            "kernel": kernel.__name__,
            "types": " ".join([*map(str, signature.values()), *map(str, constants.values())]),
            "constants": {kernel.arg_names[path[0]]: str(value) for path, value in constants.items()},
            "binary_bytes": len(compiled.asm["cubin"]),
            "shared_bytes": compiled.metadata.shared,
            "tensor_cores": bool(re.search(r"\b(wg)?mma\.", ptx)),
            "wide_async_copies": len(re.findall(r"cp\.async\.cg\.shared\.global.*, (0x10|16)\b", ptx)),
        }
        print(json.dumps(report))

    def reach(function):
        reached.add(function)
        for name in re.findall(r"\w+", function.src):
            if isinstance(called := function.__globals__.get(name), JITFunction) and called not in reached:
                reach(called)

    JITFunction.run = compile_instead
    with torch.inference_mode():
        launch_everything()
    modules = [importlib.import_module(each.name) for each in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    functions = {value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)}
    if missed := sorted(function.__name__ for function in functions - reached):
        sys.exit(f"Never launched, so never compiled: {', '.join(missed)}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
