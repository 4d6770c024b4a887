"""Block tables that belong to no request, for the self-check and the profiling step."""

from cache.attention import AttentionTable
from cache.layout import AttentionKind
from cache.pool import BlockPool
from cache.storage import SlabStorage
from cache.table import Table


def scratch_tables(storage: SlabStorage, groups: int, blocks: list[int]) -> list[Table]:
    tables = [AttentionTable(BlockPool(None, 1, storage), group, AttentionKind(0)) for group in range(groups)]
    for table in tables:
        table.blocks = blocks
    return list(tables)
