"""Steps of a stage's layers: one that shows which calls it makes, and some that compare its graphs with those."""

import torch

from engine.startup.checks.findings import Findings, KernelError, Limits, blaming, row_errors, same_bits
from engine.startup.checks.recording import RecordingBackend
from engine.startup.checks.steps import Chunk, ScratchSequences, Step
from engine.startup.model_part import ModelPart

_PROMPT_TOKENS = 30  # the decodes after it cross a block's end
_PADDED_DECODE, _PADDED_PROMPT = 4, 32  # the rows that these steps' graphs have


def rehearse(part: ModelPart, backend: RecordingBackend) -> int | None:
    """Takes one token through the layers, so that the back end notes each call. Returns the width of any logits."""
    model = part.model
    batch = _sequences(part, backend.torch_device).batch([Chunk(0, 0, 1)])
    with backend.rehearsal(), blaming("the model's first step"):
        hidden = part.run(batch, backend.torch_device)
        if model.draft_head:
            model.draft_head.logits(model.draft_head.forward(batch, hidden), part.vocabulary // 2)
        return model.logits(hidden).shape[1] if part.ends_model else None


def check_replays(part: ModelPart, backend: RecordingBackend, limits: Limits, findings: Findings) -> None:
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
    device = backend.torch_device

    def run(replayed: bool) -> list[torch.Tensor]:
        sequences = _sequences(part, device)
        with backend.plain_launches():
            _take_step(part, sequences, opening, device)
            if not replayed:
                return [_take_step(part, sequences, step, device) for step in steps]
        return [_take_step(part, sequences, step, device) for step in steps]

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


def _sequences(part: ModelPart, device: torch.device) -> ScratchSequences:
    return ScratchSequences(part.layout, device, part.vocabulary, len(part.spec.adapters))


def _take_step(part: ModelPart, sequences: ScratchSequences, step: Step, device: torch.device) -> torch.Tensor:
    """Returns every row's last hidden state on the host, and after a decode's those of any MTP head."""
    batch = sequences.batch(step)
    rows = sum(chunk.width for chunk in step)
    model = part.model
    hidden = part.run(batch, device).clone()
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
