"""A real server in two stages, whose last stage hangs and then breaks."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.e2e.live import LiveServer
from tests.e2e.streams import TEXT, streamed
from tests.e2e.tiny_model import write_tiny_model

PLAIN = {"prompt": [5, 6, 7], "max_tokens": 100, "ignore_eos": True, "temperature": 1, "top_k": 0, "seed": 7}
REQUESTS = [PLAIN | {"n": 2, "logprobs": 1}, PLAIN | {"structured_outputs": {"regex": "([a-f][0-9] ){40}"}}]
ENDINGS = {"hang": "made no progress for 3 seconds", "break": "is unusable after ValueError('sabotaged')"}


def test_a_stage_that_hangs_or_breaks_is_named_and_replaced_and_its_streams_go_on_unchanged(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("tiny"), layers=2)
    switches = tmp_path_factory.mktemp("switches")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "sabotage"), os.environ.get("PYTHONPATH")]))
    flags = ["--stall-timeout", 3, "--threads", 2, "--pipeline-parallel-size", 2]
    with LiveServer(model, flags, {"PYTHONPATH": path, "SABOTAGE": str(switches)}) as server:
        expected = [streamed(server, TEXT, request) for request in REQUESTS]
        for fault in ENDINGS:
            (switches / "last-stage").write_text(fault)
            with ThreadPoolExecutor(len(REQUESTS)) as pool:
                assert list(pool.map(lambda request: streamed(server, TEXT, request), REQUESTS)) == expected

        for lost, ending in zip(server.events("stage_lost"), ENDINGS.values(), strict=True):
            assert lost["stage"] == 1 and f"Stage 1, in the worker, {ending}" in lost["message"]
        deaths = [(died["message"], died["failed_requests"]) for died in server.events("worker_died")]
        assert deaths == [("The worker process lost one of its stages.", 0)] * 2
        assert server.stats()["used_blocks"] == 0
