"""Updates on the pretend GPU: the check of a loss, and a prefix that is cached as many spans."""

import pytest

from padless.errors import UserError
from padless.losses import Loss, sft_loss, token_weights
from tests.building import awkward_batch, learner
from tests.gpu.test_attention import BF16, assert_near_the_oracle
from tests.pretend_gpu import off_the_card
from tests.test_passes import trunk_case
from tests.tiny import tiny_model


def test_checking_that_a_loss_is_additive_adds_gpu_syncs_only_to_its_first_update(gpu):
    policy, batch, waits = learner(tiny_model(), dtype=BF16), awkward_batch(), []
    for _ in range(3):
        gpu.syncs.clear()
        policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
        waits.append(gpu.syncs.total())
    assert waits[0] > waits[1] == waits[2] and waits[2] < 5
    with pytest.raises(UserError, match="not a sum"):
        policy.update(batch, lambda logprobs: Loss(-logprobs.mean()))
    with pytest.raises(UserError, match="padding"):
        policy.update(batch, lambda logprobs: Loss(-logprobs.mean(-1).sum()))


@pytest.mark.parametrize("name", ["qwen3", "windowed"])
def test_a_prefix_cached_over_several_microbatches_gives_the_reference_gradient(name, gpu):
    model = tiny_model(name)
    with off_the_card():
        batch, *_ = trunk_case(model, 0)
    assert_near_the_oracle(learner(model, plan=8, dtype=BF16), model, batch)
