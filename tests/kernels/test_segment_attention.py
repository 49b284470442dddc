"""Each attention kernel matches a reference implementation, on one row and across passes."""

from contextlib import contextmanager, nullcontext
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from padless.kernels import sdpa_attention, segment_attention, varlen_attention
from padless.kernels.attention import AttentionOptions, Bidirectional, Unsupported, attention_forward
from padless.kernels.prefix_cache import PrefixCache
from padless.kernels.segment_attention import CPU_FLASH, MAX_KEY_COPIES, PORTABLE, VARLEN, SegmentAttention
from padless.layout.inputs import Layout
from padless.layout.microbatch import Segment
from tests.building import awkward_batch, random_trie
from tests.pretend_gpu import Card, flash

CPU = torch.device("cpu")
CASES = [
    *((VARLEN, window, None, sinks) for window in (None, 4) for sinks in (False, True)),
    *((CPU_FLASH, window, None, sinks) for window in (None, 4, 100) for sinks in (False, True)),
    *((PORTABLE, window, cap, False) for window in (None, 1, 4) for cap in (None, 1.5)),
    (PORTABLE, None, 1.5, True),
]


def reference_attention(query, key, value, options, images=None):
    """Return attention on `[heads, tokens, dim]` tensors, with the queries at the end of the keys.

    `images` numbers each key's image, and is negative for text.
    """
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    scores = query @ key.mT * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    positions = torch.arange(key.shape[1])
    distance = positions[-query.shape[1] :, None] - positions
    visible = distance >= 0
    if images is not None:
        visible |= (images[-query.shape[1] :, None] == images) & (images >= 0)
    weights = scores.exp() * (visible & (distance < (options.window or 10**9)))
    sinks = 0 if options.sinks is None else options.sinks.exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sinks) @ value


@pytest.fixture
def case(request, monkeypatch):
    """Yield a kernel and its options, with chunks and groups so small that a tiny row has several."""
    kernel, window, cap, sinks = request.param
    monkeypatch.setattr(sdpa_attention, "QUERY_CHUNK", 5)
    monkeypatch.setattr(segment_attention, "MAX_KEY_COPIES", 1)
    monkeypatch.setattr(varlen_attention, "COST_PER_QUERY", 0.5)
    monkeypatch.setattr(varlen_attention, "COST_PER_CALL", 1)
    torch.manual_seed(0)
    with flash_in_fp32() if kernel == VARLEN else nullcontext():
        yield (
            kernel,
            AttentionOptions(0.3, window, cap, torch.randn(4, requires_grad=True) if sinks else None),
        )


@contextmanager
def flash_in_fp32():
    """Run the pretend GPU's FlashAttention in fp32, where rounding hides no fault."""
    with (
        flash.installed(Card()),
        mock.patch.object(flash, "ITEM_SIZE", 4),
        mock.patch.object(segment_attention, "FLASH_DTYPES", {torch.float32}),
    ):
        yield


def random_qkv(width, dtype=torch.float32):
    return [torch.randn(1, heads, width, 8).to(dtype).requires_grad_() for heads in (4, 2, 2)]


def expected_output(segments, states, options, images=None):
    query, key, value = (x[0] for x in states)
    parts = [
        reference_attention(
            query[:, s.span],
            key[:, s.positions],
            value[:, s.positions],
            options,
            None if images is None else images[s.positions],
        )
        for s in segments
    ]
    return torch.cat(parts, dim=1).transpose(0, 1)[None]


def trained(states, options):
    return states if options.sinks is None else [*states, options.sinks]


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("case", CASES, indirect=True, ids=str)
def test_each_kernel_on_a_packed_row_matches_attention_on_each_sequence_separately(case, share):
    kernel, options = case
    segments = [
        segment
        for segment in Layout("shared_prefix" if share else "packed")(awkward_batch()).segments
        if segment.span
    ]
    segments.sort(key=lambda segment: segment.span.start)
    states = random_qkv(segments[-1].span.stop)
    expected = expected_output(segments, states, options)

    actual = SegmentAttention(segments, CPU, kernel)(*states, options)
    grad_output, inputs = torch.randn_like(expected), trained(states, options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output)
    )


@pytest.mark.parametrize("layers", ["all", "windowed"])
@pytest.mark.parametrize("case", CASES, indirect=True, ids=str)
def test_each_kernel_attends_both_ways_inside_an_image_and_never_across_sequences(case, layers):
    kernel, options = case
    segments = [Segment(range(19), ()), Segment(range(19, 31), (range(12),)), Segment(range(31, 34), ())]
    spans = [range(2), range(3, 11), range(12, 13), range(15, 26), range(31, 34)]  # the fourth is two images
    images = torch.full((34,), -1)
    for span in spans if layers == "all" or options.window else ():
        images[span.start : span.stop] = span.start
    states = random_qkv(34)
    expected = expected_output(segments, states, options, images)

    attend = SegmentAttention(segments, CPU, kernel, bidirectional=Bidirectional(layers, spans))
    actual, grad_output, inputs = (
        attend(*states, options),
        torch.randn_like(expected),
        trained(states, options),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output)
    )


@pytest.mark.parametrize("case", CASES, indirect=True, ids=str)
def test_each_kernel_matches_the_reference_when_split_into_three_calls_with_a_prefix_cache(case):
    kernel, options = case
    a, b, c, d, e, f = (range(*ends) for ends in pairwise(accumulate([0, 7, 1, 2, 6, 1, 3])))
    tree = {a: (), b: (a,), c: (a, b), d: (a, b, c), e: (a, b, c, d[:2]), f: (a,)}
    states, store = random_qkv(f.stop), {}
    expected = expected_output([Segment(*node) for node in tree.items()], states, options)
    grad_output = torch.randn_like(expected)

    def run(nodes, read_spans, kept):
        row = slice(nodes[0].start, nodes[-1].stop)

        def placed(span):
            shift = row.stop - row.start if span in read_spans else -row.start
            return range(span.start + shift, span.stop + shift)

        segments = [Segment(placed(node), tuple(map(placed, tree[node]))) for node in nodes]
        cache = PrefixCache(*({span: placed(span) for span in spans} for spans in (read_spans, kept)), store)
        actual = SegmentAttention(segments, CPU, kernel, cache)(*(x[:, :, row] for x in states), options)
        torch.testing.assert_close(actual, expected[:, row])
        if torch.is_grad_enabled():
            actual.backward(grad_output[:, row])

    passes = [([a, b], [], [a, b]), ([c], [a, b], [c]), ([d, e, f], [a, b, c], [])]
    with torch.no_grad():
        for each in passes[:2]:
            run(*each)
    for each in reversed(passes):
        run(*each)
    inputs = trained(states, options)
    torch.testing.assert_close(
        [x.grad for x in inputs], list(torch.autograd.grad(expected, inputs, grad_output))
    )


def read_cached_prefix(kernel, options, readers, dtype=torch.float32):
    """Cache 1,000 tokens. Return the attention of a pass whose segments read them, and the store."""
    store, read_spans = {}, range(2 * readers, 2 * readers + 1000)
    torch.manual_seed(0)
    with torch.no_grad():
        first = SegmentAttention(
            [Segment(range(1000), ())], CPU, kernel, PrefixCache({}, {0: range(1000)}, store)
        )
        first(*random_qkv(1000, dtype), options)
    segments = [Segment(range(2 * n, 2 * n + 2), (read_spans,)) for n in range(readers)]
    return SegmentAttention(segments, CPU, kernel, PrefixCache({0: read_spans}, {}, store)), store


@pytest.mark.parametrize("kernel", [CPU_FLASH, PORTABLE])
def test_no_copy_of_a_cached_prefix_is_saved_for_backward(kernel):
    (attend, store), saved = read_cached_prefix(kernel, AttentionOptions(0.3), readers=3), []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        attend(*random_qkv(6), AttentionOptions(0.3))
    large = {tensor.data_ptr() for tensor in saved if tensor.numel() >= 1000}
    assert large == {kept.tensor.data_ptr() for kept in store[0].values()}


@pytest.mark.parametrize(("window", "calls", "kept"), [(None, 34, 1000), (10, 1, 9)])
def test_copies_of_prefix_keys_are_bounded_and_a_sliding_window_caches_only_visible_keys(
    window, calls, kept, monkeypatch
):
    (attend, store), copied = read_cached_prefix(PORTABLE, AttentionOptions(0.3, window), readers=100), []

    def counting(group, query, key, *rest, portable=sdpa_attention.attend_group):
        copied.append(key.shape[2])
        return portable(group, query, key, *rest)

    monkeypatch.setattr(sdpa_attention, "attend_group", counting)
    attend(*random_qkv(200), AttentionOptions(0.3, window))
    assert (len(copied), sum(copied)) == (calls, 100 * (kept + 2))
    assert max(copied) <= MAX_KEY_COPIES * 200
    assert [each.tensor.shape[2] for each in store[0].values()] == [kept, kept]


@pytest.mark.parametrize(
    ("kernel", "window", "copies"),
    [(PORTABLE, None, 0), (VARLEN, 500, 0), (VARLEN, 500, 1000), (VARLEN, None, 0)],
)
def test_a_cached_prefix_accumulates_gradients_from_many_sequences_in_fp32(
    kernel, window, copies, monkeypatch
):
    monkeypatch.setattr(segment_attention, "MAX_KEY_COPIES", copies)
    sums = []
    for readers in (1, 300):  # past 256, bf16 can no longer add one more of the same
        with flash.installed(Card()):
            attend, store = read_cached_prefix(
                kernel, options := AttentionOptions(0.3, window), readers, torch.bfloat16
            )
            attend(
                *(x.repeat(1, 1, readers, 1) for x in random_qkv(2, torch.bfloat16)), options
            ).sum().backward()
        sums.append([kept.grad.float() / readers for kept in store[0].values()])
    for one, many in zip(*sums):
        assert (one - many).norm() < 0.02 * one.norm()


@pytest.mark.parametrize("seed", range(12))
def test_flash_attention_matches_the_reference_whether_prefixes_are_copied_or_read_in_place(
    seed, monkeypatch
):
    monkeypatch.setattr(varlen_attention, "COST_PER_QUERY", [0.01, 0.3, 1][seed % 3])
    monkeypatch.setattr(varlen_attention, "COST_PER_CALL", 1)
    segments = [each for each in Layout("shared_prefix")(random_trie(seed)).segments if each.span]
    segments.sort(key=lambda segment: segment.span.start)
    torch.manual_seed(seed)
    states, options = random_qkv(segments[-1].span.stop), AttentionOptions(0.3)
    grad_output = torch.randn_like(expected := expected_output(segments, states, options))
    with flash_in_fp32():
        actual = SegmentAttention(segments, CPU, VARLEN)(*states, options)
        gradients = torch.autograd.grad(actual, states, grad_output)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, states, grad_output))


def test_flash_attention_reads_a_long_cached_prefix_once_and_without_copying_it(monkeypatch):
    calls = []

    def recording(card, query, key, *rest, forward=flash.forward, **options):
        calls.append((len(query), len(key), key.data_ptr()))
        return forward(card, query, key, *rest, **options)

    monkeypatch.setattr(flash, "forward", recording)
    with flash_in_fp32():
        attend, store = read_cached_prefix(VARLEN, AttentionOptions(0.3), readers=100)
        calls.clear()
        attend(*(states := random_qkv(200)), AttentionOptions(0.3)).sum().backward()
    assert calls == [(200, 200, states[1].data_ptr()), (200, 1000, store[0][None, "key"].tensor.data_ptr())]


def test_each_layer_has_its_own_cache_entry_unless_it_reuses_another_layers_keys_and_values():
    store, modules = {}, [nn.Module() for _ in range(3)]
    attend = SegmentAttention([Segment(range(4), ())], CPU, CPU_FLASH, PrefixCache({}, {0: range(4)}, store))
    shared = random_qkv(4)
    with torch.no_grad():
        for module, states in zip(modules, (shared, random_qkv(4), shared)):
            attend(*states, AttentionOptions(0.3, module=module))
    assert list(store[0]) == [(module, name) for module in modules[:2] for name in ("key", "value")]


@pytest.mark.parametrize(
    "extra", [{"position_bias": torch.zeros(2)}, {"dropout": 0.1}, {"attention_mask": torch.zeros(1)}]
)
def test_attention_raises_on_arguments_that_it_does_not_implement(extra):
    states = torch.zeros(3, 1, 2, 1, 4)
    with pytest.raises(Unsupported, match=next(iter(extra))):
        attention_forward(nn.Module(), *states, padless=lambda *_: None, **extra)
