"""Records the launches of the CUDA back end, and compiles them for any architecture, with no device.

The launchers run as they are, on host tensors, so the signatures are those that a GPU would see. Nothing is executed.
TRITON_INTERPRET must not be set.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from engine.kernels.cuda.backend import CudaBackend
from tests.cuda.host_card import host_card, idle_device


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch of a Triton kernel. Two are equal if they run the same code."""

    kernel: JITFunction
    grid: tuple[int, int, int]
    arguments: dict  # by name
    source: ASTSource
    options: dict
    target: GPUTarget
    variant: str  # the kernel, and what it is specialized for

    def __eq__(self, other):
        return (self.target, self.variant) == (other.target, other.variant)

    def __hash__(self):
        return hash(self.variant)

    @property
    def name(self):
        return self.kernel.__name__

    def compile(self):
        """Returns Triton's `CompiledKernel`. Triton keeps it on disk, so no process compiles it again."""
        return triton.compile(self.source, self.target, self.options)


@contextmanager
def recording(capability):
    """Gives a list, to which every launch is added instead of being run."""
    target = GPUTarget("cuda", capability, 32)
    compiler = make_backend(target)
    launches = []

    def record(kernel, *args, grid, warmup, **keywords):
        keywords |= {"debug": False, "instrumentation_mode": ""}  # as a real launch has them
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        arguments, specialization, asked = bind(*args, **keywords)
        options, signature, constants, hints = kernel._pack_args(compiler, keywords, arguments, specialization, asked)
        launch = Launch(
            kernel=kernel,
            grid=(*grid, 1, 1)[:3],
            arguments=dict(arguments),
            source=ASTSource(kernel, signature, constants, hints),
            options=options.__dict__,
            target=target,
            variant=f"{kernel.__module__}.{kernel.__name__} {specialization} {asked}",
        )
        launches.append(launch)

    with patch.object(JITFunction, "run", record), idle_device(), torch.inference_mode():
        yield launches


def host_backend(capability, dtype=torch.bfloat16):
    with idle_device():
        return CudaBackend(host_card(capability), 1 << 20, 1, graphs=False, dtype=dtype, exact=True)
