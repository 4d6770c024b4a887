import pytest

from tests.e2e.live import LiveServer

collect_ignore = ["cuda"]  # `make test-cuda-kernels` names that folder itself


@pytest.fixture(scope="session")
def server():
    """One server with default settings, for every test that leaves it as it found it."""
    with LiveServer() as live:
        yield live
