"""What the front end keeps of each request, so that any worker can take it up where it stands."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from msgspec import structs

from engine.messages import Embed, Output, Submit
from server.errors import ApiError
from server.worker.suspicion import Suspicion


class Listener(Protocol):
    def on_output(self, output: Output) -> None: ...

    def fail(self, error: ApiError) -> None: ...


@dataclass(eq=False)
class Flight:
    message: Submit | Embed
    listener: Listener
    outputs: dict[int, list[int]] = field(default_factory=dict)  # so far, of each choice that has not ended
    begun: bool = False  # its first output has come
    run: int | None = None  # its id in the worker, while it is there
    suspicion: Suspicion = field(default_factory=Suspicion)

    def remainder(self) -> Submit | Embed:
        """The work that is left."""
        message = self.message
        if isinstance(message, Embed) or not self.begun:
            return message
        return structs.replace(message, sampling=replace(message.sampling, prompt_logprobs=None), resumed=self.outputs)

    def record(self, output: Output) -> None:
        """Also makes the output read as if the request had been sent only once."""
        output.request = self.message.request
        if self.begun:
            output.cached_tokens = output.started = None
        self.begun = True
        self.suspicion.progressed(len(output.tokens))
        if output.finish:
            self.outputs.pop(output.choice, None)
        elif output.choice in self.outputs:
            self.outputs[output.choice] += output.tokens
