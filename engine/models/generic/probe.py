"""Proves at start, on a few tokens, that a model computes the same with paged attention as with its own.

That holds if each layer asks once for attention of a form that we have, and if nothing else carries anything from
one row to another. The probe answers for attention with a function of each row alone, so that all of the model
must be one too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from config.errors import StartupError, first_line
from engine.models.generic.split import IMPLEMENTATION, SplitModel, dispatch
from engine.models.layers.attention import Attention
from engine.models.refusals import refusal
from engine.models.spec import ModelSpec

_WITH_MASKS = "octavo_probe"
_UNDERSTOOD = {"scaling", "softcap", "sliding_window", "is_causal", "dropout", "position_ids", "use_cache"}
_FEATURES = {"s_aux": "sinks", "alibi": "ALiBi biases", "position_bias": "position biases"}


class ScoreRule(NamedTuple):
    """How a layer turns products of queries and keys into scores."""

    scale: float
    softcap: float | None


def _sampled_positions(context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns an early, a middle and the last position as queries, and every position as keys."""
    return torch.tensor([[0], [context // 2], [context - 1]]), torch.arange(context)[None]


def _sampled_mask(context: int) -> Callable[..., torch.Tensor]:
    """Returns a mask builder for transformers that evaluates the model's mask only at the sampled positions."""

    def build(mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
        zero = torch.tensor(0)
        return mask_function(zero, zero, *_sampled_positions(context))[None, None]

    return build


class _CheckingAttention:
    """Stands in for attention during one pass, and refuses any call that paged attention could not answer."""

    def __init__(self, spec: ModelSpec, context: int, masks: bool) -> None:
        self._spec = spec
        self._context = context
        self._masks = masks
        self._layers = [each for each in spec.attentions if isinstance(each, Attention)]
        self.scores: list[ScoreRule] = []

    def __call__(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> torch.Tensor:
        spec = self._spec
        rows = query.shape[2]
        layer = self._layers[min(len(self.scores), len(self._layers) - 1)]
        shapes = [list(x.shape) for x in (query, key, value)]
        expected = [[1, heads, rows, layer.head_size] for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
        if shapes != expected:
            raise refusal(spec.family, f"its queries, keys and values have the shapes {shapes}, not {expected}")
        if reason := self._objection(module, attention_mask, options):
            raise refusal(spec.family, reason)
        scale = options.get("scaling")
        self.scores.append(ScoreRule(layer.head_size**-0.5 if scale is None else float(scale), options.get("softcap")))
        key, value = (x.repeat_interleave(layer.heads // layer.kv_heads, dim=1) for x in (key, value))
        return (value + (query.tanh() + key.tanh()) * value.abs().mean(-1, keepdim=True)).transpose(1, 2).contiguous()

    def _objection(self, module: Any, mask: torch.Tensor | None, options: dict[str, Any]) -> str | None:
        """Returns why paged attention cannot do what this call asks, or None if it can."""
        for name, option in options.items():
            if name not in _UNDERSTOOD and option is not None and option is not False:
                return f"its attention takes {_FEATURES.get(name, f'the argument {name!r}')}, unlike paged attention"
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            return "its attention is not causal"
        index = len(self.scores)
        context = self._context
        if index >= len(self._spec.layers):
            return f"its {index} layers ask for attention more than once each"
        window = min(self._layers[index].window or context, context)
        queries, keys = _sampled_positions(context)
        visible = (keys <= queries) & (keys > queries - window)
        masked_alike = mask is None or (self._masks and torch.equal(mask, visible[None, None]))
        if not masked_alike or min(options.get("sliding_window") or window, context) != window:
            return f"layer {index} masks attention otherwise than causally over the last {window} tokens"
        return None


def probe(model: SplitModel, spec: ModelSpec, context: int, tolerance: float) -> list[ScoreRule]:
    """Returns what each layer asks of attention, or raises StartupError."""
    try:
        return _probe(model, spec, context, tolerance)
    except StartupError:
        raise
    except Exception as error:
        raise refusal(spec.family, f"its code fails on a flat batch ({first_line(error)})") from error


def _probe(model: SplitModel, spec: ModelSpec, context: int, tolerance: float) -> list[ScoreRule]:
    def logits(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return model.head(
            model.body(tokens, positions.clamp(0, context - 1), _CheckingAttention(spec, context, masks=False))
        )

    def differ(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        return bool(((ours - theirs).std(1) > tolerance * theirs.std(1)).any())

    tokens = torch.arange(1, 7) * spec.vocab_size // 8
    AttentionInterface.register(_WITH_MASKS, dispatch)
    AttentionMaskInterface.register(_WITH_MASKS, _sampled_mask(context))
    model.whole.config._attn_implementation = _WITH_MASKS
    model.attend = checker = _CheckingAttention(spec, context, masks=True)
    expected = model.whole(input_ids=tokens[None, : min(3, context)], use_cache=False).logits[0]
    model.whole.config._attn_implementation = IMPLEMENTATION

    if len(checker.scores) != len(spec.layers):
        raise refusal(spec.family, f"only {len(checker.scores)} of its {len(spec.layers)} layers use attention")
    if expected.shape[1] != spec.vocab_size:
        raise refusal(spec.family, f"it gives {expected.shape[1]} logits for a vocabulary of {spec.vocab_size}")
    if not expected.isfinite().all():
        raise refusal(spec.family, "its logits are not finite numbers once its matrices are packed")
    if differ(logits(tokens[: len(expected)], torch.arange(len(expected))), expected):
        raise refusal(spec.family, "it computes otherwise when it is given positions and its head runs apart")
    # Tokens 1 and 2 of the same sequence, between two other sequences, of which one is at the context's end.
    mixed = logits(tokens[[3, 4, 1, 2, 5]], torch.tensor([context - 2, context - 1, 1, 2, 0]))
    if differ(mixed[2 : 1 + len(expected)], expected[1:]):
        raise refusal(spec.family, "tokens in one batch affect one another outside attention")
    return checker.scores
