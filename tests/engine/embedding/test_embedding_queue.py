"""How embedding requests are cut into pieces, and how they share the worker with generation."""

from engine.messages import Caller, Embed, Embedded
from engine.workloads.embedding import EmbeddingQueue


class Bench:
    """A queue whose encoder answers with each input's first token, and takes three seconds on a clock of its own."""

    def __init__(self, *requests):
        self.now, self.pieces = 0.0, []
        self.queue = EmbeddingQueue(self.encode, 12, lambda: self.now)
        for request, inputs in enumerate(requests):
            self.queue.submit(Embed(request, inputs))

    def encode(self, inputs):
        self.now += 3
        self.pieces.append([len(each.tokens) for each in inputs])
        return [bytes(each.tokens[:1]) for each in inputs]


def test_pieces_are_bounded_with_their_padding_and_vectors_keep_the_inputs_order():
    bench = Bench([[place] * length for place, length in enumerate([1, 20, 4, 6, 1, 5, 2])])
    steps = [bench.queue.step(contested=False) for _ in range(4)]
    assert bench.pieces == [[20], [6, 5], [4, 2, 1], [1]]
    assert steps == [([], [])] * 3 + [([Embedded(0, bytes(range(7)))], [])]


def test_small_requests_share_a_piece_and_do_not_wait_for_a_large_one():
    bench = Bench([[0] * 12] * 50, [[1]], [[2, 2]])
    bench.queue.step(contested=False)
    assert bench.queue.step(contested=False) == ([Embedded(1, b"\1"), Embedded(2, b"\2")], [])
    bench.queue.abort(0)
    assert not bench.queue


def test_tenants_take_turns_and_priority_orders_only_a_tenants_own_requests():
    bench = Bench()
    for request, caller in enumerate([Caller("a", -1), Caller("a", -1), Caller("a", -2), Caller("b", 9)]):
        bench.queue.submit(Embed(request, [[0] * 12], caller=caller))
    assert [bench.queue.step(contested=False)[0][0].request for _ in range(4)] == [2, 3, 0, 1]


def test_generation_gets_as_much_time_as_the_embeddings():
    bench = Bench([[0] * 12] * 50)
    for _ in range(30):
        bench.queue.step(contested=True)
        bench.now += 1
    assert len(bench.pieces) == 10


def test_a_failed_piece_fails_only_the_requests_in_it():
    bench = Bench([[300] * 12, [1]], [[7]])
    done, [failure] = bench.queue.step(contested=False)
    assert (done, failure.request, failure.among_others) == ([], 0, False)
    assert "ValueError" in failure.message
    assert bench.queue.step(contested=False) == ([Embedded(1, b"\7")], [])
    assert not bench.queue


def test_requests_that_shared_a_failed_piece_are_to_be_sent_again():
    _, failures = Bench([[300]], [[7]]).queue.step(contested=False)
    assert [failure.among_others for failure in failures] == [True, True]
