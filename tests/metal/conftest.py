import pytest

from tests.support.engines import new_backend


@pytest.fixture
def backend():
    return new_backend("metal")
