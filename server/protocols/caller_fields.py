"""vLLM's fields for when a request runs and whose cached prefixes it finds. Every protocol takes them."""

from pydantic import Field

from server.sampling_fields import Fields


class PriorityField(Fields):
    priority: int = Field(0, ge=-(2**63), lt=2**63, description="Lower goes first, among one API key's requests.")


class CallerFields(PriorityField):
    cache_salt: str = Field("", description="Only requests with the same salt and API key share cached prefixes.")
