"""Fixtures that the end-to-end tests share."""

import pytest

from tests.e2e.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
