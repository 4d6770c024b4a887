"""Words a response whose one item is the model's summary of the history."""

from typing import Any

import msgspec

from server.api.block_writer import ReplyBlock
from server.api.responses import compaction, reply
from server.api.responses.reply import Event
from server.api.responses.stored import as_listed, item_id
from server.api.responses.writer import ResponseWriter, usage_of
from server.errors import ApiError
from server.text.delta import Delta


class CompactionWriter(ResponseWriter):
    def _advance(self, delta: Delta) -> list[Event]:
        return super()._advance(Delta(delta.index, delta.text, [], [], delta.finish))

    def _opened(self, block: ReplyBlock) -> list[Event]:
        return [reply.ItemEvent("response.output_item.added", block.index, self._item(block, ended=False))]

    def _grown(self, block: ReplyBlock, piece: str) -> list[Event]:
        return []

    def _item(self, block: ReplyBlock, ended: bool = True) -> reply.Item:
        return reply.CompactionItem(item_id("cmp", self._response.id, block.index), compaction.sealed(block.text))

    def _outcome(self) -> reply.Response:
        """A summary that met the limit on tokens is still better than none."""
        if not any(block.text.strip() for block in self._blocks):
            message = "Within the request's limits the model wrote no summary, so the history has not been compacted."
            raise ApiError(400, message, code="empty_summary")
        return self._completed()

    def _inputs(self) -> list[dict[str, Any]]:
        return compaction.kept(super()._inputs())


class CompactedWriter(CompactionWriter):
    """For the route that gives back the whole of the new history."""

    async def whole(self, choices: list[Delta]) -> reply.Compacted:
        self._advance(choices[0])
        response = self._outcome()
        output = [*as_listed(self._inputs(), response.id), *msgspec.to_builtins([*map(self._item, self._blocks)])]
        return reply.Compacted(response.id, response.created_at, output, usage_of(self._generation))
