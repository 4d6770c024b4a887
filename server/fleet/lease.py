"""One request's use of a model, which tells whether anybody would notice if the model were unloaded."""

import time
from dataclasses import dataclass, field

from starlette.types import Message, Send


@dataclass(eq=False)
class Lease:
    in_background: bool = False  # a batch's line or a background response, for which no client waits
    is_blocked: bool = False  # its client has yet to read what has been sent
    arrived: float = field(default_factory=time.monotonic)

    @property
    def is_awaited(self) -> bool:
        """Whether a client waits for more of the reply."""
        return not (self.in_background or self.is_blocked)

    @property
    def is_background_work(self) -> bool:
        return self.in_background and not self.is_blocked

    def watching(self, send: Send) -> Send:
        """Wraps `send`, which lets other tasks run only while the socket is full. So only then is it seen blocked."""

        async def watched(message: Message) -> None:
            self.is_blocked = True
            try:
                await send(message)
            finally:
                self.is_blocked = False

        return watched
