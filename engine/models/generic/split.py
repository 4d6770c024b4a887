"""A transformers model taken apart into its body, whose attention the caller supplies, and its head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

IMPLEMENTATION = "octavo"  # no mask function has this name, so transformers builds no masks

# Takes the module, queries, keys and values [1, heads, rows, size], the mask and the model's other arguments.
# Returns [1, rows, heads, size].
Attend = Callable[..., torch.Tensor]


def dispatch(module: Any, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    """The attention function that transformers calls. It passes the call to the `attend` of the present pass."""
    return module.split_model.attend(module, *arguments, **options), None


AttentionInterface.register(IMPLEMENTATION, dispatch)


class SplitModel:
    """Runs a transformers model's body and its head as separate calls."""

    attend: Attend  # of the pass that is running

    def __init__(self, model: Any) -> None:
        self.whole = model
        self._body = model.get_decoder()
        self._output: Callable[..., Any] = dict
        for module in model.modules():
            module.split_model = self
        model.config._attn_implementation = IMPLEMENTATION

    def body(self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        """Returns the last hidden rows of a flat batch, with `attend` as every layer's attention."""
        self.attend = attend
        output = self._body(input_ids=tokens[None].long(), position_ids=positions[None].long(), use_cache=False)
        self._output = type(output)
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Returns the logits of hidden rows.

        It runs the whole model with a body that only returns `hidden`, since soft-capping and scaling live around the
        head.
        """
        self._body.forward = partial(_answer, self._output(last_hidden_state=hidden[None]))
        try:
            tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            logits: torch.Tensor = self.whole(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del self._body.forward
        return logits.float().contiguous()


def _answer(output: Any, *_: Any, **__: Any) -> Any:
    return output
