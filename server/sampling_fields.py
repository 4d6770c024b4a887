"""The range of each sampling value that has a default, whether a request, the operator or the model gives it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Fields(BaseModel):
    """Part of a request's body: null means absent, unknown fields are ignored, and numbers are finite."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class SamplingFields(Fields):
    max_tokens: int | None = Field(None, ge=0, description="Clamped to the room that the prompt leaves.")
    temperature: float | None = Field(None, ge=0, le=100, description="0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 turn it off.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
