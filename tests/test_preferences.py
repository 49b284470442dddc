"""KTO and the reward model's loss against the oracle, in each layout."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from padless.batch import Batch
from padless.config import KTOLossConfig, RewardModelLossConfig
from padless.errors import UserError
from padless.kernels.attention import set_attn_implementation
from padless.losses import bradley_terry_loss, kto_loss, mismatched, pair_weights
from padless.model.classifier import build_classifier, build_meta_classifier
from padless.model.heads import RewardModel
from padless.selftest import oracle
from tests.building import (
    CUTS,
    assert_matches,
    awkward_batch,
    checked,
    gradients_of,
    learner,
    learner_of,
    sequence,
)
from tests.tiny import tiny_model

SOME_CUTS = [cut for cut in CUTS if cut[1] in ("budget", "pieces")]
PAD = 0


def lists(sequences):
    return [(each.tokens[: each.prompt_length].tolist(), each.response.tolist()) for each in sequences]


def test_mismatched_pairs_each_prompt_with_a_completion_of_another_prompt():
    a, b, c = [1], [2, 2], [3, 3, 3]
    batch = Batch.of([[sequence(a, [10])], [sequence(b, [20, 21])], [sequence(c, [30, 31, 32])]])
    assert lists(mismatched(batch, 100)) == [(a, [30, 31, 32]), (b, [10]), (c, [20, 21])]
    assert lists(mismatched(batch, 4)) == [(a, [30, 31, 32]), (b, [10]), (c, [20])]
    pairs = Batch.of([[sequence(a, [10]), sequence(a, [11])], [sequence(b, [20]), sequence(b, [21])]])
    assert lists(mismatched(pairs, 100)) == [(a, [20]), (a, [21]), (b, [10]), (b, [11])]
    assert mismatched(pairs.select([0, 1]), 100) == []


@cache
def kto_case():
    model, reference, batch = tiny_model(), tiny_model(seed=1), awkward_batch(masks=True)
    labels, others = [number % 3 == 0 for number in range(len(batch))], mismatched(batch, 100)
    with torch.no_grad():
        ratios = [
            oracle.supervised(s, oracle.logprobs(model, s) - oracle.logprobs(reference, s)).sum()
            for s in others
        ]
        if sum(ratios) < 0:  # so that the baseline is not clamped
            model, reference = reference, model
        own = [oracle.supervised(s, oracle.logprobs(reference, s)).sum() for s in batch.sequences]
    loss = oracle.kto(model, reference, batch.sequences, labels, others, 0.2, 1.0, 1.5)
    return (
        model,
        batch,
        torch.tensor(labels),
        torch.stack(own).float(),
        abs(sum(ratios).item()) / len(others),
        loss,
    )


@pytest.mark.parametrize(("layout", "plan"), SOME_CUTS)
def test_the_kto_loss_matches_the_reference_implementation(layout, plan):
    model, batch, labels, reference, baseline, loss = kto_case()
    assert baseline > 0.1
    update = gradients_of(
        learner(model, layout, plan),
        batch,
        partial(kto_loss, cfg=KTOLossConfig(beta=0.2, undesirable_weight=1.5), baseline=baseline),
        weights=torch.full((len(batch),), 1 / len(batch)),
        mask=batch.loss_mask,
        desirable=labels,
        reference=reference,
    )
    assert_matches(*update, loss, dict(model.named_parameters()))


def test_kto_logs_no_undesirable_reward_if_every_row_is_desirable():
    ones = torch.ones(2)
    loss = kto_loss(ones[:, None], KTOLossConfig(), 0.0, ones, ones[:, None] > 0, ones > 0, ones)
    assert list(loss.metrics) == ["desirable_reward"]


@cache
def reward_case(name):
    model, rng = tiny_model(name), np.random.default_rng(0)
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    stock = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()
    stock.base_model.load_state_dict(model.base_model.state_dict())
    prompts = [rng.integers(1, 300, length).tolist() for length in (12, 1, 6)]
    dialogues = [
        prompt + rng.integers(1, 300, rng.integers(1, 9)).tolist() for prompt in prompts for _ in "ab"
    ]
    margins = [0.0, 0.5, 2.0]
    return model, stock, dialogues, margins, oracle.bradley_terry(stock, dialogues, margins, center=0.1)


@pytest.mark.parametrize(
    ("name", "layout", "plan"),
    [*(("llama", *cut) for cut in SOME_CUTS), ("qwen3_5", "auto", "pieces"), ("alibi", "auto", "three")],
)
def test_the_bradley_terry_loss_matches_the_reference_implementation(name, layout, plan):
    model, stock, dialogues, margins, loss = reward_case(name)
    start = checked(model, layout)
    set_attn_implementation(start.policy.model, start.policy.default_attention)
    module = RewardModel(
        build_classifier(start.policy.model, stock.score.weight.detach().clone(), PAD, False)
    )
    module.copy_kernels_from(start.policy)
    rows = [sequence(ids, [PAD]) for ids in dialogues]
    update, gradients = gradients_of(
        learner_of(module, start.layout, plan),
        Batch.of(zip(rows[0::2], rows[1::2]), paired=True),
        partial(bradley_terry_loss, cfg=RewardModelLossConfig(center=0.1)),
        weights=pair_weights(len(rows)),
        margins=torch.tensor(margins).repeat_interleave(2),
    )
    assert_matches(update, gradients, loss, dict(stock.named_parameters()))
    if layout == "shared_prefix":
        assert update.padding.real - update.padding.computed >= 12 + 6  # the longer prompts


def test_a_reward_model_raises_for_a_model_family_without_a_sequence_classifier():
    with pytest.raises(UserError, match="no sequence classifier for lfm2"):
        build_meta_classifier(tiny_model("lfm2").config, False)
