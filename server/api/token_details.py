"""What a reply tells of its tokens: their logprobs in OpenAI's shape, and vLLM's further details."""

from dataclasses import dataclass

from msgspec import Struct
from pydantic import Field

from engine.sampling import Logprob
from server.api.fields import Fields
from server.inference.choice import PreparedPrompt
from server.text.tokenizer import Tokenizer

MAX_TOP_LOGPROBS = 20


class TokenLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class RankedToken(Struct):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[int, RankedToken] | None]


class DetailFields(Fields):
    """The fields by which a request asks for details of its tokens."""

    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="Alternatives for each token.")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, a token is spelled token_id:123.")
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS, description="llama.cpp's way to ask for logprobs.")


def finite(logprob: float) -> float:
    """A logprob that JSON can hold. JSON has no infinity, and OpenAI's stand-in for it is -9999."""
    return logprob if logprob > -9999.0 else -9999.0


@dataclass(frozen=True)
class TokenWording:
    """Spells out tokens and their logprobs for a reply."""

    tokenizer: Tokenizer
    as_ids: bool = False

    def label(self, token: int) -> str:
        """A token's text or, for part of a character, its bytes: two such tokens must not look alike."""
        if self.as_ids:
            return f"token_id:{token}"
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def chosen(self, token: int, logprob: Logprob) -> ChosenToken:
        """The entry for a token of the reply, with its likeliest alternatives."""
        alternatives = [
            TokenLogprob(self.label(other), finite(value), self._bytes(other)) for other, value in logprob.top
        ]
        return ChosenToken(self.label(token), finite(logprob.value), self._bytes(token), alternatives)

    def of_prompt(self, prompt: PreparedPrompt, alternatives: int) -> PromptLogprobs:
        """An entry for each token of a prompt, which lists it and then its alternatives. The first token's is None."""
        entries: PromptLogprobs = [None]
        for token, logprob in zip(prompt.tokens[1:], prompt.prompt_logprobs or [], strict=True):
            entry = {token: RankedToken(finite(logprob.value), logprob.rank, self.label(token))}
            for rank, (other, value) in enumerate(logprob.top[:alternatives], 1):
                entry.setdefault(other, RankedToken(finite(value), rank, self.label(other)))
            entries.append(entry)
        return entries

    def _bytes(self, token: int) -> list[int]:
        return list(self.tokenizer.token_bytes(token))
