import pytest

from server.commands.bench.timing import Spread, read_reply
from server.commands.bench.workloads import STANDARD
from server.commands.client import ClientError
from tests.server.commands.bench.events import event, text


def reply_of(tokens, *pieces):
    return read_reply(0, [*pieces, (99, event(choices=[], usage={"completion_tokens": tokens}))], tokens)


def test_a_chunk_for_each_token_gives_the_gaps_between_chunks_even_where_a_token_has_no_text():
    reply = reply_of(3, (2, text("")), (3, text("a")), (7, text("b")), (8, text("", "length")))
    assert (reply.first_token, list(reply.gaps())) == (2, [1, 4])


def test_tokens_in_one_chunk_share_its_wait():
    reply = reply_of(5, (1, text("one")), (7, text(" two six ten")), (8, text(" end", "length")))
    assert list(reply.gaps()) == [2, 2, 2, 1]


def test_chunks_that_come_together_share_their_wait():
    assert list(reply_of(3, (1, text("a")), (5, text("b") + text("c"))).gaps()) == [2, 2]


def test_comments_and_spare_empty_chunks_are_not_tokens():
    reply = reply_of(2, (1, b": wait\n\n" + text("")), (4, text("a")), (5, text("")), (9, text("b")))
    assert (reply.first_token, list(reply.gaps())) == (4, [5])


def test_a_lone_token_without_text_comes_with_the_finish():
    reply = reply_of(1, (6, text("", "length")))
    assert (reply.first_token, list(reply.gaps())) == (6, [])


def test_a_chunk_in_two_pieces_comes_with_the_second():
    assert reply_of(1, (1, text("a")[:9]), (3, text("a")[9:])).first_token == 3


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [
        (text("a"), "`usage`"),
        (text("a") + event(usage={"completion_tokens": 1}), "1 tokens where 2 were asked for"),
        (event(error={"message": "out of memory"}), "out of memory"),
        (b"data: <html>\n", "not a completion"),
    ],
)
def test_a_stream_that_did_other_work_is_refused(stream, complaint):
    with pytest.raises(ClientError, match=complaint):
        read_reply(0, [(1, stream)], 2)


def test_the_99th_percentile_is_a_measured_value():
    assert Spread.in_ms([n / 1000 for n in range(200, 0, -1)]) == Spread(100.5, 198)
    assert Spread.in_ms([]) is None


def test_a_seed_changes_the_prompts_but_not_their_lengths():
    one, other = (STANDARD["agents"].bodies(seed) for seed in "ab")
    assert [len(body["prompt"]) for body in one] == [len(body["prompt"]) for body in other]
    assert len({tuple(body["prompt"][:2048]) for body in one + other}) == 2
    assert len({tuple(body["prompt"]) for body in one + other}) == 64
