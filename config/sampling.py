"""The sampling values that have a default, and their ranges. Requests, settings and the worker derive from this."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field


@dataclass(frozen=True, kw_only=True)
class SamplingRules:
    """How a token is drawn.

    The defaults are the API's, which a model's generation config and then the operator may replace.
    """

    temperature: Annotated[float, Field(ge=0, le=100, description="0 is greedy.")] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, description="0 and -1 turn it off.")] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0


# The same as fields for pydantic's `create_model`, each of which may be left out.
OPTIONAL_RULES: dict[str, Any] = {
    name: (Annotated[kind.__origin__ | None, *kind.__metadata__], None)
    for name, kind in SamplingRules.__annotations__.items()
}
