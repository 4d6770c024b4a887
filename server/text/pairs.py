"""Turns a query and a document into a reranker's tokens. Spellings of control tokens in either stay text."""

from itertools import takewhile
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


class Pair(NamedTuple):
    tokens: list[int]  # cut to the most that were asked for, unless that leaves nothing of the texts
    whole: int  # how many there were before
    second: int | None  # where those of the second type begin


class PairFormat(Protocol):
    def encode(self, query: str, document: str, instruction: str | None, most: int) -> Pair: ...


class _Separated:
    """Between the tokenizer's own special tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        self._control, self._prompt = ControlTokens(tokenizer, ""), prompt
        sample = tokenizer.backend.encode("a", "a")
        query, document = ([i for i, each in enumerate(sample.sequence_ids) if each == which] for which in (0, 1))
        self._opening, self._closing = sample.ids[: query[0]], sample.ids[document[-1] + 1 :]
        self._middle = sample.ids[query[-1] + 1 : document[0]]
        typed = "token_type_ids" in tokenizer.pretrained.model_input_names and 1 in sample.type_ids
        self._second = sample.type_ids.index(1) - len(query) if typed else None

    def encode(self, query: str, document: str, instruction: str | None, most: int) -> Pair:
        """The longer text is cut first, as in tokenizers."""
        first, second = self._text((self._prompt if instruction is None else instruction) + query), self._text(document)
        room = max(2, most - (own := len(self._opening + self._middle + self._closing)))
        kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
        tokens = self._opening + first[:kept] + self._middle + second[: room - kept] + self._closing
        return Pair(tokens, own + len(first + second), self._second and self._second + kept)

    def _text(self, text: str) -> list[int]:
        return self._control.encode(self._control.escape(text))


class _Templated:
    """As messages in the roles `query` and `document`, after any instruction as the system's."""

    def __init__(self, tokenizer: Tokenizer, source: str, prompt: str) -> None:
        self._tokenizer, self._source, self._prompt = tokenizer, source, prompt
        self._control = ControlTokens(tokenizer, source)
        self.takes_pairs = all(each in self._render("probe-q", "probe-d", None) for each in ("probe-q", "probe-d"))
        one, other = (reversed(self._control.encode(self._render("a", each, None))) for each in ("a", "b"))
        self._ending = len(list(takewhile(lambda both: both[0] == both[1], zip(one, other, strict=False))))

    def encode(self, query: str, document: str, instruction: str | None, most: int) -> Pair:
        """The template's own ending is kept, since the score is read there."""
        tokens = self._control.encode(self._render(query, document, instruction))
        kept = tokens[: min(len(tokens), max(most, self._ending + 1)) - self._ending]
        return Pair(kept + tokens[len(tokens) - self._ending :], len(tokens), None)

    def _render(self, query: str, document: str, instruction: str | None) -> str:
        texts = {"system": self._prompt if instruction is None else instruction, "query": query, "document": document}
        messages = [
            {"role": role, "content": self._control.escape(text)}
            for role, text in texts.items()
            if text or role != "system"
        ]
        return str(self._tokenizer.pretrained.apply_chat_template(messages, chat_template=self._source, tokenize=False))


def find_pair_format(tokenizer: Tokenizer, prompt: str, templated: bool, asks_yes_or_no: bool) -> PairFormat:
    """`prompt` is the model's default instruction. With `templated`, it uses its chat template if it has one."""
    source = tokenizer.pretrained.chat_template if templated else None
    if isinstance(source, str) and (own := _Templated(tokenizer, source, prompt)).takes_pairs:
        return own
    if asks_yes_or_no:
        return _Templated(tokenizer, _YES_OR_NO, prompt)
    if source:
        raise StartupError("Its chat template does not write messages in the roles query and document.")
    return _Separated(tokenizer, prompt)
