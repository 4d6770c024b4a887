"""Keeps some of a model's experts in memory, and reads the others from their files as they are chosen.

The memory is the process's own, and the reads bypass the system's page cache. So the experts take what the plan says,
push no other weights out, and cost no page faults, and what is evicted follows from how a model uses them.
"""

import mmap
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

from cache.storage import allocate
from engine.kernels.cpu.expert_eviction import Eviction
from engine.kernels.cpu.weight_file import WeightFile
from engine.kernels.cpu.weight_file_format import aligned

_READERS = 4  # enough large reads at once to keep an SSD busy, and few enough that the first ones end early
_MOST_TAKEN = 16  # experts at a time, so that their slots are soon free for further reads


class _Slot(NamedTuple):
    """Memory for one expert."""

    address: int
    data: memoryview


class _Expert(NamedTuple):
    """Where an expert is read from."""

    file: WeightFile
    number: int  # in its layer, which is also that of its piece
    slot_bytes: int


class ExpertCache:
    """The experts of one stage's layers. Each layer brings slots for `kept` of them, which all of its size share.

    One thread at a time calls `ask`, and then `take` until that returns nothing. Within this class, an expert goes by
    its index among those of all layers.
    """

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._experts: list[_Expert] = []
        self._layers: list[range] = []
        self._eviction = Eviction()
        self._free: dict[int, list[_Slot]] = {}  # by their size
        self._slots: dict[int, _Slot] = {}  # of the experts that are in memory, or on their way
        self._readers = ThreadPoolExecutor(_READERS, "expert-reader")
        self._reading: dict[int, Future[bool]] = {}
        self._finished: SimpleQueue[tuple[int, Future[bool]]] = SimpleQueue()
        # Each expert of the present call passes through these, from the first that fits.
        self._unplaced: deque[int] = deque()  # without a slot
        self._awaited: set[int] = set()
        self._ready: deque[int] = deque()
        self._taken: list[int] = []
        self._ahead: deque[int] = deque()  # of the next layer, to be read once all of this one's have their slots

    def add_layer(self, file: WeightFile, chosen: int) -> int:
        """Adds the next layer, of whose experts a row takes `chosen`, and returns its place among the layers."""
        file.bypass_page_cache()
        count = len(file.pieces)
        size = aligned(max(piece.size for piece in file.pieces), mmap.PAGESIZE)
        memory = allocate(min(self._kept, count) * size)
        slots = [_Slot(part.data_ptr(), part.numpy().data) for part in memory.view(-1, size).unbind()]
        self._free.setdefault(size, []).extend(slots)
        self._layers.append(range(len(self._experts), len(self._experts) + count))
        self._experts += [_Expert(file, number, size) for number in range(count)]
        self._eviction.add_layer(count, chosen, size)
        return len(self._layers) - 1

    def ask(self, layer: int, numbers: list[int], heights: list[int]) -> None:
        """Starts reading a call's experts, which `heights` rows have chosen, and for many rows the next layer's too."""
        self._eviction.release([*self._taken, *self._ready])  # which a failed call has left
        self._eviction.observe(layer, numbers, heights)
        chosen = [self._layers[layer][number] for number in numbers]
        self._cancel_reads_except(set(chosen))
        self._taken = []
        self._awaited = {expert for expert in chosen if expert in self._reading}
        self._ready = deque(expert for expert in chosen if expert in self._slots and expert not in self._reading)
        self._unplaced = deque(expert for expert in chosen if expert not in self._slots)
        self._ahead = deque(expert for expert in self._eviction.expected_next() if expert not in self._slots)
        self._eviction.hold(list(self._ready))
        self._start_reads()

    def take(self) -> list[tuple[int, int]]:
        """Waits for some of the experts asked. Returns their numbers, with addresses that hold until the next call."""
        self._eviction.release(self._taken)
        self._taken = []
        while True:
            while not self._finished.empty():
                self._finish_read(*self._finished.get())
            self._start_reads()
            if self._ready or not (self._awaited or self._unplaced):
                break
            self._finish_read(*self._finished.get())
        self._taken = [self._ready.popleft() for _ in range(min(len(self._ready), _MOST_TAKEN))]
        return [(self._experts[expert].number, self._slots[expert].address) for expert in self._taken]

    def _start_reads(self) -> None:
        while self._unplaced and self._start_read(self._unplaced[0], is_ahead=False):
            self._awaited.add(self._unplaced.popleft())
        while self._ahead and not self._unplaced and self._start_read(self._ahead[0], is_ahead=True):
            self._ahead.popleft()

    def _start_read(self, expert: int, is_ahead: bool) -> bool:
        """Queues the read of an expert, unless there is no slot for it yet."""
        file, number, size = self._experts[expert]
        if self._free[size]:
            slot = self._free[size].pop()
        elif (evicted := self._eviction.evict(size, spare_next_layer=is_ahead)) is not None:
            slot = self._slots.pop(evicted)
        else:
            return False
        self._slots[expert] = slot
        self._reading[expert] = self._readers.submit(file.read, number, slot.data)
        self._reading[expert].add_done_callback(lambda read: self._finished.put((expert, read)))
        return True

    def _finish_read(self, expert: int, read: Future[bool]) -> None:
        if read.cancelled():
            return
        del self._reading[expert]
        file, number, _ = self._experts[expert]
        try:
            if not read.result():
                file.recover(number, self._slots[expert].data)
        except BaseException:
            self._free_slot(expert)  # so that no later call takes what it holds for the expert
            raise
        if expert in self._awaited:
            self._awaited.remove(expert)
            self._ready.append(expert)
        else:
            self._eviction.release([expert])

    def _cancel_reads_except(self, chosen: set[int]) -> None:
        """Drops the reads ahead that have not begun, of experts that the router has passed over."""
        for expert in self._reading.keys() - chosen:
            if self._reading[expert].cancel():
                del self._reading[expert]
                self._free_slot(expert)

    def _free_slot(self, expert: int) -> None:
        self._free[self._experts[expert].slot_bytes].append(self._slots.pop(expert))
