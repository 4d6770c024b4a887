"""Spells a request's bad words and its budget for thinking in tokens, for the worker."""

from dataclasses import replace

from engine.sampling import ThinkingBudget
from server.errors import ApiError
from server.inference.request import GenerationRequest
from server.text.chat_template import ChatTemplate
from server.text.reply_plan import ReplyPlan
from server.text.tokenizer import Tokenizer

_MOST_BAD_TOKENS = 1 << 14
_TAIL_TOKENS = 64  # of a plain prompt, in which to look for the tag that opens the thinking


def bad_word_tokens(tokenizer: Tokenizer, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """The runs of tokens that spell the bad words, each both as it starts a text and after a space."""
    spellings = set(words)
    for word in words:
        if word.strip():
            spellings |= {word.lstrip(), f" {word.lstrip()}"}
    encoded = {tuple(tokenizer.encode(spelling, add_special_tokens=False)) for spelling in spellings}
    runs = tuple(sorted(run for run in encoded if run))
    count = sum(map(len, runs))
    if count > _MOST_BAD_TOKENS:
        raise ApiError(400, f"'bad_words' makes {count} tokens, and may make at most {_MOST_BAD_TOKENS}.", "bad_words")
    return runs


def thinking_budget(
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    plan: ReplyPlan | None,
    prompt: list[int],
    request: GenerationRequest,
) -> ThinkingBudget | None:
    """The worker's rule that ends a reply's thinking. None where the model cannot think, or has no limit."""
    layout = plan.layout if plan else template and template.layout
    if request.thinking_budget is None or not layout or not layout.thinking:
        return None
    thinking = layout.thinking
    if not plan:
        tail = b"".join(map(tokenizer.token_bytes, prompt[-_TAIL_TOKENS:])).decode(errors="replace")
        thinking = replace(thinking, opened=tail.rstrip().endswith(thinking.opener))
    words = tokenizer.encode(request.thinking_budget_message, add_special_tokens=False)
    closing = [token for token in words if token not in tokenizer.added]  # the caller's text holds no control token
    closer = thinking.closer if layout.has_headers else f"\n{thinking.closer}"
    closing += tokenizer.encode(closer, add_special_tokens=False)
    return ThinkingBudget(
        tokens=request.thinking_budget,
        closing=tuple(closing),
        opener=thinking.opener,
        closer=thinking.closer,
        opened=thinking.opened,
        anywhere=layout.has_headers,
    )
