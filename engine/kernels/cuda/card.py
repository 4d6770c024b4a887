"""Finds the GPUs, and reads their memory. As a program, it describes them to a process that does not open them."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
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

    @property
    def index(self) -> int:
        """CUDA's number for it."""
        return self.device.index or 0

    def describe(self) -> Gpu:
        """Returns its figures. That opens it, which takes some of its memory for as long as the process lives."""
        total = None if self.interpreted else torch.cuda.mem_get_info(self.device)[1]
        free = self.free_bytes()
        return Gpu(self.name, self.multiprocessors, free, self.interpreted, total_bytes=total, index=self.index)

    def current(self) -> AbstractContextManager[object]:
        """Returns a context within which this thread launches on it. Triton does not go by a tensor's device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def make_current(self) -> None:
        """Makes it the device on which this thread launches from now on, outside any `current`."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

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


def find_cards(may_interpret: bool = True) -> list[Card] | NoGpu:
    """Returns the visible GPUs that are new enough, without opening any, or why there is none."""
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
        return [Card(torch.device("cpu"), "Triton's interpreter", _INTERPRETER_LANES)]
    if torch.version.cuda is None:
        return NoGpu("the GPU is not NVIDIA's")
    try:
        cards = [_card(index) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        return _unopened(error)
    major, minor = cards[0].capability
    too_old = NoGpu(f"the {cards[0].name} has compute capability {major}.{minor}, and 8.0 is the least")
    return [card for card in cards if card.capability >= _OLDEST] or too_old


def describe_cards(cards: Sequence[Card]) -> tuple[Gpu, ...] | NoGpu:
    """Returns the figures of those cards that can be opened, which a full or exclusive one cannot."""
    gpus = []
    errors = []
    for card in cards:
        try:
            gpus.append(card.describe())
        except RuntimeError as error:
            errors.append(error)
    return tuple(gpus) or _unopened(errors[0])


def _card(index: int) -> Card:
    device = torch.device("cuda", index)
    found = torch.cuda.get_device_properties(device)
    return Card(device, found.name, found.multi_processor_count, (found.major, found.minor))


def _unopened(error: RuntimeError) -> NoGpu:
    return NoGpu(f"the GPU cannot be opened ({first_line(error)})")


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
    visible = find_cards(may_interpret=sys.argv[1] == "cuda")
    print(msgspec.json.encode(visible if isinstance(visible, NoGpu) else describe_cards(visible)).decode())
