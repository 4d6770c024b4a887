"""What a response repeats of its request."""

import time
import uuid
from typing import Any

from server.api.responses import reply
from server.api.responses.body import ResponsesBody
from server.inference.generation import Generation

_COPIED = {
    *("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "parallel_tool_calls"),
    *("top_logprobs", "max_tool_calls", "safety_identifier", "prompt_cache_key", "background"),
}


def new_response(generation: Generation, body: ResponsesBody, is_open: bool) -> reply.Response:
    """Skipped tools are left out, since the model never saw them. `is_open` asks for Open Responses to the letter."""
    sampling, wanted = generation.jobs[0].sampling, body.text.format
    format: dict[str, Any] = {"type": wanted.type}
    if wanted.type == "json_schema":
        format = wanted.model_dump(by_alias=True, exclude_none=not is_open) | ({"schema": None} if is_open else {})
    return reply.Response(
        id=f"resp_{uuid.uuid4().hex}",
        created_at=int(time.time()),
        model=generation.model_name,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        tools=[tool.echo() for tool in body.tools if tool.is_offered],
        tool_choice=body.tool_choice.echo(),
        text={"format": format} | body.text.model_dump(include={"verbosity"}, exclude_none=True),
        reasoning={"effort": body.effort, "summary": None},
        **body.model_dump(include=_COPIED),
    )
