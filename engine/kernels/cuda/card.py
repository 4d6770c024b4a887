"""Finds the GPU, and reads its memory. As a program, it describes the GPU to a process that keeps torch out."""

import importlib.util
import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import torch

from config.errors import first_line
from config.machine import free_memory
from engine.kernels.gpu import Gpu, NoGpu, explain_absence

_INTERPRETER_LANES = 2
_OLDEST = (8, 0)  # the first with bfloat16


@dataclass(frozen=True)
class Card:
    """A GPU, or under Triton's interpreter the host in its place."""

    device: torch.device
    name: str
    multiprocessors: int
    capability: tuple[int, int] = _OLDEST

    @property
    def interpreted(self) -> bool:
        return self.device.type == "cpu"

    def describe(self) -> Gpu:
        total = None if self.interpreted else torch.cuda.mem_get_info(self.device)[1]
        return Gpu(self.name, self.multiprocessors, self.free_bytes(), self.interpreted, total_bytes=total)

    def free_bytes(self) -> int:
        return free_memory() if self.interpreted else torch.cuda.mem_get_info(self.device)[0]

    def cached_bytes(self) -> int:
        """Returns what torch has taken from the device and is not using just now."""
        if self.interpreted:
            return 0
        return torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)

    def release_cached(self) -> None:
        if not self.interpreted:
            torch.cuda.empty_cache()

    def wait(self) -> None:
        """Returns once all that was launched has run. After a kernel's fault it raises, for as long as we live."""
        if not self.interpreted:
            torch.cuda.synchronize(self.device)


def find_card(may_interpret: bool = True) -> Card | NoGpu:
    """Returns the first visible GPU, or why there is none to use."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted and may_interpret) and not torch.cuda.is_available():
        return explain_absence(torch.__version__, torch.version.cuda)
    if importlib.util.find_spec("triton") is None:
        return NoGpu("Triton is not installed; in Octavo's folder, run pip install '.[cuda]'")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default, of which newer versions warn if it is unset
    if interpreted:
        if not may_interpret:
            return NoGpu("TRITON_INTERPRET is set")
        _mend_interpreter()
        return Card(torch.device("cpu"), "Triton's interpreter", _INTERPRETER_LANES)
    if torch.version.cuda is None:
        return NoGpu("the GPU is not NVIDIA's")
    device = torch.device("cuda", 0)
    try:
        found = torch.cuda.get_device_properties(device)
        torch.cuda.mem_get_info(device)  # the first call to need a context, which a full or exclusive GPU refuses
    except RuntimeError as error:
        return NoGpu(f"the GPU cannot be opened ({first_line(error)})")
    if (found.major, found.minor) < _OLDEST:
        return NoGpu(f"the {found.name} has compute capability {found.major}.{found.minor}, and 8.0 is the least")
    return Card(device, found.name, found.multi_processor_count, (found.major, found.minor))


@cache
def _mend_interpreter() -> None:
    """Patches Triton 3.6's interpreter, which makes a loop's bounds of arrays in a way that numpy 2.4 forbids."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


if __name__ == "__main__":
    answer = find_card(may_interpret=sys.argv[1] == "cuda")
    print(msgspec.json.encode(answer.describe() if isinstance(answer, Card) else answer).decode())
