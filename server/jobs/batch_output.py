"""Words the lines of a batch's output and error files."""

import uuid

import msgspec
from msgspec import Raw, Struct, field

from server.jobs.batch_input import Line
from server.jobs.own_call import Answer
from server.store.batch import BatchInputTokens, BatchOutputTokens, BatchUsage
from server.store.batches import LineResult

# The code and the message of a line that has no result, by how its batch ended.
UNANSWERED = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request had ended."),
    "expired": ("batch_expired", "This request had not ended when the batch's completion window did."),
    "completed": ("file_quota_exceeded", "The results had filled this key's quota (file-store-bytes)."),
}


class _Usage(BatchUsage):
    """Of any endpoint. Those other than Responses have their own names."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: BatchInputTokens | None = None
    completion_tokens_details: BatchOutputTokens | None = None


class _Reply(Struct):
    usage: _Usage = field(default_factory=_Usage)


def new_request_id() -> str:
    return f"batch_req_{uuid.uuid4().hex}"


def answered(line: Line, request_id: str, answer: Answer) -> LineResult:
    """A refusal goes to the error file, with its status and its body."""
    if answer.too_large:
        return unanswered(line, "response_too_large", "The reply to this request is too large for a batch's file.")
    try:
        used = msgspec.json.decode(answer.body, type=_Reply).usage
    except msgspec.DecodeError:
        return unanswered(line, "server_error", "The server met an internal error.")
    usage = BatchUsage(
        used.input_tokens + used.prompt_tokens,
        used.output_tokens + used.completion_tokens,
        used.total_tokens,
        used.prompt_tokens_details or used.input_tokens_details,
        used.completion_tokens_details or used.output_tokens_details,
    )
    response = {"status_code": answer.status, "request_id": request_id, "body": Raw(answer.body)}
    return LineResult(line.number, answer.status != 200, _line(request_id, line, response, None), usage)


def unanswered(line: Line, code: str, message: str) -> LineResult:
    error = {"code": code, "message": message}
    return LineResult(line.number, True, _line(new_request_id(), line, None, error), BatchUsage())


def reserved_bytes(line: Line) -> int:
    """The room that is kept for the line until it has a result, so that the error file can always name it."""
    return _UNANSWERED_BYTES + len(msgspec.json.encode(line.custom_id))


def _line(request_id: str, line: Line, response: object, error: object) -> bytes:
    fields = {"id": request_id, "custom_id": line.custom_id, "response": response, "error": error}
    return msgspec.json.encode(fields) + b"\n"


_UNANSWERED_BYTES = max(len(unanswered(Line(0, "", "", b"", 0, 0), *error).line) for error in UNANSWERED.values())
