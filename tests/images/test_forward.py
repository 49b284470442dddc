"""With images, the ids, loss and gradient equal those of transformers' own processor and model."""

from functools import cache

import numpy as np
import pytest
import torch

from padless.images.identity import image_runs, to_placeholders
from padless.kernels.segment_attention import CPU_FLASH, VARLEN
from padless.layout.microbatch import LAYOUTS
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.compile import Compiler
from tests.images.cases import CONTENTS, VisionCase
from tests.kernels.test_segment_attention import flash_in_fp32
from tests.tiny_vision import FAMILIES


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return cache(lambda family: VisionCase(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradient_are_the_stock_models_in_every_layout_and_below_one_image(family, cases):
    case = cases(family)
    for prompt, content in zip(case.prompts, CONTENTS):
        ids = to_placeholders(np.array(prompt), case.chat.images.processor.placeholder_id)
        assert ids.tolist() == case.stock.inputs(content)["input_ids"][0].tolist()
    assert (case.logprobs[0] - case.logprobs[1]).abs().max() > 0.01, "the pixels should matter"

    policy = case.policy()
    policy.attention, learner = CPU_FLASH, case.learner(policy)
    updates = {layout: case.assert_exact(learner, layout, 999) for layout in LAYOUTS}
    image_tokens = int((case.batch.sequences[0].tokens < 0).sum())
    assert updates["packed"].padding.computed - updates["shared_prefix"].padding.computed > image_tokens

    update = case.assert_exact(learner, "shared_prefix", image_tokens - 1)
    largest = max(each.microbatch.num_tokens for each in update.plan.passes[0])
    longest_run = max(len(run) for s in case.batch.sequences for run in image_runs(s.tokens))
    assert largest == (longest_run if family.startswith("gemma") else image_tokens - 1)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_attention_goes_both_ways_under_the_gpu_kernel_and_checkpointing(family, cases):
    policy = cases(family).policy()
    policy.attention = VARLEN
    apply_activation_checkpointing(policy)
    with flash_in_fp32():
        cases(family).assert_exact(cases(family).learner(policy), "shared_prefix", 80)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_compiled_blocks_see_images(family, cases):
    learner = cases(family).learner(policy := cases(family).policy())
    policy.compiler = Compiler(policy, lambda graph, *_, **__: graph)
    cases(family).assert_exact(learner, "shared_prefix", 999)
    torch.compiler.reset()
