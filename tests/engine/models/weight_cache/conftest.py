import pytest

from tests.engine.families import family_model
from tests.engine.models.weight_cache.caching import answer, start


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Three layers, of which the first and the last have five experts."""
    folder = tmp_path_factory.mktemp("model")
    family_model(folder, "qwen3_moe")
    return folder


@pytest.fixture(scope="package")
def expected(model):
    return answer(start(model, "off")[0])


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
