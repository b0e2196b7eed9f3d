from contextlib import closing
from functools import partial

import pytest

from forerun.engine import Engine
from tests.support.engines import GPU, new_backend
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module", params=["reference", "cpu", GPU])
def backend(request):
    with closing(new_backend(request.param)) as backend:
        yield backend


@pytest.fixture(scope="module")
def model(backend):
    return tiny_model(backend, "qwen2", context=1024)


@pytest.fixture(scope="module")
def new_engine(backend, model):
    return partial(Engine, backend, model, context=1024)
