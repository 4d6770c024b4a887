"""A real server, whose weight cache is spoiled while it is mapped and in use."""

import os

import pytest

from tests.e2e.live import LiveServer
from tests.e2e.streams import TEXT, streamed
from tests.e2e.tiny_model import write_tiny_model

BODY = {"prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": True, "logprobs": 2}


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(4096))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    with LiveServer(
        write_tiny_model(tmp_path_factory.mktemp("tiny")), ["--weight-cache", cache, "--threads", 1]
    ) as live:
        yield live


@pytest.mark.parametrize(
    ("spoil", "ending"), [(lambda path: os.truncate(path, 0), "Bus error"), (overwrite, "exited with status 1")]
)
def test_a_request_carries_on_after_one_restart_and_the_file_is_written_again(server, cache, spoil, ending):
    expected = streamed(server, TEXT, BODY)
    [path] = cache.glob("*/layer-0")
    intact = path.read_bytes()
    earlier_deaths = len(server.events("worker_died"))
    spoil(path)
    assert streamed(server, TEXT, BODY) == expected
    [death] = server.events("worker_died")[earlier_deaths:]
    assert ending in death["message"] and death["failed_requests"] == 0
    assert path.read_bytes() == intact
