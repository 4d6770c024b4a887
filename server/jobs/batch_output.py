"""Makes the lines of a batch's output and error files, and moves them from the records into those files."""

import contextlib
import uuid
from bisect import bisect

import msgspec
from msgspec import Raw

from server.errors import ApiError, openai_error
from server.inference.reply import Reply
from server.jobs.batch_input import Line
from server.store.batch import BatchInputTokens, BatchOutputTokens, BatchUsage, Ending
from server.store.batches import BatchRecord, LineResult, Written
from server.store.files import Files, ResultKind, result_file_id

_MOST_REPLY_BYTES = 256 << 20
_BEYOND_ANY_LINE = 2**62
# The code and the message of a line that has no result, by how its batch ended.
_UNANSWERED = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request had ended."),
    "expired": ("batch_expired", "This request had not ended when the batch's completion window did."),
    "completed": ("file_quota_exceeded", "The results had filled this key's quota (file-store-bytes)."),
}


def new_request_id() -> str:
    return f"batch_req_{uuid.uuid4().hex}"


async def answered(line: Line, request_id: str, reply: Reply) -> LineResult:
    """Reads a reply to its end, and makes it a line of the output file."""
    body = bytearray()
    async with contextlib.aclosing(reply.whole()) as pieces:
        async for piece in pieces:
            if len(body) > _MOST_REPLY_BYTES:
                message = "The reply to this request is too large for a batch's file."
                return _without_reply(line, "response_too_large", message)
            body += piece
    used = reply.usage
    usage = BatchUsage(
        input_tokens=used.prompt_tokens,
        output_tokens=used.completion_tokens,
        total_tokens=used.prompt_tokens + used.completion_tokens,
        input_tokens_details=BatchInputTokens(used.cached_tokens),
        output_tokens_details=BatchOutputTokens(used.reasoning_tokens),
    )
    response = {"status_code": 200, "request_id": request_id, "body": Raw(body)}
    return LineResult(line.number, failed=False, line=_json_line(request_id, line.custom_id, response), usage=usage)


def refused(line: Line, request_id: str, error: ApiError) -> LineResult:
    """Makes a request's error a line of the error file, with the status and the body that HTTP would give it."""
    response = {"status_code": error.status, "request_id": request_id, "body": openai_error(error)}
    text = _json_line(request_id, line.custom_id, response)
    return LineResult(line.number, failed=True, line=text, usage=BatchUsage())


def unanswered(line: Line, ending: Ending) -> LineResult:
    """The line of the error file for a request that had no result when its batch ended."""
    code, message = _UNANSWERED[ending]
    return _without_reply(line, code, message)


def reserved_bytes(line: Line) -> int:
    """The room that is kept for the line until it has a result, so that the error file can always name it."""
    return _UNANSWERED_BYTES + len(msgspec.json.encode(line.custom_id))


def _without_reply(line: Line, code: str, message: str) -> LineResult:
    text = _error_line(line.custom_id, code, message)
    return LineResult(line.number, failed=True, line=text, usage=BatchUsage())


def _error_line(custom_id: str, code: str, message: str) -> bytes:
    return _json_line(new_request_id(), custom_id, error={"code": code, "message": message})


def _json_line(request_id: str, custom_id: str, response: object = None, error: object = None) -> bytes:
    return msgspec.json.encode({"id": request_id, "custom_id": custom_id, "response": response, "error": error}) + b"\n"


_UNANSWERED_BYTES = max(len(_error_line("", code, message)) for code, message in _UNANSWERED.values())


class ResultFiles:
    """Moves a batch's results to its two files, a piece at a time, so that they are never on the disk twice.

    It writes the lines in the order of the input. After a restart it goes on from the last piece that was noted.
    """

    def __init__(self, files: Files, record: BatchRecord, written: Written) -> None:
        self._files = files
        self._record = record
        self.written = written

    async def write_among_results(self, unanswered: list[LineResult]) -> None:
        """Writes the next lines that have no result, and the results that come before the last of them."""
        while unanswered:
            results = await self._record.first_results(before=unanswered[-1].number)
            count = len(unanswered)
            if results:
                count = bisect(unanswered, results[-1].number, key=lambda each: each.number)
            await self._write(results, unanswered[:count])
            unanswered = unanswered[count:]

    async def write_remaining_results(self) -> None:
        while results := await self._record.first_results(before=_BEYOND_ANY_LINE):
            await self._write(results, [])

    async def _write(self, results: list[LineResult], unanswered: list[LineResult]) -> None:
        piece = sorted(results + unanswered, key=lambda each: each.number)
        output = [each.line for each in piece if not each.failed]
        errors = [each.line for each in piece if each.failed]
        written = Written(
            line=piece[-1].number,
            output_bytes=await self._append("output", self.written.output_bytes, output),
            error_bytes=await self._append("error", self.written.error_bytes, errors),
        )
        await self._record.note_written(written, len(unanswered))
        self.written = written

    async def _append(self, kind: ResultKind, size: int, lines: list[bytes]) -> int:
        """Adds the lines to a file of this size, and gives its new size."""
        data = b"".join(lines)
        if data:
            await self._files.write_at(result_file_id(self._record.id, kind), size, data)
        return size + len(data)
