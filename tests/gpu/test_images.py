"""Training on images on the GPU's kernels, through the self-test's checks of that."""

import pytest
import torch

from padless.engines.local.select_decoder import PLAIN_DECODERS
from padless.model import select_kernels
from padless.run import startup_checks
from padless.selftest import images
from tests.building import ranks


@pytest.mark.parametrize("family", images.MODELS)
def test_gradients_below_one_image_are_near_the_stock_models(family, gpu, monkeypatch):
    monkeypatch.setattr(images, "MODELS", {family: images.MODELS[family]})
    # Other tests cover these two start-up checks, which would take most of the time.
    monkeypatch.setattr(select_kernels, "check_attention", lambda *_: 0.0)
    monkeypatch.setattr(startup_checks, "select_decoder", lambda *_: PLAIN_DECODERS[0])
    for name, check in images.image_checks(ranks(), torch.bfloat16):
        if name.endswith("below one image"):
            check()
    assert gpu.calls["flash backward"]
