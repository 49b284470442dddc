"""The start-up check of images decides between packed rows, padded rows and stopping."""

from functools import cache

import pytest
import torch

from padless.config import ModelConfig
from padless.errors import UserError
from padless.kernels import segment_attention
from padless.kernels.segment_attention import CPU_FLASH, PORTABLE
from padless.model import heads, select_kernels
from padless.model.heads import Policy
from padless.model.loading import load_model
from padless.model.select_kernels import IMAGES, FastPathChecks
from padless.model.vision import self_check
from padless.model.vision.self_check import ImageRun
from padless.run.startup_checks import select_fast_paths
from tests.building import ranks
from tests.images.cases import FIRST, tokenise
from tests.tiny_vision import FAMILIES, load_chat, save_tiny_vision


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda family: save_tiny_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def no_kernel_checks(monkeypatch):
    """Skip the checks of attention on random inputs, which take longer than all the rest."""
    monkeypatch.setattr(select_kernels, "check_attention", lambda *_: 0.0)


def start(folder, required=True, **options):
    source, chat, checks = ModelConfig(str(folder)), load_chat(folder), FastPathChecks(ranks())
    policy, images = Policy(load_model(source), None), ImageRun(source, chat, required)
    return select_fast_paths(policy, checks, torch.float32, 2048, images=images, **options), checks, chat


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_with_shared_prefixes_and_split_sequences(family, folders, no_kernel_checks):
    paths, checks, _ = start(folders(family))
    assert (paths.layout.name, paths.splits_sequences, checks.refused) == ("shared_prefix", True, {})
    assert bool(paths.layout.three_axis_positions) == family.startswith("qwen")


def test_an_unknown_mask_gives_padded_rows_or_refuses_a_later_image(folders, no_kernel_checks, monkeypatch):
    monkeypatch.setattr(heads, "bidirectional_layers", lambda _: None)
    paths, _, _ = start(folders("gemma3"))
    assert paths.layout.name == "per_microbatch" and "after an image" in paths.why_not_faster
    with pytest.raises(
        UserError, match="padding=packed is wrong for this model: its log-probs after an image"
    ):
        start(folders("gemma3"), padding="packed")

    paths, _, chat = start(folders("gemma3"), required=False)
    assert (paths.layout.name, paths.splits_sequences) == ("shared_prefix", True)
    with pytest.raises(UserError, match="padding=per_microbatch"):
        tokenise(chat, [FIRST])


def test_unknown_positions_stop_the_run(folders, no_kernel_checks, monkeypatch):
    monkeypatch.setattr(self_check, "has_three_axis_positions", lambda _: False)
    with pytest.raises(UserError, match="on images, even in padded rows"):
        start(folders("qwen3_5"))


def test_a_missing_processor_stops_only_a_run_that_has_images(tmp_path, no_kernel_checks):
    (save_tiny_vision(tmp_path) / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="Cannot load the image processor"):
        start(tmp_path)
    paths, checks, _ = start(tmp_path, required=False)
    assert paths.layout.name == "shared_prefix" and list(checks.refused) == [IMAGES]


def test_a_kernel_that_is_wrong_only_inside_images_is_not_used(folders, monkeypatch):
    plan_tiles = segment_attention.plan_tiles
    monkeypatch.setattr(segment_attention, "plan_tiles", lambda *given: plan_tiles(*given[:2], []))
    paths, checks, _ = start(folders("gemma3"))
    assert (paths.layout.name, paths.probe.policy.attention) == ("shared_prefix", PORTABLE)
    assert list(checks.refused) == [CPU_FLASH]
