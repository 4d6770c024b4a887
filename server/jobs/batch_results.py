"""Moves a batch's results from the records to its two files, a piece at a time, so that they are never there twice."""

from bisect import bisect

from server.store.batches import BatchRecord, LineResult, Written
from server.store.files import Files, ResultKind, result_file_id

_BEYOND_ANY_LINE = 2**62


class ResultFiles:
    """Writes the lines in the order of the input. After a restart it goes on from the last piece that was noted."""

    def __init__(self, files: Files, record: BatchRecord, written: Written) -> None:
        self._files, self._record = files, record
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
