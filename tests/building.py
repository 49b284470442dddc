"""Builds batches, learners and engines for tests, around tiny models."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from padless.batch import Batch, Episode, Example, Sequence, Turn, merge_turns
from padless.config import OptimizerConfig, RolloutConfig
from padless.engines.local.engine import LocalEngine
from padless.engines.local.select_decoder import accelerate_decoder, select_decoder
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.model.blocks import run_in_fp32
from padless.model.fsdp import ReplicatedModel
from padless.model.heads import Policy
from padless.model.select_kernels import FastPathChecks, select_kernels, select_layout
from padless.model.self_check import Probe
from padless.optim import Optimizer
from padless.parallel.ranks import Ranks
from padless.rollout.generator import RolloutGenerator

PLANS = {
    "one": {"max_tokens": 10_000},
    "budget": {"max_tokens": 45},
    "pieces": {"max_tokens": 7},
    "unsorted": {"max_tokens": 60, "sort": False},
    "single": {"size": 1},
    "three": {"size": 3},
}
CUTS = [(layout, plan) for layout in LAYOUTS for plan in PLANS if plan != "pieces" or layout in LAYOUTS[2:]]

ranks = cache(Ranks)
Checked = namedtuple("Checked", "policy probe checks layout why_not_faster")


def sequence(prompt, response, loss_mask=None):
    mask = None if loss_mask is None else np.array(loss_mask, dtype=bool)
    return Sequence(np.array([*prompt, *response], dtype=np.int32), len(prompt), mask)


def episode(*turns):
    """Return an episode whose turns are these (prompt, reply) pairs of token ids."""
    sequences = merge_turns(Turn(np.array(prompt, dtype=np.int32), reply) for prompt, reply in turns)
    return Episode(sequences, np.zeros(sum(len(reply) for _, reply in turns), np.float32))


def awkward_batch(masks=False, paired=False):
    """Return 12 rows of edge cases: shared prefixes, equal and nested responses, length 1, pad as EOS."""
    rng = np.random.default_rng(0)

    def draw(count):
        return rng.integers(1, 300, count).tolist()

    start, same = draw(6), draw(5)
    groups = [
        (start + draw(5), [[*same, 0], [*same, 0], same[:3], [*same[:2], *draw(7)]]),
        (start + draw(2), [draw(1), draw(1), [0], draw(4)]),
        (draw(1), [draw(12), draw(2), [0, 0, 0], draw(6)]),
    ]
    sequences = [
        sequence(prompt, response, rng.random(len(response)) < 0.6 if masks else None)
        for prompt, responses in groups
        for response in responses
    ]
    size = 2 if paired else 4
    return Batch.of([sequences[i : i + size] for i in range(0, len(sequences), size)], paired)


def random_trie(seed, paired=False):
    """Return 12 sequences that each continue a prefix of an earlier one. A prompt may end anywhere."""
    rng, rows = np.random.default_rng(seed), [[]]
    for _ in range(12):
        stem = rows[rng.integers(len(rows))]
        stem = stem[: rng.integers(len(stem) // 2, len(stem) + 1)]
        rows.append(stem + rng.integers(1, 300, rng.integers(0 if len(stem) > 1 else 6, 12)).tolist())
    splits = (rng.integers(1, len(row)) for row in rows[1:])
    sequences = [sequence(row[:split], row[split:]) for row, split in zip(rows[1:], splits)]
    return Batch.of([sequences[i : i + 2] for i in range(0, 12, 2)], paired)


def checked(model, layout="auto", temperature=1.0, dtype=torch.float32):
    """Run the start-up checks on a copy of the model, and return the policy with what they selected."""
    policy, checks = Policy(copy.deepcopy(model), None, temperature), FastPathChecks(ranks())
    with run_in_fp32(policy, ranks().device):
        probe = Probe(policy, ranks().device, longest=2048)
        select_kernels(probe, checks, dtype)
        return Checked(policy, probe, checks, *select_layout(probe, checks, layout, pad_id=0))


def learner_of(module, layout, plan="one", lr=0.0, dtype=torch.float32):
    weights = ReplicatedModel(module, ranks(), dtype)
    optimizer = Optimizer(weights, OptimizerConfig(lr=lr), max_grad_norm=None)
    limits = {"max_tokens": plan} if isinstance(plan, int) else PLANS[plan]
    return Learner(weights, Planner(layout.name, **limits), layout, optimizer)


def learner(model, layout="auto", plan="one", temperature=1.0, dtype=torch.float32, **options):
    start = checked(model, layout, temperature, dtype)
    return learner_of(start.policy, start.layout, plan, dtype=dtype, **options)


@dataclass
class Letters:
    stop_ids: frozenset = frozenset(range(25))  # so that rows end at all sorts of lengths

    def decode(self, ids):
        return "".join(chr(ord("a") + token % 5) for token in ids)


def engine_and_checks(model, vocabulary=None, dtype=torch.float32, **settings):
    policy, probe, checks, layout, _ = checked(model, dtype=dtype)
    with run_in_fp32(policy, ranks().device):
        decoder = select_decoder(probe, checks, layout, dtype)
    weights = ReplicatedModel(policy, ranks(), dtype)
    decoder = accelerate_decoder(decoder, probe, checks, weights)
    return LocalEngine(weights, decoder, vocabulary or Letters(), RolloutConfig(**settings)), checks


def engine(*arguments, **settings):
    return engine_and_checks(*arguments, **settings)[0]


def generator(model, vocabulary=None, dtype=torch.float32, **settings):
    settings = {"group_size": 4, "max_new_tokens": 20, "temperature": 0.8} | settings
    local = engine(model, vocabulary, dtype, **settings)
    return RolloutGenerator(local, ranks(), local.detokenizer, local.cfg)


def examples_of(prompts):
    return [Example(index, (sequence(prompt, []),)) for index, prompt in enumerate(prompts)]


def gradients_of(learner, batch, loss, **columns):
    """Run one update. Return it, and the gradients that the optimizer received, by name."""
    seen = {}

    def look(*_):
        seen.update({name: master.grad.cpu().clone() for name, master in learner.weights.masters.items()})

    with learner.optimizer.parts[0].register_step_pre_hook(look):
        update = learner.update(batch, loss, **columns)
    return update, {name.removeprefix("model."): gradient for name, gradient in seen.items()}


def assert_matches(update, gradients, loss, parameters):
    """Assert that an update's loss and gradients are those of the oracle's `loss` of `parameters`."""
    expected = dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()), retain_graph=True)))
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm().item()
    assert norm > 1e-3, "the case should have a gradient to compare"
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        torch.testing.assert_close(gradients[name], gradient.float(), rtol=1e-3, atol=1e-5 * norm, msg=name)
    np.testing.assert_allclose(update.metrics["loss"], loss.item(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(update.metrics["grad_norm"], norm, rtol=1e-4)
