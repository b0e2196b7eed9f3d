"""Every tuned backend that this machine can run, for the one conformance suite."""

from contextlib import closing

import pytest

from forerun.backends.cpu import CpuBackend, isa
from tests.support.engines import GPU, new_backend

BACKENDS = {f"cpu-{path.name}": lambda name=path.name: CpuBackend(2, name) for path in isa.supported()}


INTERPRETED = ("row_count[gpu-Q4_K]",)
"""The ends of the names of the cases that the interpreter runs every time. It is too slow for all of them."""


def pytest_itemcollected(item):
    if item.name.endswith(INTERPRETED):
        item.add_marker(pytest.mark.interpreted)


@pytest.fixture(scope="session", params=[*BACKENDS, GPU])
def backend(request):
    with closing(new_backend("gpu") if request.param == "gpu" else BACKENDS[request.param]()) as backend:
        yield backend
