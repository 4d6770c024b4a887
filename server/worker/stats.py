"""Carries the workers' counters over from each to the next."""

from collections import Counter

from msgspec.structs import replace

from engine.messages import Stats


def emptied(stats: Stats) -> Stats:
    """What is left of a worker that has ended."""
    return replace(
        stats,
        prompt_tokens_per_second=0.0,
        running=0,
        waiting=0,
        used_blocks=0,
        cached_blocks=0,
        slabs=0,
        disk_pending_blocks=0,
    )


def accumulated(earlier: Stats, latest: Stats) -> Stats:
    launches = Counter(earlier.attention_launches)
    launches.update(latest.attention_launches)
    return replace(
        latest,
        preemptions=earlier.preemptions + latest.preemptions,
        draft_tokens=earlier.draft_tokens + latest.draft_tokens,
        accepted_draft_tokens=earlier.accepted_draft_tokens + latest.accepted_draft_tokens,
        attention_launches=dict(launches),
        disk_written_blocks=earlier.disk_written_blocks + latest.disk_written_blocks,
        disk_read_blocks=earlier.disk_read_blocks + latest.disk_read_blocks,
    )
