"""Turns a query and a document into a reranker's tokens. Spellings of control tokens in either stay text."""

from typing import NamedTuple, Protocol

from config.errors import StartupError
from server.text.control_tokens import ControlTokens
from server.text.tokenizer import Tokenizer

# Qwen3's rerankers were trained on this prompt, and their first release has no template for it.
_YES_OR_NO = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ messages[0].content if messages | length > 2 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class EncodedPair(NamedTuple):
    """A query and a document as one list of tokens."""

    tokens: list[int]  # cut to the most that were asked for, unless that leaves nothing of the texts
    whole: int  # how many there were before
    second: int | None  # where those of the second type begin


class PairFormat(Protocol):
    """How a reranker wants a query and a document put together."""

    def encode(self, query: str, document: str, instruction: str | None, most: int) -> EncodedPair: ...


class _Separated:
    """Puts the two texts between the tokenizer's own special tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        self._control = ControlTokens(tokenizer, "")
        self._prompt = prompt
        sample = tokenizer.backend.encode("a", "a")
        query = [place for place, text in enumerate(sample.sequence_ids) if text == 0]
        document = [place for place, text in enumerate(sample.sequence_ids) if text == 1]
        self._opening = sample.ids[: query[0]]
        self._middle = sample.ids[query[-1] + 1 : document[0]]
        self._closing = sample.ids[document[-1] + 1 :]
        typed = "token_type_ids" in tokenizer.pretrained.model_input_names and 1 in sample.type_ids
        self._second = sample.type_ids.index(1) - len(query) if typed else None  # after a query of no tokens

    def encode(self, query: str, document: str, instruction: str | None, most: int) -> EncodedPair:
        """At most `most` tokens. The longer text is cut first, as in tokenizers."""
        first = self._text((self._prompt if instruction is None else instruction) + query)
        second = self._text(document)
        special = len(self._opening + self._middle + self._closing)
        room = max(2, most - special)
        half = (room + 1) // 2 if len(first) > len(second) else room // 2
        kept = min(len(first), max(room - len(second), half))
        return EncodedPair(
            tokens=self._opening + first[:kept] + self._middle + second[: room - kept] + self._closing,
            whole=special + len(first) + len(second),
            second=self._second + kept if self._second else self._second,
        )

    def _text(self, text: str) -> list[int]:
        return self._control.encode(self._control.escape(text))


class _Templated:
    """Renders the texts as messages in the roles `query` and `document`, after any instruction as the system's."""

    def __init__(self, tokenizer: Tokenizer, source: str, prompt: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._prompt = prompt
        self._control = ControlTokens(tokenizer, source)
        sample = self._render("probe-q", "probe-d", None)
        self.takes_pairs = "probe-q" in sample and "probe-d" in sample
        # The template's ending is the tokens that two different documents have in common after them.
        one = self._control.encode(self._render("a", "a", None))
        other = self._control.encode(self._render("a", "b", None))
        self._ending = 0
        for token, other_token in zip(reversed(one), reversed(other), strict=False):
            if token != other_token:
                break
            self._ending += 1

    def encode(self, query: str, document: str, instruction: str | None, most: int) -> EncodedPair:
        """At most `most` tokens. The template's own ending is kept, since the score is read there."""
        tokens = self._control.encode(self._render(query, document, instruction))
        length = min(len(tokens), max(most, self._ending + 1))
        kept = tokens[: length - self._ending] + tokens[len(tokens) - self._ending :]
        return EncodedPair(tokens=kept, whole=len(tokens), second=None)

    def _render(self, query: str, document: str, instruction: str | None) -> str:
        texts = {"system": self._prompt if instruction is None else instruction, "query": query, "document": document}
        messages = [
            {"role": role, "content": self._control.escape(text)}
            for role, text in texts.items()
            if text or role != "system"
        ]
        return str(self._tokenizer.pretrained.apply_chat_template(messages, chat_template=self._source, tokenize=False))


def find_pair_format(tokenizer: Tokenizer, prompt: str, templated: bool, asks_yes_or_no: bool) -> PairFormat:
    """Chooses how this reranker's pairs are put together.

    `prompt` is the model's default instruction. With `templated`, it uses its chat template if it has one.
    """
    source = tokenizer.pretrained.chat_template if templated else None
    if isinstance(source, str):
        own = _Templated(tokenizer, source, prompt)
        if own.takes_pairs:
            return own
    if asks_yes_or_no:
        return _Templated(tokenizer, _YES_OR_NO, prompt)
    if source:
        raise StartupError("Its chat template does not write messages in the roles query and document.")
    return _Separated(tokenizer, prompt)
