"""Compiled blocks against the oracle. They are traced, forward and backward, but no code is generated.

Run as a script, it is one rank of a test under FSDP. PADLESS_TEST_BACKEND=inductor generates code too.
"""

import copy
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from padless.config import DistillLossConfig, LoraConfig, OptimizerConfig, PolicyLossConfig
from padless.divergence import Divergence
from padless.engines.local.select_decoder import COMPILED
from padless.kernels import opaque_op
from padless.kernels.attention import Unsupported
from padless.kernels.fused_head import FusedHead
from padless.kernels.segment_attention import CPU_FLASH
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.losses import Loss, divergence_loss, policy_loss, sft_loss, token_weights, value_loss
from padless.model import compile as compiling
from padless.model.activation_checkpoint import apply_activation_checkpointing
from padless.model.compile import Compiler, check_compiled
from padless.model.fsdp import ShardedModel, unshard_tensor
from padless.model.heads import Policy
from padless.model.lora.apply import add_lora, disable_adapters
from padless.model.routers import RouterLoss
from padless.optim import Optimizer
from padless.selftest import oracle
from padless.selftest.models import build_requests, run_requests
from tests.building import (
    assert_matches,
    awkward_batch,
    checked,
    engine,
    gradients_of,
    learner,
    learner_of,
    random_trie,
    ranks,
)
from tests.model import test_routers as balancing
from tests.model.adapters import perturb
from tests.recipes.forked import ForkedRanks
from tests.recipes.lab import ROOT, finish
from tests.tiny import tiny_model

GENERATES_CODE = os.environ.get("PADLESS_TEST_BACKEND") == "inductor"


class Backend:
    """Counts the graphs of blocks. `change` edits a graph before it is compiled."""

    def __init__(self, change=None):
        self.blocks, self.change = 0, change

    def __call__(self, graph, inputs, options=None):
        self.blocks += "log_softmax" not in graph.code and "argmax" not in graph.code  # the head, the sampler
        if self.change:
            self.change(graph)
            return graph  # these test the check of compiled blocks, which needs no traced backward pass
        return torch._inductor.compile(graph, inputs, options) if GENERATES_CODE else aot_eager(graph, inputs)


def unchanged(graph):
    """As a `change`, this spares the tracing of the backward pass, which takes most of the time."""


@pytest.fixture(autouse=True)
def no_graphs_left_over():
    yield
    torch.compiler.reset()


def compiled(policy, backend=None):
    backend = backend or Backend()
    policy.weights.module.compiler = Compiler(policy.weights.module, backend)
    check_compiled(policy.weights, policy.layout, max_tokens=40, longest=2048)
    return backend


def assert_exact(policy, model, batch):
    result = gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask))
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert_matches(*result, oracle.sft(model, batch.sequences), trained)


def logprobs(model, batch):
    with torch.no_grad():
        return batch.column(oracle.logprobs(model, member) for member in batch.sequences)


@pytest.mark.parametrize(
    ("name", "kinds"), [("qwen3", 1), ("qwen3_5", 2), ("granite4", 2), ("sinks", 2), ("shared_keys", 4)]
)
def test_each_kind_of_block_compiles_once_and_gives_the_reference_gradient_at_any_microbatch_size(
    name, kinds
):
    policy = learner(model := tiny_model(name))
    backend = compiled(policy)
    for seed, budget in enumerate((1000, 7)):  # the second cuts sequences, and has passes of one token
        policy.planner, batch = Planner("shared_prefix", budget), random_trie(seed).select(range(6))
        torch.testing.assert_close(policy.score(batch), logprobs(model, batch), atol=2e-4, rtol=0)
        assert_exact(policy, model, batch)
        apply_activation_checkpointing(policy.weights.module)
    if name == "qwen3":  # one model is enough, since the sampler takes seconds to trace
        assert_compiled_rollout_matches_eager(policy, model)
    assert backend.blocks == kinds


def assert_compiled_rollout_matches_eager(policy, model):
    """Compare the two in a batch that shrinks to one row."""
    eager, compiler = engine(model), policy.weights.module.compiler
    source = replace(eager, weights=policy.weights, decoder=eager.decoder.using(COMPILED, compiled=True))
    with mock.patch.object(compiler, "_block", wraps=compiler._block) as compiled_block:
        actual, expected = (
            run_requests(each, build_requests([[30, 31, 32], [30]], 2, 40)) for each in (source, eager)
        )
    lengths = sorted(len(request.ids) for request in actual)
    assert compiled_block.called and lengths[-1] > lengths[-2]
    for ours, theirs in zip(actual, expected):
        assert ours.ids == theirs.ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)


def test_a_model_compiles_with_padded_batches_too():
    policy = learner(model := tiny_model("alibi"), "per_microbatch", "three")
    backend = compiled(policy)
    before = backend.blocks
    assert_exact(policy, model, awkward_batch(masks=True).select(range(7)))  # the last pass has one row
    assert backend.blocks == before > 0


def test_a_moe_router_loss_compiles_into_the_block_graph():
    policy = balancing.balanced(model := balancing.stock())
    backend = compiled(policy)
    compiled(learner(model), backend)  # such as a critic, which has no such loss, and gets its own graph
    for budget in (10_000, 12):
        policy.planner = Planner(policy.layout.name, budget)
        balancing.assert_exact(policy, model, awkward_batch())
    assert backend.blocks == 2


def test_compiled_qlora_trains_and_can_disable_its_adapters():
    from tests.model.lora.test_nf4 import case, rounded

    ours, loss, parameters = case("llama")
    policy, batch = (
        learner_of(Policy(copy.deepcopy(ours), FusedHead()), Layout("shared_prefix"), 20),
        awkward_batch(),
    )
    backend = compiled(policy)
    assert_matches(
        *gradients_of(policy, batch, sft_loss, weights=token_weights(batch.loss_mask)), loss, parameters
    )
    assert backend.blocks == 1
    backend.change = unchanged  # scoring runs no backward pass
    with disable_adapters(policy.weights.module):
        torch.testing.assert_close(
            policy.score(batch), logprobs(rounded(tiny_model()), batch), atol=2e-4, rtol=0
        )


def test_a_compiled_critic_matches_the_reference_implementation():
    from tests.test_learner import value_oracle

    critic, columns, expected, parameters = value_oracle()
    compiled(critic := learner_of(copy.deepcopy(critic), Layout("shared_prefix"), "pieces"))
    result = gradients_of(critic, awkward_batch(), partial(value_loss, clip=0.2), **columns)
    assert_matches(*result, expected, parameters)


def test_compiled_distillation_and_entropy_match_the_reference_implementation():
    model, other, batch = tiny_model("capped"), tiny_model("qwen3", seed=1), awkward_batch()
    student = learner(model, plan="budget")
    teacher = learner(other, plan="pieces")
    teacher.weights.module.requires_grad_(False)
    for each in (student, teacher):
        compiled(each)
    for name in ("forward_kl", "reverse_kl", "jsd"):
        against = Divergence.of(teacher, DistillLossConfig(name, 0.3))
        weights = token_weights(batch.loss_mask)
        result = gradients_of(student, batch, divergence_loss, against=against, weights=weights)
        expected = torch.cat([oracle.divergences(model, other, s, name, 0.3) for s in batch.sequences]).mean()
        assert_matches(*result, expected, dict(model.named_parameters()))
    result = gradients_of(student, batch, lambda x, entropy: Loss((x - entropy).sum()), with_entropy=True)
    expected = sum((oracle.logprobs(model, s) - oracle.entropies(model, s)).sum() for s in batch.sequences)
    assert_matches(*result, expected, dict(model.named_parameters()))
    assert list(student.weights.module.compiler.head_failures.values()) == [None] * 5


def round_differently_without_gradients(graph):
    """Change graphs without gradients by about one bf16 rounding error, as a real compiler may."""
    if not torch.is_grad_enabled() and "log_softmax" not in graph.code:
        scale_outputs(graph, 1.008)


def scale_outputs(graph, factor):
    (output,) = graph.graph.find_nodes(op="output")
    with graph.graph.inserting_before(output):
        first, *others = output.args[0]
        output.args = ((graph.graph.call_function(torch.mul, (first, factor)), *others),)
    graph.recompile()


def test_gspo_clips_nothing_on_a_compiled_bf16_policy_whose_weights_are_unchanged():
    policy, batch = learner(tiny_model("qwen3"), plan="budget", dtype=torch.bfloat16), awkward_batch()
    compiled(policy, Backend(round_differently_without_gradients))
    loss = partial(policy_loss, cfg=PolicyLossConfig(ratio="sequence", clip_low=3e-4, clip_high=4e-4))
    for sign in (1, -1):  # a ratio is clipped only on its advantage's side
        columns = {"weights": token_weights(batch.loss_mask), "advantages": torch.full((12,), sign)}
        assert policy.update(batch, loss, old=policy.score(batch), **columns).metrics["clip_fraction"] == 0


def test_inference_and_activation_checkpointing_do_not_leak_attentions_autograd_graph():
    policy, batch, alive = learner(tiny_model()), awkward_batch(), []
    compiled(policy)
    policy.weights.module.register_forward_hook(lambda *_: alive.append(len(opaque_op._graphs)))
    before = len(opaque_op._graphs)
    policy.score(batch)
    policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    apply_activation_checkpointing(policy.weights.module)
    policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    assert [count - before for count in (*alive, len(opaque_op._graphs))] == [0, 2, 0, 0]


def test_a_compiled_block_with_a_wrong_output_is_rejected():
    with pytest.raises(Unsupported, match=r"its output differs from eager mode's"):
        compiled(learner(tiny_model()), Backend(partial(scale_outputs, factor=1.05)))


def test_a_compiled_block_with_a_wrong_gradient_is_rejected(monkeypatch):
    def halving(results, arguments, fresh=opaque_op._make_unaliased):
        is_backward = torch._C._current_graph_task_id() != -1
        return fresh([each / 2 if is_backward else each for each in results], arguments)

    monkeypatch.setattr(opaque_op, "_make_unaliased", halving)
    with pytest.raises(Unsupported, match=r"its gradient differs from eager mode's"):
        compiled(learner(tiny_model()))


def test_the_compile_check_finds_a_bug_hidden_by_zero_lora_weights_and_restores_the_zeros():
    def detach_down_projections(graph):
        for node in graph.graph.find_nodes(op="placeholder"):
            if "lora_a" in node.name.lower():
                with graph.graph.inserting_before(next(iter(node.users))):
                    detached = graph.graph.call_method("detach", (node,))
                node.replace_all_uses_with(detached, lambda user, detached=detached: user is not detached)
        graph.recompile()

    add_lora(model := tiny_model(), LoraConfig(rank=2), seed=0)
    policy = learner_of(Policy(model, FusedHead()), Layout("packed"))
    with pytest.raises(Unsupported, match="its gradient"):
        compiled(policy, Backend(detach_down_projections))
    assert not any(each.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(("rerouting", "is_refused"), [([0], False), ([0, 1, 2], True)])
def test_a_compiled_moe_model_is_rejected_only_if_most_blocks_differ_from_eager_mode(rerouting, is_refused):
    def other_experts_when_compiled(router, _, output):
        return (*output[:2], (output[2] + router.shift) % 6) if torch.compiler.is_compiling() else output

    policy = learner(tiny_model("mixtral", num_hidden_layers=3, **balancing.SIX))
    for number, block in enumerate(policy.weights.module.model.model.layers):
        block.mlp.gate.shift = torch.tensor(int(number in rerouting))
        block.mlp.gate.register_forward_hook(other_experts_when_compiled)
    with pytest.raises(Unsupported, match="differs from eager mode's") if is_refused else nullcontext():
        compiled(policy, Backend(unchanged))


def test_a_block_that_recompiles_for_each_input_length_is_rejected():
    policy = learner(tiny_model())
    mlp = policy.weights.module.model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, __, output: output + 0 * sum(range(output.shape[1])))
    with pytest.raises(Unsupported, match="each new length"):
        compiled(policy, Backend(unchanged))


def test_compiling_an_unsupported_recurrent_model_is_refused_before_any_tracing():
    start = checked(tiny_model("mamba", state_size=4))
    with pytest.raises(Unsupported, match="loop over tokens"):
        compiled(learner_of(start.policy, start.layout), Backend(lambda _: 1 / 0))


def test_a_miscompiled_lm_head_falls_back_to_eager_mode_with_a_warning(caplog):
    def change(graph):
        if "log_softmax" in graph.code:
            scale_outputs(graph, 1.1)

    compiled(policy := learner(model := tiny_model()), Backend(change))
    assert_exact(policy, model, awkward_batch())
    assert "The head runs eagerly" in caplog.text


@pytest.mark.parametrize(
    ("updates", "tokens", "is_worth_it"),
    [(100, 16384, False), (1000, 16384, True), (1000, 100, False), (5000, 100, True)],
)
def test_compiling_is_worth_it_for_many_tokens_or_many_updates(updates, tokens, is_worth_it):
    config = tiny_model("qwen3").config
    config.hidden_size, config.num_hidden_layers = 1024, 28
    assert compiling.is_worth_compiling(config, updates, tokens) == is_worth_it


def test_a_compiled_model_on_two_fsdp_ranks_matches_the_reference_implementation():
    shown = finish(ForkedRanks([sys.executable, "-m", "tests.model.test_compile"], ROOT, 2)).stdout
    assert shown.split() == ["hybrid", "mixture"] * 2


def check_on_this_rank(kind):
    """The hybrid model trains LoRA adapters, and the mixture's weights stay gathered in an update."""
    model = balancing.stock() if kind == "mixture" else tiny_model("qwen3_5")
    base = copy.deepcopy(model)
    if kind == "hybrid":
        add_lora(model, LoraConfig(rank=2), seed=0)
        perturb(model)
    module, backend, batch = Policy(copy.deepcopy(model), FusedHead()), Backend(), random_trie(1)
    module.attention, module.compiler = CPU_FLASH, Compiler(module, backend)
    weights = ShardedModel(module, ranks(), torch.float32, cpu_offload=False)
    weights.keep_gathered(kind == "mixture")
    optimizer = Optimizer(weights, OptimizerConfig(lr=0.0, beta1=0.0), max_grad_norm=None)
    policy = Learner(weights, Planner("shared_prefix", 9, ranks=2), Layout("packed"), optimizer)
    loss = oracle.sft(model, batch.sequences)
    if kind == "mixture":
        policy.router_loss = RouterLoss(balancing.routers(model.config), weights)
        aux_loss = oracle.load_balancing(model, batch.sequences)
        loss = loss + balancing.COEFFICIENT * (aux_loss - aux_loss.detach())
    check_compiled(weights, policy.layout, max_tokens=40, longest=2048)
    torch.testing.assert_close(policy.score(batch), logprobs(model, batch), atol=2e-4, rtol=0)
    update = policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    moments = optimizer.state()  # without momentum, the first is the gradient
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = {
        n: unshard_tensor(moments[f"exp_avg/model.{n}"], ranks().device, torch.float32) for n in trained
    }
    assert_matches(update, gradients, loss, trained)
    assert update.padding.repeated > 0 and backend.blocks == (2 if kind == "hybrid" else 1)
    if kind == "hybrid":
        backend.change = unchanged  # scoring runs no backward pass
        with disable_adapters(module):
            torch.testing.assert_close(policy.score(batch), logprobs(base, batch), atol=2e-4, rtol=0)


if __name__ == "__main__":
    for kind in ("hybrid", "mixture"):
        check_on_this_rank(kind)
        print(kind)
    ranks().leave()
