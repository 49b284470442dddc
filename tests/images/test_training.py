"""The vision tower runs once for each image, and if trained it gets the stock model's gradient."""

import os
import sys
from itertools import product

import pytest

from tests.images import training
from tests.images.cases import VisionCase
from tests.recipes.forked import ForkedRanks
from tests.recipes.lab import finish
from tests.tiny_vision import FAMILIES, save_tiny_vision


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_towers_gradient_is_the_stock_models_at_a_budget_below_one_image(family, tmp_path):
    case = VisionCase(tmp_path, family)
    learner, expected = training.build_learner(case, trains_tower=True)
    runs = training.assert_exact(case, learner, expected, training.below_one_image(case))
    assert runs == 2 * training.NUM_IMAGES, "once for the features, and once for their gradient"


def test_two_ranks_divide_the_images_and_make_the_stock_models_update(tmp_path):
    """Set PADLESS_ALL_FAMILIES to run every family both replicated and sharded."""
    modes = [("gemma3", "fsdp"), ("qwen3_vl", "ddp")]
    if os.environ.get("PADLESS_ALL_FAMILIES"):
        modes = list(product(FAMILIES, ["fsdp", "ddp"]))
    for family in dict(modes):
        save_tiny_vision(tmp_path / family, family)
    cases = map(":".join, modes)
    finish(ForkedRanks([sys.executable, training.__file__, str(tmp_path), *cases], tmp_path, 2))
