import math
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from padless.batch import Batch
from padless.layout.rows import segments_of
from padless.losses import sft_loss, token_weights
from padless.model import head, segment_attention
from padless.model.attention import Options, Unsupported, attention
from padless.model.head import Head
from padless.model.segment_attention import CPU_FLASH, SegmentAttention
from tests.building import awkward_batch, learner, ranks, sequence
from tests.tiny import tiny_model


def written_out(query, key, value, options):
    """`[heads, tokens, dim]`, with the queries at the end of the keys."""
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    scores = query @ key.mT * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    places = torch.arange(key.shape[1], device=query.device)
    behind = places[-query.shape[1] :, None] - places
    return (
        scores.masked_fill((behind < 0) | (behind >= (options.window or 10**9)), -torch.inf).softmax(-1)
        @ value
    )


def documented_varlen(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """What FlashAttention's variable-length call is documented to do."""
    assert (max_q, max_k, window_size[1]) == (cu_q.diff().max(), cu_k.diff().max(), 0)
    options = Options(scale, window_size[0] + 1 or None)
    parts = zip(*([x[a:b] for a, b in pairwise(cu)] for x, cu in ((query, cu_q), (key, cu_k), (value, cu_k))))
    return torch.cat(
        [written_out(*(x.transpose(0, 1) for x in part), options).transpose(0, 1) for part in parts]
    )


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        *(("__call__", Options(0.3, window)) for window in (None, 4)),
        *(("variable_length", Options(0.3, window)) for window in (None, 4)),
        *(("portable", Options(0.3, window, cap)) for window in (None, 4) for cap in (None, 1.5)),
    ],
)
def test_each_kernel_equals_attention_over_each_whole_sequence(kernel, options, share, monkeypatch):
    monkeypatch.setattr(segment_attention, "QUERY_CHUNK", 5)
    monkeypatch.setattr(segment_attention.varlen, "varlen_attn", documented_varlen)
    segments = [segment for segment in segments_of(awkward_batch(), share) if segment.own]
    segments.sort(key=lambda segment: segment.own.start)
    torch.manual_seed(0)
    states = [torch.randn(1, heads, segments[-1].own.stop, 8, requires_grad=True) for heads in (4, 2, 2)]
    query, key, value = (x[0] for x in states)
    parts = [written_out(query[:, s.own], key[:, s.path], value[:, s.path], options) for s in segments]
    expected = torch.cat(parts, dim=1).transpose(0, 1)[None]

    actual = getattr(SegmentAttention(segments, torch.device("cpu"), CPU_FLASH), kernel)(*states, options)
    pull = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, states, pull), torch.autograd.grad(expected, states, pull)
    )


@pytest.mark.parametrize(
    "extra", [{"s_aux": torch.zeros(2)}, {"dropout": 0.1}, {"attention_mask": torch.zeros(1)}]
)
def test_attention_refuses_what_it_does_not_implement(extra):
    states = torch.zeros(3, 1, 2, 1, 4)
    with pytest.raises(Unsupported, match=next(iter(extra))):
        attention(nn.Module(), *states, padless=lambda *_: None, **extra)


@pytest.mark.parametrize("settings", [Head(), Head(scale=0.5), Head(scale=2.0, cap=1.5)])
def test_the_head_in_several_chunks_equals_full_logits(settings, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3 * 20)
    torch.manual_seed(0)
    linear, hidden, targets = (
        nn.Linear(6, 20),
        torch.randn(10, 6, requires_grad=True),
        torch.randint(20, (10,)),
    )
    logits = linear(hidden) * settings.scale
    logits = settings.cap * torch.tanh(logits / settings.cap) if settings.cap else logits
    expected = (logits / 0.7).log_softmax(-1)[range(10), targets]
    actual, inputs, pull = (
        settings.logprobs(linear, hidden, targets, 0.7),
        [hidden, *linear.parameters()],
        torch.randn(10),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, pull), torch.autograd.grad(expected, inputs, pull)
    )


def test_temperature_divides_the_logits():
    linear = nn.Linear(1, 2, bias=False)
    linear.weight.data = torch.tensor([[0.0], [math.log(3)]])
    assert Head().logprobs(linear, torch.ones(1, 1), torch.tensor([1]), 0.5).item() == pytest.approx(
        math.log(0.9)
    )


@pytest.mark.parametrize("name", ["llama", "windowed"])
def test_no_tensor_is_tokens_by_tokens_or_tokens_by_vocabulary(name, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, ranks().device.type, 100 * 300)
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    policy, batch = learner(tiny_model(name)), Batch.of([[sequence([1] * 1000, [x] * 1000) for x in (2, 3)]])
    with Watching():
        policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask))
    assert 3000 * 32 <= max(sizes) < 2000 * 300
