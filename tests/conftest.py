import gc
import os

import pytest

from tests.e2e.live import LiveServer

collect_ignore = ["cuda"]  # `make test-cuda-kernels` names that folder itself

# Test processes and their servers share the cores. While one of torch's threads waits for a core, the others spin, for
# far longer than small tensors take. torch reads these as it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each full collection walks all that torch and transformers have imported, so have them seldom.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def server():
    """One server with default settings, for every test that leaves it as it found it."""
    with LiveServer() as live:
        yield live
