"""What the front end keeps of each request, so that any worker can take it up where it stands."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from msgspec import structs

from engine.messages import Embed, Output, Submit
from server.errors import ApiError
from server.worker.suspicion import Suspicion


class Listener(Protocol):
    """Gets a request's outputs, or the error that ends it."""

    def on_output(self, output: Output) -> None: ...

    def fail(self, error: ApiError) -> None: ...


@dataclass(eq=False)
class Flight:
    """A request in flight: from its acceptance to its end, in whichever worker or in none."""

    message: Submit | Embed
    listener: Listener
    outputs: dict[int, list[int]] = field(default_factory=dict)  # so far, of each choice that has not ended
    begun: bool = False  # its first output has come
    worker_id: int | None = None  # its id in the worker, while it is there
    suspicion: Suspicion = field(default_factory=Suspicion)

    def remainder(self) -> Submit | Embed:
        """The message that asks for the work that is left."""
        message = self.message
        if isinstance(message, Embed) or not self.begun:
            return message
        sampling = replace(message.sampling, prompt_logprobs=None)  # those came with the first output
        return structs.replace(message, sampling=sampling, resumed=self.outputs)

    def record(self, output: Output) -> None:
        """Keeps an output's tokens, and makes the output read as if the request had been sent only once."""
        output.request = self.message.request
        if self.begun:
            output.cached_tokens = output.started = None
        self.begun = True
        self.suspicion.progressed(len(output.tokens))
        if output.finish:
            self.outputs.pop(output.choice, None)
        elif output.choice in self.outputs:
            self.outputs[output.choice] += output.tokens
