"""Checks each kernel's output and gradients against a reference formula, on random inputs.

A kernel runs on the run's device and in its dtype, and the formula on the CPU in fp32. A check returns the
largest relative error that it saw, or raises `Unsupported`.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.attention import (
    AttentionLayer,
    AttentionOptions,
    Bidirectional,
    Unsupported,
    spans_within,
)
from padless.kernels.fused_head import FusedHead, make_logprob_fn
from padless.kernels.prefix_cache import PrefixCache, PrefixStore
from padless.kernels.segment_attention import PORTABLE, VARLEN, SegmentAttention
from padless.kernels.varlen_attention import MAX_HEAD_DIM
from padless.layout.microbatch import Segment

# The largest relative error that a kernel may have. In bf16 it is three times the worst token's rounding
# error. In fp32 it allows for TF32 matmuls.
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 8e-2}
# The test sequence's length: more than any attention kernel's tile size on that device, and no multiple of
# it.
PROBE_LENGTH = {"cpu": 541, "cuda": 1061}
PROBE_WINDOW = 150
SPLIT_AT = (
    450  # the test row's cached tokens, which end within a sliding window of where its sequences diverge
)
# Images in the test row's first sequence: one at its start, one longer than the sliding window, and one that
# two chunks of queries divide.
PROBE_IMAGES = [range(2), range(20, 290), range(460, 525)]


def check_attention(
    kernel: str,
    layers: Iterable[AttentionLayer],
    device: torch.device,
    dtype: torch.dtype,
    with_images: bool = False,
) -> float:
    """Check an attention kernel against the reference formula, and return the largest relative error.

    Each distinct kind of layer runs a test input of packed sequences twice: in one call, and split into two
    calls, of which the second attends to the cached keys and values of the first. `with_images` gives the
    input spans in which attention goes both ways.
    """
    errors, end, kinds = [], PROBE_LENGTH[device.type], probe_layers(layers)
    segments = [  # the second and third branch off the first late, and the last after a short prefix
        Segment(range(end), ()),
        Segment(range(end, end + 139), (range(531),)),
        Segment(range(end + 139, end + 140), (range(531), range(end, end + 39))),
        Segment(range(end + 140, end + 143), ()),
        Segment(range(end + 143, end + 150), (range(end + 140, end + 142),)),
    ]
    images = [*PROBE_IMAGES, range(end, end + 30), range(end + 145, end + 150)] if with_images else []
    if kernel == VARLEN and all(layer.key_dim > MAX_HEAD_DIM for layer in kinds):
        raise Unsupported(f"it does not support a head dimension above {MAX_HEAD_DIM}")
    for layer in kinds:
        if kernel != PORTABLE and (reason := layer.why_no_flash_kernel()):
            raise Unsupported(reason)
        heads = layer.query_heads, layer.kv_heads, layer.kv_heads
        dims = layer.key_dim, layer.key_dim, layer.value_dim
        shapes = [(1, segments[-1].span.stop, *size) for size in zip(heads, dims)]
        # q, k and v as [1, heads, tokens, dim], with the strides that a model's projections give them
        inputs = [x.transpose(1, 2) for x in random_tensors(*shapes)]
        if layer.has_sinks:
            inputs.append(probe_sinks(layer))
        kernels = [
            partial(attend, kernel, segments, images, layer.options)
            for attend in (_attend_in_one_pass, _attend_in_two_passes)
        ]
        formula = partial(_attend_by_formula, segments, images, layer.options)
        errors.append(_compare(kernels, formula, inputs, device, dtype))
    return max(errors)


def _attend_in_one_pass(
    kernel: str, segments: list[Segment], images: list[range], options: AttentionOptions, *inputs: Tensor
) -> Tensor:
    query, key, value, options = _unpack_inputs(options, *inputs)
    attend = SegmentAttention(segments, query.device, kernel, bidirectional=Bidirectional("all", images))
    return attend(query, key, value, options)


def _attend_in_two_passes(
    kernel: str, segments: list[Segment], images: list[range], options: AttentionOptions, *inputs: Tensor
) -> Tensor:
    """Compute attention in two calls, as for a sequence that is split over two microbatches.

    The first call caches the keys and values of the first `SPLIT_AT` tokens, and the second attends to them.
    """
    query, key, value, options = _unpack_inputs(options, *inputs)
    device, width, store = query.device, segments[-1].span.stop - SPLIT_AT, PrefixStore()
    boundary = SPLIT_AT - 40
    write_spans: dict[Hashable, range] = {"first": range(boundary), "second": range(boundary, SPLIT_AT)}
    read_spans = {name: range(width + span.start, width + span.stop) for name, span in write_spans.items()}

    def in_second_pass(span: range) -> list[range]:
        cached = list(read_spans.values()) if span.start < SPLIT_AT else []
        return [*cached, range(max(0, span.start - SPLIT_AT), span.stop - SPLIT_AT)]

    paths = [[part for span in (*s.ancestors, s.span) for part in in_second_pass(span)] for s in segments]
    later = [Segment(path[-1], tuple(path[:-1])) for path in paths]
    later_images = [in_second_pass(image)[-1] for image in images if image.start >= SPLIT_AT]
    first, second = (
        SegmentAttention(row, device, kernel, cache, bidirectional=Bidirectional("all", spans))
        for row, cache, spans in (
            ([Segment(range(SPLIT_AT), ())], PrefixCache({}, write_spans, store), images),
            (later, PrefixCache(read_spans, {}, store), later_images),
        )
    )

    def attend(attention: SegmentAttention, tokens: slice) -> Tensor:
        return attention(query[:, :, tokens], key[:, :, tokens], value[:, :, tokens], options)

    with torch.no_grad():
        attend(first, slice(SPLIT_AT))
    # Autograd runs the second call's backward first, so the gradients of the cached keys and values are ready
    # when the first call's backward needs them.
    return torch.cat([attend(first, slice(SPLIT_AT)), attend(second, slice(SPLIT_AT, None))], dim=1)


def _unpack_inputs(
    options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, AttentionOptions]:
    return query, key, value, options._replace(sinks=sinks)


def probe_sinks(layer: AttentionLayer) -> Tensor:
    """Return `[query heads]` attention sinks for a test input, large enough to change attention's output."""
    return torch.linspace(4, 8, layer.query_heads)


def probe_layers(layers: Iterable[AttentionLayer]) -> list[AttentionLayer]:
    """Return small stand-ins (with few heads) for each distinct kind of attention layer, to test kernels on.

    Their scale is not the default, and their sliding window is short, so a kernel that ignores either fails.
    """
    kinds = {}
    for layer in layers:
        heads = min(layer.kv_heads, 2)
        small = layer._replace(query_heads=layer.query_heads // layer.kv_heads * heads, kv_heads=heads)
        for window in (None, layer.options.window and PROBE_WINDOW):  # a window that hides no key is dropped
            options = AttentionOptions(2 * layer.key_dim**-0.5, window, layer.options.softcap)
            kinds[small._replace(options=options, kv_source=None)] = True
    return list(kinds)


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, images: Iterable[range] = ()
) -> Tensor:
    """Return causal attention on `[heads, tokens, dim]`, computed with an explicit softmax.

    If there are fewer queries than keys, the queries belong to the last tokens. `images` are spans of the
    queries in which attention goes both ways.
    """
    offset = key.shape[1] - query.shape[1]
    visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(offset)
    for image in images:
        visible[image.start : image.stop, : offset + image.stop] = True
    if options.window:
        visible = visible.triu(offset - options.window + 1)
    mask, outputs = torch.where(visible, 0, -torch.inf), []
    for head, queries in enumerate(query):  # one at a time, which keeps the scores in the CPU's cache
        key_head = head * len(key) // len(query)
        scores = queries * options.scale @ key[key_head].T
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        scores = scores + mask
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks[head].expand(len(scores), 1)], dim=1)
        outputs.append(scores.softmax(-1)[:, : key.shape[1]] @ value[key_head])
    return torch.stack(outputs)


def _attend_by_formula(
    segments: list[Segment], images: list[range], options: AttentionOptions, *inputs: Tensor
) -> Tensor:
    query, key, value, options = _unpack_inputs(options, *inputs)
    parts = []
    for segment in segments:
        span, keys = segment.span, segment.positions
        own = [range(x.start - span.start, x.stop - span.start) for x in spans_within(images, span)]
        parts.append(reference_attention(query[0][:, span], key[0][:, keys], value[0][:, keys], options, own))
    return torch.cat(parts, dim=1).transpose(0, 1)[None]


def check_head(
    head: FusedHead, device: torch.device, dtype: torch.dtype, with_entropy: bool = False
) -> float:
    """Check the fused LM head against full logits, and return the largest relative error.

    It uses several chunks of positions, because adding up the chunks' weight gradients takes a different
    matmul kernel.
    """
    targets, temperature = torch.arange(0, 200, 5), 0.7
    head = replace(head, chunk_rows=16)

    def chunked(hidden: Tensor, weight: Tensor) -> Tensor:
        linear = nn.Linear(1, 1, bias=False)
        linear.weight = weight
        logits_fn = make_logprob_fn(targets.to(device))
        return head.reduce(linear, hidden, logits_fn, [(temperature, len(targets))], with_entropy)

    def formula(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden @ weight.T * head.scale
        logits = torch.tanh(logits / head.cap) * head.cap if head.cap else logits
        logits = logits / temperature
        logprobs = -F.cross_entropy(logits, targets, reduction="none")
        if with_entropy:
            return torch.stack([logprobs, F.cross_entropy(logits, logits.softmax(-1), reduction="none")], -1)
        return logprobs

    hidden, weight = random_tensors((len(targets), 64), (200, 64))
    return _compare([chunked], formula, [hidden, weight / 8 / head.scale], device, dtype, passes=2)


def random_tensors(*shapes: tuple[int, ...], seed: int = 0) -> list[Tensor]:
    """Return a standard normal CPU tensor of each shape, without touching the global random state."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def require_close(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """Return the largest relative error of `actual`, or raise `Unsupported` if that exceeds the tolerance.

    Each vector along the last dimension is compared by itself, so that a few wrong tokens are not lost among
    the rest. `what` names the tensor in the message.
    """
    lengths = expected.norm(dim=-1)
    error = float(((actual.cpu().float() - expected).norm(dim=-1) / (lengths + lengths.mean())).max())
    if not error <= TOLERANCE[dtype]:
        raise Unsupported(f"its {what} differs from the reference formula's by {error:.1%}")
    return error


def fp32_norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=torch.float32))


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0) -> float:
    """Return `|actual - expected| / (|expected| + floor)` in the L2 norm, or infinity in place of NaN."""
    error = fp32_norm(actual - expected) / (fp32_norm(expected) + floor + 1e-30)
    return math.inf if math.isnan(error) else error


def error_floor(gradients: Iterable[Tensor]) -> float:
    """Return the `floor` for `relative_error` among these gradients: a hundredth of the largest one's norm.

    Without it, a gradient that is zero except for rounding, such as that of the key projection's bias, would
    show a huge relative error.
    """
    return 0.01 * max(map(fp32_norm, gradients), default=0)


@torch.enable_grad()
def _compare(
    kernels: Iterable[Callable[..., Tensor]],
    formula: Callable[..., Tensor],
    inputs: list[Tensor],
    device: torch.device,
    dtype: torch.dtype,
    passes: int = 1,  # a second pass adds to an existing gradient, as a second microbatch does
) -> float:
    """Compare each kernel's output and input gradients with a reference `formula`. Return the worst error."""
    formula_inputs = [nn.Parameter(tensor.to(dtype).float()) for tensor in inputs]
    expected = formula(*formula_inputs)
    (grad_output,) = random_tensors(expected.shape, seed=1)  # seed 0 would repeat some of the inputs
    (passes * expected * grad_output).sum().backward()
    errors = []
    for kernel in kernels:
        kernel_inputs = [nn.Parameter(tensor.to(device, dtype, copy=True)) for tensor in inputs]
        for _ in range(passes):
            actual = kernel(*kernel_inputs)
            (actual * grad_output.to(device)).sum().backward()
        errors.append(require_close("output", actual.detach(), expected.detach(), dtype))
        for leaf, reference in zip(kernel_inputs, formula_inputs):
            assert reference.grad is not None
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            errors.append(require_close("gradient", gradient, reference.grad, dtype))
    return max(errors)
