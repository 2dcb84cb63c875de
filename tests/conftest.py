import signal

import matplotlib
import pytensor
import pytest

from tests.datasets import ALL, DEFAULTS, EXACT, KINDS

matplotlib.use("Agg")


def _make_model_fixture(models):
    @pytest.fixture(params=list(models))
    def fixture(request):
        return models[request.param]

    return fixture


make_any, make_default, make_exact, make_kind = map(_make_model_fixture, (ALL, DEFAULTS, EXACT, KINDS))


@pytest.fixture
def interpreted():
    """Run PyTensor graphs in Python, which is much faster than compiling a graph that is evaluated a few times."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.fixture
def ctrl_c():
    """Install Python's default SIGINT handler, because a job that a shell starts in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)
