"""Features are those of each image alone, and neither they nor pixels pile up."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

from padless.config import ModelConfig, RunConfig
from padless.config.train import DistributedConfig
from padless.images import prefetch
from padless.images.identity import image_token_ids
from padless.model.loading import load_config
from padless.model.memory_estimate import MemoryEstimate
from padless.model.vision import features as module
from padless.model.vision.features import ImageFeatures, assign_owners
from padless.model.vision.tower import VisionTower, load_tower
from tests.building import ranks
from tests.pretend_gpu import CUDA, pretend_gpu
from tests.tiny_vision import load_chat, noise_png, save_tiny_vision


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("model"), "qwen3_vl")


def stored_images(folder, sizes):
    """Return a `ChatImages` with one image of each size, their keys, and each one's token ids."""
    images = load_chat(folder).images
    keys = [images.store.add(noise_png(seed, size)) for seed, size in enumerate(sizes)]
    return images, keys, [image_token_ids(key, images.shape(key).num_tokens) for key in keys]


def test_a_gpu_encodes_in_batches_and_keeps_on_the_host_what_exceeds_its_limit(folder):
    images, keys, ids = stored_images(folder, [(16, 16)] * 3 + [(16, 32)])
    load = partial(load_tower, ModelConfig(str(folder)))
    wanted = np.concatenate([ids[3][2:5], ids[0], ids[2][1:], ids[1][:1], ids[0][:2]])
    expected = ImageFeatures(images, load)(wanted)

    with mock.patch.object(ranks(), "device", CUDA), pretend_gpu():
        features, calls = ImageFeatures(images, lambda: load().place(CUDA, torch.float32), ranks()), []
        features.tower.register_forward_hook(lambda _, args, output: calls.append(len(output)))
        with mock.patch.object(module, "GPU_BYTES", 2 * len(ids[0]) * expected[0].nbytes):
            features.begin_step()
            features.fetch(keys)
        assert calls == [3 * len(ids[0]), len(ids[2]), len(ids[3])], "the second call checks the first"
        assert [kept.is_cpu for kept in features._features.values()] == [False, False, True, True]
        torch.testing.assert_close(features(wanted).cpu(), expected, atol=1e-3, rtol=0)


def test_a_tower_that_mixes_up_a_batch_encodes_one_image_at_a_time(folder):
    images, keys, ids = stored_images(folder, [(16, 16)] * 3)
    load, wanted = partial(load_tower, ModelConfig(str(folder))), np.concatenate(ids)
    expected = ImageFeatures(images, load)(wanted)
    with mock.patch.object(ranks(), "device", CUDA), pretend_gpu():
        features = ImageFeatures(images, lambda: load().place(CUDA, torch.float32), ranks())
        features.tower.register_forward_hook(lambda _, args, output: output.roll(len(ids[0]), 0))
        features.fetch(keys)
        torch.testing.assert_close(features(wanted).cpu(), expected, atol=1e-3, rtol=0)


def test_a_step_keeps_all_features_and_an_evaluation_only_the_latest(folder):
    images, keys, ids = stored_images(folder, [(16, 16)] * 3)
    features = ImageFeatures(images, partial(load_tower, ModelConfig(str(folder))))

    def runs_for(*numbers):
        before = features.num_encoded
        for number in numbers:
            features(ids[number])
        return features.num_encoded - before

    with mock.patch.object(module, "EVALUATION_BYTES", 0):
        assert runs_for(0, 0, 1, 0) == 3
        features.fetch(keys)
        assert runs_for(0, 1, 2) == 0, "a batch's features should stay while it is scored"
        features.begin_step()
        assert runs_for(0, 1, 2, 0, 1) == 3
        features.end_step()
        assert runs_for(1) == 1


def test_only_a_few_images_are_decoded_ahead():
    loaded = []
    pixels = prefetch.Prefetcher(lambda key: loaded.append(key) or -key)
    pixels.expect(range(100))
    assert [pixels(0), pixels(1), pixels(50)] == [0, -1, -50]
    for future in pixels.started.values():
        future.result()
    assert sorted(loaded) == [*range(2 + prefetch.AHEAD), 50]


def test_images_go_to_the_ranks_that_hold_or_want_them_in_equal_shares():
    assert assign_owners([[1, 2], [3, 4]]) == {1: 0, 2: 0, 3: 1, 4: 1}
    assert assign_owners([[1, 2, 3, 4], []]) == {1: 0, 2: 0, 3: 1, 4: 1}
    assert assign_owners([[1, 2], [1, 3]], held=[set(), {2, 9}], decoded=[{3}, set()]) == {1: 1, 2: 1, 3: 0}


def test_a_tower_loads_with_an_adapters_changes_to_it(folder, tmp_path):
    stock = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    config = peft.LoraConfig(target_modules=["qkv", "q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(stock, config)).save_pretrained(tmp_path)
    expected = VisionTower(adapted.merge_and_unload()).state_dict()
    assert any(not t.equal(expected[n]) for n, t in load_tower(ModelConfig(str(folder))).state_dict().items())
    torch.testing.assert_close(load_tower(ModelConfig(str(tmp_path))).state_dict(), expected)


def test_the_memory_estimate_has_a_whole_tower_on_each_gpu_and_shards_its_optimizer_state(folder):
    source = ModelConfig(str(folder))
    size = sum(map(torch.numel, load_tower(source).parameters()))

    def state_bytes(has_images, train_vision=False):
        cfg = RunConfig(
            model=replace(source, train_vision=train_vision), distributed=DistributedConfig("fsdp")
        )
        estimate = MemoryEstimate.from_config(cfg, load_config(source), torch.bfloat16, 4, False, has_images)
        return estimate.state_bytes

    assert state_bytes(True) - state_bytes(False) == 2 * size
    assert state_bytes(True, train_vision=True) - state_bytes(True) == (4 + 2 + 12 // 4) * size
