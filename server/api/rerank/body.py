"""The requests of reranking, as vLLM, Jina and Cohere have it, and of vLLM's scores."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from server.api.fields import Fields, PriorityField, shorthand
from server.errors import ApiError, unsupported
from server.inference.reranker import ScoreRequest

_MAX_PAIRS = 2048


class Document(Fields):
    text: str


def _text_of(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and "text" in document else document


_Text = Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | Document)]
_List = Annotated[list[_Text], Field(min_length=1, max_length=_MAX_PAIRS, fail_fast=True)]
_Texts = Annotated[_List, shorthand(lambda text: [text], str | _List)]


class _PairFields(PriorityField):
    """The fields that reranking and scoring share."""

    model: str | None = None
    instruction: str | None = Field(None, description="Replaces the model's own default prompt.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keeps this many tokens of each pair. -1 keeps as many as the model takes."
    )
    use_activation: Any = Field(None, description="Not supported: a score always has the model's own activation.")
    max_tokens_per_doc: Any = Field(None, description="Not supported: use truncate_prompt_tokens.")

    def _request(self, pairs: list[tuple[str, str]], param: str, max_tokens: int) -> ScoreRequest:
        """The internal request. `param` names the documents, and `max_tokens` is the most that the model takes."""
        if self.max_tokens_per_doc:
            raise unsupported("max_tokens_per_doc")
        if self.use_activation is False:
            raise unsupported("use_activation")
        truncate = max_tokens if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return ScoreRequest(
            model=self.model, pairs=pairs, param=param, instruction=self.instruction, truncate=truncate or None
        )


class RerankBody(_PairFields):
    """A request to order documents by how well they answer a query."""

    query: str
    documents: _Texts
    top_n: int = Field(0, ge=0, description="Gives only so many of the best. 0 gives all.")
    return_documents: bool = True

    def to_request(self, max_tokens: int) -> ScoreRequest:
        return self._request([(self.query, document) for document in self.documents], "documents", max_tokens)


class ScoreBody(_PairFields):
    """A request to score pairs of texts. A single `text_1` is paired with each of `text_2`."""

    text_1: _Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: _Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))

    def to_request(self, max_tokens: int) -> ScoreRequest:
        queries = self.text_1 * len(self.text_2) if len(self.text_1) == 1 else self.text_1
        if len(queries) != len(self.text_2):
            message = f"'text_1' has {len(queries)} texts, but must have one, or one for each of the {len(self.text_2)}"
            raise ApiError(400, f"{message} in 'text_2'.", "text_1")
        return self._request(list(zip(queries, self.text_2, strict=True)), "text_2", max_tokens)
