from unittest import mock

import pytest

from tests.building import ranks
from tests.pretend_gpu import CUDA, pretend_gpu


@pytest.fixture
def gpu(request):
    """The pretend card, as the device of `tests.building`. An indirect parameter holds its settings."""
    with mock.patch.object(ranks(), "device", CUDA), pretend_gpu(**getattr(request, "param", {})) as card:
        yield card
