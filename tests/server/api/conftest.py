import pytest

from tests.server.scripted import ScriptedServer


@pytest.fixture(scope="module")
def scripted(byte_level):
    with ScriptedServer(byte_level) as server:
        yield server
