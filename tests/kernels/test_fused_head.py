"""The fused head matches full logits, without holding them or running needless matmuls."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from padless.batch import Batch
from padless.kernels import fused_head
from padless.kernels.fused_head import FusedHead, make_logprob_fn, reduce_unfused
from padless.losses import Loss
from tests.building import learner, ranks, sequence
from tests.tiny import tiny_model


@pytest.mark.parametrize("settings", [FusedHead(), FusedHead(scale=0.5), FusedHead(scale=2.0, cap=1.5)])
def test_the_chunked_lm_head_matches_the_logprobs_and_gradients_of_full_logits(settings, monkeypatch):
    monkeypatch.setitem(fused_head.CHUNK_LOGITS, "cpu", 3 * 20)
    torch.manual_seed(0)
    linear, hidden, targets = (
        nn.Linear(6, 20),
        torch.randn(10, 6, requires_grad=True),
        torch.randint(20, (10,)),
    )
    logits = linear(hidden) * settings.scale
    logits = settings.cap * torch.tanh(logits / settings.cap) if settings.cap else logits
    expected = (logits / 0.7).log_softmax(-1)[range(10), targets]
    actual, inputs, grad_output = (
        settings.logprobs(linear, hidden, targets, 0.7),
        [hidden, *linear.parameters()],
        torch.randn(10),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output)
    )


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(
    "head", [None, FusedHead(keeps_all_chunks=True, chunk_rows=3), FusedHead(2.0, 1.5, chunk_rows=3)]
)
def test_the_entropy_and_its_gradient_match_full_logits_at_two_temperatures(head, trains, monkeypatch):
    monkeypatch.setitem(fused_head.BLOCK_LOGITS, "cpu", 4 * 20)
    torch.manual_seed(0)
    linear, hidden = nn.Linear(6, 20).requires_grad_(trains), torch.randn(10, 6, requires_grad=True)
    linear.bias.data[17:] = -torch.inf  # tokens that the model masks
    targets, grad_output, runs = torch.randint(17, (10,)), torch.randn(10, 2), [(0.7, 7), (1.0, 3)]
    logits = linear(hidden)
    logits = 1.5 * torch.tanh(logits * 2 / 1.5) if head and head.cap else logits[:, :17]
    distribution = torch.distributions.Categorical(logits=logits / torch.tensor([[0.7]] * 7 + [[1.0]] * 3))
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()], -1)
    reduce = partial(head.reduce, linear, hidden) if head else partial(reduce_unfused, linear(hidden))
    actual, inputs = (
        reduce(make_logprob_fn(targets), runs, True),
        [hidden, *linear.parameters()][: 1 + 2 * trains],
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output)
    )


def test_temperature_divides_the_logits():
    linear = nn.Linear(1, 2, bias=False)
    linear.weight.data = torch.tensor([[0.0], [math.log(3)]])
    assert FusedHead().logprobs(linear, torch.ones(1, 1), torch.tensor([1]), 0.5).item() == pytest.approx(
        math.log(0.9)
    )


@pytest.mark.parametrize(("name", "with_entropy"), [("llama", False), ("windowed", True)])
def test_an_update_never_allocates_a_full_attention_matrix_or_full_logits(name, with_entropy, monkeypatch):
    monkeypatch.setitem(fused_head.CHUNK_LOGITS, ranks().device.type, 100 * 300)
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    policy, batch = learner(tiny_model(name)), Batch.of([[sequence([1] * 1000, [x] * 1000) for x in (2, 3)]])
    with Watching():
        policy.update(
            batch, lambda logprobs, entropy=0: Loss((logprobs + entropy).sum()), with_entropy=with_entropy
        )
    assert 3000 * 32 <= max(sizes) < 2000 * 300


def count_head_matmuls(settings, monkeypatch, trains, with_entropy):
    """Return how many matmuls of the head's size a forward and backward pass over 12 positions runs."""
    rows = []
    for name in ("linear", "weight_gradient"):
        real = getattr(fused_head.matmul, name)
        monkeypatch.setattr(
            fused_head.matmul, name, lambda x, *rest, real=real: rows.append(len(x)) or real(x, *rest)
        )
    linear, hidden = nn.Linear(6, 20).requires_grad_(trains), torch.randn(12, 6, requires_grad=True)
    settings.reduce(
        linear, hidden, make_logprob_fn(torch.arange(12)), [(1.0, 12)], with_entropy
    ).sum().backward()
    return sum(rows) / 12


@pytest.mark.parametrize(
    ("keeps", "trains", "matmuls"),
    [(True, True, [3, 3]), (False, True, [3.75, 3.75]), (False, False, [2, 3])],
)
def test_the_head_runs_no_unneeded_matmul_without_and_with_the_entropy(keeps, trains, matmuls, monkeypatch):
    head = FusedHead(keeps_all_chunks=keeps, chunk_rows=3)
    assert [count_head_matmuls(head, monkeypatch, trains, entropy) for entropy in (False, True)] == matmuls


def test_the_lm_heads_gradient_is_accumulated_over_chunks_in_fp32():
    """Past 256 equal parts, bf16 can add no more of them."""
    torch.manual_seed(0)
    linear, hidden = nn.Linear(6, 20).bfloat16(), torch.randn(1, 6).bfloat16()

    def gradients(count):
        logprobs = FusedHead(chunk_rows=1).logprobs(
            linear, hidden.expand(count, -1), torch.full((count,), 3), 1.0
        )
        return [
            each.float() / count for each in torch.autograd.grad(logprobs.sum(), list(linear.parameters()))
        ]

    torch.testing.assert_close(gradients(600), gradients(1), rtol=0.02, atol=0)
