"""A stand-in for a GPU, on which a real engine starts and serves while its launches and compilations are counted.

Triton's own code decides when to compile, and launches through `libcuda.c`. No kernel is executed, so all results
are zeros and every drawn token is 0. Tensors lie on the host, where torch's operations do run.
"""

import ctypes
import subprocess
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

from tests.cuda.architectures import ARCHITECTURES
from tests.cuda.budget.torch_launches import TorchLaunches
from tests.cuda.host_card import host_card, idle_device


class StandIn:
    """What has been asked of the stand-in so far."""

    def __init__(self):
        self.kernels = Counter()  # that the device would run, by name, whether alone or in a graph
        self.host_launches = 0  # of which a graph's replay is one
        self.compiled = []  # each kernel's name, and what sets it apart from the nearest that was compiled before
        self._variants = defaultdict(list)
        self.captures = 0
        self.capturing = None  # the graph that launches go into

    def note_compilation(self, source):
        names = source.fn.arg_names
        traits = {f"{name}: {kind}" for name, kind in source.signature.items() if kind != "constexpr"}
        traits |= {f"{names[path[0]]} = {value}" for path, value in source.constants.items()}
        traits |= {f"{names[path[0]]} % 16 = 0" for path, hints in source.attrs.items() if hints}
        earlier = self._variants[source.fn]
        if nearest := min(earlier, key=lambda other: len(other ^ traits), default=None):
            self.compiled.append(f"{source.name}, with {sorted(traits - nearest)} for {sorted(nearest - traits)}")
        else:
            self.compiled.append(f"{source.name}, for the first time")
        earlier.append(traits)

    def launch(self, name):
        if self.capturing is None:
            self.kernels[name] += 1
            self.host_launches += 1
        else:
            self.capturing.kernels[name] += 1


class _Graph:
    """Takes the place of `torch.cuda.CUDAGraph`."""

    def __init__(self, device):
        self.kernels = Counter()
        self._device = device

    def capture_begin(self, *_, **__):
        self._device.capturing = self
        self._device.captures += 1

    def capture_end(self):
        self._device.capturing = None

    def replay(self):
        self._device.kernels += self.kernels
        self._device.host_launches += 1


class _Uncompiled:
    """Takes the place of a compiled kernel, where only the decision to compile is of interest."""

    function = packed_metadata = None

    def launch_metadata(self, *_):
        pass

    def run(self, *_):
        pass


class _Driver(nvidia.CudaDriver):
    """Triton's own driver, without its questions to torch."""

    def __init__(self, capability):
        super().__init__()
        self.get_device_capability = lambda _: divmod(capability, 10)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def _load_libcuda(capability, folder):
    """Builds the stand-in for libcuda, and has Triton link to it."""
    library = Path(folder) / "libcuda.so.1"
    shared_bytes = ARCHITECTURES[capability].shared_bytes
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-DSHARED_BYTES={shared_bytes}"]
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", *options, f"-I{nvidia.include_dirs[0]}", "-o", library, source], check=True)
    triton.knobs.nvidia.libcuda_path = folder
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@contextmanager
def standing_in(capability, compiles):
    """Gives a `StandIn` that engines take for their GPU. A process can have only one, since Triton keeps its driver.

    Without `compiles`, what Triton decides to compile is noted and left out, which takes a fraction of the time.
    """
    device = StandIn()
    real_compile = triton.compiler.compile
    real_run = JITFunction.run

    def compile_noted(source, **options):
        device.note_compilation(source)
        return real_compile(source, **options) if compiles else _Uncompiled()

    def run_counted(kernel, *args, grid, warmup, **keywords):
        before = reached_driver.value
        result = real_run(kernel, *args, grid=grid, warmup=warmup, **keywords)
        if not warmup and all(grid):
            assert not compiles or reached_driver.value == before + 1, f"{kernel.__name__} did not reach the driver"
            device.launch(kernel.__name__)
        return result

    with ExitStack() as stack:
        libcuda = _load_libcuda(capability, stack.enter_context(tempfile.TemporaryDirectory()))
        reached_driver = ctypes.c_long.in_dll(libcuda, "stand_in_launches")
        triton.runtime.driver.set_active(_Driver(capability))
        stack.enter_context(idle_device())
        stack.enter_context(patch.object(torch.cuda, "CUDAGraph", lambda: _Graph(device)))
        stack.enter_context(patch.object(triton.compiler, "compile", compile_noted))
        stack.enter_context(patch.object(JITFunction, "run", run_counted))
        stack.enter_context(patch("engine.startup.building.find_cards", lambda **_: [host_card(capability)]))
        stack.enter_context(TorchLaunches(device.launch))
        yield device
