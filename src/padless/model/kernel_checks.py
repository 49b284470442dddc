"""Each kernel against its formula, on the device and in the precision that will run, gradients included.

The formulas run on the CPU in fp32. A check returns the error that it saw, or raises `Unsupported`.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.layout.inputs import Segment
from padless.model.attention import AttentionLayer, Options, Unsupported
from padless.model.head import Head
from padless.model.segment_attention import PORTABLE, SegmentAttention

# bf16's is three times what rounding does to the worst token. fp32's leaves room for TF32.
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 8e-2}
# Longer than any of the device's kernels' tiles, and a multiple of none.
LONGEST = {"cpu": 541, "cuda": 1061}
WINDOW = 150


def check_attention(
    kernel: str, layers: Iterable[AttentionLayer], device: torch.device, dtype: torch.dtype
) -> float:
    errors, end = [], LONGEST[device.type]
    segments = [  # the second and third branch off the first
        Segment(range(end), ()),
        Segment(range(end, end + 139), (range(531),)),
        Segment(range(end + 139, end + 140), (range(531), range(end, end + 39))),
        Segment(range(end + 140, end + 143), ()),
    ]
    for layer in probe_layers(layers):
        if kernel != PORTABLE and layer.options.softcap:
            raise Unsupported("it cannot cap attention scores")
        if kernel != PORTABLE and layer.key_dim != layer.value_dim:
            raise Unsupported("it needs keys and values of one width")
        sizes = (
            (layer.query_heads, layer.key_dim),
            (layer.heads, layer.key_dim),
            (layer.heads, layer.value_dim),
        )
        # [1, heads, tokens, dim], with the strides that a model's projections give them
        states = [x.transpose(1, 2) for x in noise(*((1, segments[-1].own.stop, *size) for size in sizes))]
        attend = partial(SegmentAttention(segments, device, kernel), options=layer.options)
        errors.append(
            _compare(attend, partial(_attend_by_formula, segments, layer.options), states, device, dtype)
        )
    return max(errors)


def probe_layers(layers: Iterable[AttentionLayer]) -> list[AttentionLayer]:
    """One small layer for each kind, with a scale that no kernel would assume and a window that is felt."""
    kinds = {}
    for layer in layers:
        heads = min(layer.heads, 2)
        small = layer._replace(query_heads=layer.query_heads // layer.heads * heads, heads=heads)
        for window in (None, layer.options.window and WINDOW):  # a window is dropped where it holds every key
            options = Options(2 * layer.key_dim**-0.5, window, layer.options.softcap)
            kinds[small._replace(options=options)] = True
    return list(kinds)


def attention_formula(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """`[heads, tokens, dim]` each. The queries are the last of the keys."""
    visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(
        own := key.shape[1] - query.shape[1]
    )
    if options.window:
        visible = visible.triu(own - options.window + 1)
    mask, outputs = torch.where(visible, 0, -torch.inf), []
    for head, queries in enumerate(query):  # one at a time, which keeps the scores in the CPU's cache
        key_head = head * len(key) // len(query)
        scores = queries * options.scale @ key[key_head].T
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        outputs.append((scores + mask).softmax(-1) @ value[key_head])
    return torch.stack(outputs)


def _attend_by_formula(
    segments: list[Segment], options: Options, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    parts = [
        attention_formula(query[0][:, s.own], key[0][:, s.path], value[0][:, s.path], options)
        for s in segments
    ]
    return torch.cat(parts, dim=1).transpose(0, 1)[None]


def check_head(head: Head, device: torch.device, dtype: torch.dtype) -> float:
    targets, temperature = torch.arange(0, 200, 5), 0.7

    def chunked(hidden: Tensor, weight: Tensor) -> Tensor:
        linear = nn.Linear(1, 1, bias=False)
        linear.weight = weight
        return head.logprobs(linear, hidden, targets.to(device), temperature)

    def formula(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden @ weight.T * head.scale
        logits = torch.tanh(logits / head.cap) * head.cap if head.cap else logits
        return -F.cross_entropy(logits / temperature, targets, reduction="none")

    hidden, weight = noise((len(targets), 64), (200, 64))
    return _compare(chunked, formula, [hidden, weight / 8 / head.scale], device, dtype, passes=2)


def noise(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def require_close(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """Vector by vector along the last dimension, so that a few wrong tokens are not lost among the rest."""
    lengths = expected.norm(dim=-1)
    error = float(((actual.cpu().float() - expected).norm(dim=-1) / (lengths + lengths.mean())).max())
    if not error <= TOLERANCE[dtype]:
        raise Unsupported(f"its {what} is {error:.1%} off the formula's")
    return error


@torch.enable_grad()
def _compare(
    kernel: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    inputs: list[Tensor],
    device: torch.device,
    dtype: torch.dtype,
    passes: int = 1,  # a second adds to a gradient that is there, as a second microbatch does
) -> float:
    ours = [nn.Parameter(tensor.to(device, dtype, copy=True)) for tensor in inputs]
    theirs = [nn.Parameter(tensor.to(dtype).float()) for tensor in inputs]
    expected = formula(*theirs)
    upstream = noise((2, *expected.shape))[0][1]
    (passes * expected * upstream).sum().backward()
    for _ in range(passes):
        actual = kernel(*ours)
        (actual * upstream.to(device)).sum().backward()
    errors = [require_close("output", actual.detach(), expected.detach(), dtype)]
    for own, other in zip(ours, theirs):
        assert other.grad is not None
        gradient = torch.zeros_like(own) if own.grad is None else own.grad
        errors.append(require_close("gradient", gradient, other.grad, dtype))
    return max(errors)
