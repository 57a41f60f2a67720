import pytest
from simulated_cuda import simulated_cuda

from facenoise.engine.compiling import compiler_problem


@pytest.fixture
def gpu(monkeypatch):
    """The simulated device. DALI's decoder is not simulated, so it seems not to be installed."""
    monkeypatch.setattr("facenoise.training.build.has_dali", lambda: False)
    monkeypatch.setattr("facenoise.data.loading.loader.cores", lambda: 1)
    with simulated_cuda() as device:
        yield device
    compiler_problem.cache_clear()
