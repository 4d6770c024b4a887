"""Chooses the most tokens in one step, where `--max-num-batched-tokens` leaves that to the device. Needs no torch."""

from config.settings import Settings
from engine.kernels.gpu import Gpu

_LEAST_TOKENS = 512  # enough for a CPU, and for a card whose memory is better spent on the cache
# A wider step spreads its fixed cost and the reading of each expert over more rows, and takes more memory for them.
# The card's whole memory decides, so that neither other processes nor a limit on the memory can change the budget.
_TOKENS_FROM_BYTES = {10 * 2**30: 1024, 20 * 2**30: 2048, 60 * 2**30: 4096}


def step_tokens(settings: Settings, gpu: Gpu | None) -> int:
    """The token budget of a step on this GPU or, without one, on the CPU."""
    if settings.max_num_batched_tokens is not None:
        return settings.max_num_batched_tokens
    card_bytes = (gpu.total_bytes or 0) if gpu else 0
    return max((tokens for least, tokens in _TOKENS_FROM_BYTES.items() if card_bytes >= least), default=_LEAST_TOKENS)
