"""Steps of a whole loaded model: one that shows which calls it makes, and some that compare its graphs with those."""

from dataclasses import dataclass

import torch

from cache.layout import CacheLayout
from engine.models.interface import LanguageModel
from engine.startup.checks.findings import Findings, KernelError, Limits, blaming, row_errors, same_bits
from engine.startup.checks.recording import RecordingBackend
from engine.startup.checks.steps import Chunk, ScratchSequences, Step

_PROMPT_TOKENS = 30  # the decodes after it cross a block's end
_PADDED_DECODE, _PADDED_PROMPT = 4, 32  # the rows that these steps' graphs have


@dataclass(frozen=True, kw_only=True)
class CheckedModel:
    """A loaded model that generates, with what its steps need."""

    model: LanguageModel
    layout: CacheLayout
    vocabulary: int  # that may be drawn
    adapters: int
    has_graphs: bool

    def sequences(self, device: torch.device) -> ScratchSequences:
        return ScratchSequences(self.layout, device, self.vocabulary, self.adapters)


def rehearse(checked: CheckedModel, backend: RecordingBackend) -> int:
    """Takes one token through the model, so that the back end notes each call. Returns the width of the logits."""
    model = checked.model
    batch = checked.sequences(backend.torch_device).batch([Chunk(0, 0, 1)])
    with backend.rehearsal(), blaming("the model's first step"):
        hidden = model.forward(batch, [0])
        if model.draft_head:
            model.draft_head.logits(model.draft_head.forward(batch, hidden), checked.vocabulary // 2)
        return model.logits(hidden).shape[1]


def check_replays(checked: CheckedModel, backend: RecordingBackend, limits: Limits, findings: Findings) -> None:
    """Raises KernelError unless steps from graphs, whole and in pieces, give what plain launches give."""
    prompt = max(1, min(_PROMPT_TOKENS, limits.step_tokens - 1))
    opening = [Chunk(0, 0, prompt), Chunk(1, 0, 1)]
    decodes = [
        [Chunk(0, prompt, 1), Chunk(1, 1, 1), Chunk(2, 0, 1)],
        [Chunk(2, 1, 1), Chunk(0, prompt + 1, 2)],
        [Chunk(1, 2, 1)],
        [Chunk(0, prompt + 3, 1)],
    ]
    # Prompts come last, since their padding may round otherwise, and the decodes would inherit that.
    prompts = [[Chunk(0, prompt + 4, 1), Chunk(1, 3, prompt)], [Chunk(2, 2, max(1, prompt - 7))]]
    steps = decodes + prompts

    def run(replayed: bool) -> list[torch.Tensor]:
        sequences = checked.sequences(backend.torch_device)
        with backend.plain_launches():
            _take_step(checked.model, sequences, opening)
            if not replayed:
                return [_take_step(checked.model, sequences, step) for step in steps]
        return [_take_step(checked.model, sequences, step) for step in steps]

    with blaming("a step from a graph"):
        expected = run(replayed=False)
        found = run(replayed=True)
    exact_decodes = findings.is_exact_up_to(_PADDED_DECODE)
    exact_prompts = findings.is_exact_up_to(_PADDED_PROMPT)
    for step, one, other in zip(steps, found, expected, strict=True):
        name = "a decode's graph" if step in decodes else "a prompt's graphs"
        is_exact = exact_decodes if step in decodes else exact_prompts
        if not _agree(row_errors(one, other), is_exact, limits.rounding()):
            raise KernelError(f"the result of {name} differs from that of plain launches")
        if is_exact and not same_bits(one, other):
            findings.note_varying(name, len(one))
    findings.cases += 1


def _take_step(model: LanguageModel, sequences: ScratchSequences, step: Step) -> torch.Tensor:
    """Returns every row's last hidden state on the host, and after a decode's those of any MTP head."""
    batch = sequences.batch(step)
    rows = sum(chunk.width for chunk in step)
    hidden = model.forward(batch, list(range(rows))).clone()
    if model.draft_head and rows == len(step) and all(chunk.start for chunk in step):
        hidden = torch.cat([hidden, model.draft_head.forward(batch, hidden)])
    return hidden.float().cpu()


def _agree(errors: torch.Tensor, is_exact: bool, rounding: float) -> bool:
    """Whether rows with these errors are the same results.

    Where padding changes a kernel's rounding, all layers magnify that, and a near tie can give a row other experts.
    """
    if is_exact:
        return bool((errors <= 8 * rounding).all())
    return bool(errors.isfinite().all()) and int((errors > 32 * rounding).sum()) <= len(errors) // 2
