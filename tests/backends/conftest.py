"""Every tuned backend that this machine can run, for the one conformance suite."""

from contextlib import closing

import pytest

from forerun.backends.cpu import CpuBackend, isa

BACKENDS = {f"cpu-{path.name}": lambda name=path.name: CpuBackend(2, name) for path in isa.supported()}


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    with closing(BACKENDS[request.param]()) as backend:
        yield backend
