import pytest

from tests.building import ranks
from tests.pretend_gpu import CUDA, pretend_gpu


@pytest.fixture
def gpu(request, monkeypatch):
    """The pretend card, as the device of `tests.building`. An indirect parameter holds its settings."""
    monkeypatch.setattr(ranks(), "device", CUDA)
    with pretend_gpu(**getattr(request, "param", {})) as card:
        yield card
