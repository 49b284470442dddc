"""Compares updates that run the vision tower with the stock model's, on however many ranks there are.

`python training.py FOLDER FAMILY:ddp FAMILY:fsdp...` is one rank of a launch. FOLDER has the models.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.config import OptimizerConfig
from padless.errors import UserError
from padless.layout.inputs import Layout
from padless.learner import Learner
from padless.losses import sft_loss, token_weights
from padless.model.fsdp import ReplicatedModel, ShardedModel, unshard_tensor
from padless.model.heads import Policy
from padless.model.multimodal import TRAINED_TOWER, drop_kept_towers
from padless.model.vision.features import ImageFeatures
from padless.model.vision.tower import load_tower
from padless.model.vision.training import TrainedTower, require_input_gradients
from padless.optim import Optimizer
from tests.building import assert_matches, ranks
from tests.images.cases import VisionCase

NUM_IMAGES = 3  # distinct ones, in a `VisionCase`


def build_learner(case, trains_tower, sharded=False, frozen=()):
    """Return a learner, and the stock model's parameter for each of its masters."""
    policy = Policy(drop_kept_towers(case.policy().model), None)
    expected = {name: p for name, p in case.parameters.items() if not any(part in name for part in frozen)}
    for name, parameter in policy.model.named_parameters():
        parameter.requires_grad_(name in expected)
    tower = load_tower(case.source).requires_grad_(trains_tower)
    if trains_tower:
        require_input_gradients(policy.model)
    placement = policy, ranks(), torch.float32
    weights = ShardedModel(*placement, cpu_offload=False) if sharded else ReplicatedModel(*placement)
    features = ImageFeatures(case.chat.images, lambda: tower, ranks())
    if trains_tower:
        weights.add_tower(features := TrainedTower(case.chat.images, tower, weights))
        stock = dict(case.stock.model.named_parameters())
        expected |= {
            TRAINED_TOWER + tower.stored_keys[name]: stock[name] for name, _ in tower.named_parameters()
        }
    optimizer = Optimizer(weights, OptimizerConfig(lr=0.0), max_grad_norm=None)
    return Learner(weights, None, Layout("packed"), optimizer, image_features=features), expected


def assert_exact(case, learner, expected, budget, rows=range(5)):
    """Check an SFT update on some of the case's rows. Return the number of the tower's runs on all ranks."""
    batch, gradients = Batch.of([case.batch.sequences[row]] for row in rows), {}
    case.plan_with(learner, "shared_prefix", budget)

    def look(*_):
        for name, master in learner.weights.masters.items():
            whole = unshard_tensor(master.grad, ranks().device, torch.float32)
            gradients[name.removeprefix("model.")] = whole.cpu().clone()

    learner.image_features.begin_step()
    with learner.optimizer.parts[0].register_step_pre_hook(look):
        update = learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    loss = -torch.cat([case.logprobs[row] for row in rows]).mean()
    loss = loss + 0 * sum(parameter.sum() for parameter in expected.values())  # text does not reach the tower
    assert_matches(update, gradients, loss, expected)
    return sum(ranks().gather(learner.image_features.num_encoded))


def below_one_image(case):
    return int(np.count_nonzero(case.batch.sequences[0].tokens < 0)) - 1


def check_two_ranks(case, sharded):
    frozen_tower = build_learner(case, trains_tower=False, sharded=sharded)
    assert assert_exact(case, *frozen_tower, 999) == NUM_IMAGES
    assert assert_exact(case, *frozen_tower, 999, rows=[0, 2]) == 1, "the ranks should share one image"

    # Without images, no gradient would be needed from a frozen first block.
    trained = build_learner(case, trains_tower=True, sharded=sharded, frozen=["embed_tokens", "layers.0."])
    assert assert_exact(case, *trained, max(20, below_one_image(case))) == 2 * NUM_IMAGES
    assert assert_exact(case, *trained, 999, rows=[0, 2]) == 2
    assert assert_exact(case, *trained, 999, rows=[0, 4]) == 2, "one rank has no image"
    assert assert_exact(case, *trained, 999, rows=[4]) == 0

    # One rank fails to decode the only image: first for its features, and then for their gradient.
    learner, batch = trained[0], Batch.of([case.batch.sequences[row]] for row in (0, 4))
    for has_features in (False, True):
        learner.image_features.begin_step()
        if has_features:
            learner.score(batch)
        broken = mock.patch.object(case.chat.images.store, "open", side_effect=UserError("it has changed"))
        with broken, pytest.raises(UserError, match="it has changed"):
            learner.update(batch, sft_loss, weights=token_weights(batch.loss_mask))


if __name__ == "__main__":
    for family, mode in (word.split(":") for word in sys.argv[2:]):
        check_two_ranks(VisionCase(Path(sys.argv[1], family), family), sharded=mode == "fsdp")
    ranks().leave()
