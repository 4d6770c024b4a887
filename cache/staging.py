"""Copies blocks between a GPU and the host, beside the steps and from other threads than theirs."""

import numpy as np
import torch


class Staging:
    """A stream and a pinned buffer for each direction, which one thread at a time may use.

    Pinning memory waits for the device, so all is allocated here, before any step. No stream of a step ever waits for
    a copy: the copying thread waits for the steps, in `wait_for_steps`.
    """

    def __init__(self, block_bytes: int, device: torch.device) -> None:
        """It has to be made in the thread that launches the steps, whose stream it notes."""
        self._steps = torch.cuda.current_stream(device)
        self._out = _Lane(block_bytes, device)
        self._in = _Lane(block_bytes, device)

    def wait_for_steps(self) -> None:
        """Returns once all that the steps have launched so far has run."""
        _wait_for(self._steps)

    def copy_out(self, block: torch.Tensor, payload: memoryview) -> None:
        self._out.copy(block, self._out.pinned)
        np.copyto(np.frombuffer(payload, np.uint8), self._out.pinned.numpy())

    def copy_in(self, block: torch.Tensor, payload: memoryview) -> None:
        np.copyto(self._in.pinned.numpy(), np.frombuffer(payload, np.uint8))
        self._in.copy(self._in.pinned, block)


class _Lane:
    """One direction's stream and buffer."""

    def __init__(self, block_bytes: int, device: torch.device) -> None:
        self.pinned = torch.empty(block_bytes, dtype=torch.uint8, pin_memory=True)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @torch.inference_mode()  # in which the slabs were made. The mode is each thread's own.
    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copies on this stream, and returns once the bytes have arrived."""
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        _wait_for(self._stream)


def _wait_for(stream: torch.cuda.Stream) -> None:
    """Sleeps, without the GIL, until the stream has run what it has now. What is launched meanwhile does not count."""
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    event.synchronize()
