"""The attention function that padless registers with transformers, and what all attention kernels share.

The registered function computes nothing itself. The model is called with an `AttentionFn` in the `padless`
keyword, transformers hands that down to every attention layer, and the registered function calls it.

A query's keys may lie in several places, such as a shared prefix and its own sequence. A flash kernel attends
to one such set at a time, and the results are merged by the log-sum-exp of each query's scores. Given the
merged output and log-sum-exp, the kernel's backward pass on one set of keys yields exactly that set's part of
the gradient. An attention sink is one more score with a value of zero, so it is merged in the same way, and
kernels need not know about sinks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from padless.errors import first_line
from padless.kernels.block_forward import ATTENTION_KEY, current_context
from padless.kernels.opaque_op import call_eagerly, shape_only
from padless.layout.microbatch import Segment

# Keyword arguments that transformers passes to attention, and that do not affect its result.
_IGNORED_KWARGS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    "deterministic",
}


class Unsupported(Exception):
    """A fast path cannot run this model, or gives wrong results on it.

    The message is a clause that completes "..., because", such as "it needs bf16".
    """


def failure_reason(check: Callable[..., object], *args: Any) -> str | None:
    """Call `check(*args)`, and return why it failed, or None if it passed. Out-of-memory errors propagate."""
    try:
        check(*args)
    except torch.OutOfMemoryError:
        raise
    except Unsupported as error:
        return str(error)
    except Exception as error:  # a model that was never meant for this path may fail in any way
        return f"it raised {type(error).__name__}: {first_line(error)}"
    return None


class AttentionOptions(NamedTuple):
    """The arguments of an attention call besides its queries, keys and values."""

    scale: float
    window: int | None = None  # the sliding window: a token sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [query heads] an extra score that joins each query's softmax
    module: nn.Module | None = None  # the calling layer

    @property
    def kind(self) -> "AttentionOptions":
        """These options with only the scale, sliding window and softcap kept, for comparing layers."""
        return AttentionOptions(self.scale, self.window, self.softcap)


class Bidirectional(NamedTuple):
    """The spans of a packed row whose tokens also attend to later tokens of their span, as in Gemma's images.

    A sliding window limits only how far back a token sees.
    """

    layers: Literal["all", "windowed"]  # "windowed" leaves the layers without a sliding window causal
    spans: list[range]  # ascending. One that crosses from a sequence's tokens into the next one's is two


class AttentionLayer(NamedTuple):
    """The shape and options of one attention layer, as recorded in a test forward pass at start-up."""

    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    options: AttentionOptions  # without sinks or module
    has_sinks: bool = False
    kv_source: int | None = None  # the index of an earlier layer whose keys and values this one reuses

    def why_no_flash_kernel(self) -> str | None:
        """Return why no flash attention kernel, on a GPU or a CPU, can compute this layer, or else None."""
        if self.options.softcap:
            return "it cannot cap attention scores"
        if self.key_dim != self.value_dim:
            return "it needs keys and values with the same head dimension"
        return None


class AttentionFn(Protocol):
    """Computes attention for every layer of one forward pass.

    Queries, keys and values are `[rows, heads, tokens, dim]`, and the output is `[rows, tokens, heads, dim]`.
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor: ...


class SharedKVTracker:
    """Detects, in one forward pass, layers that reuse an earlier layer's keys and values, as in Gemma 4."""

    def __init__(self) -> None:
        self._first_users = WeakIdKeyDictionary()  # for each tensor of keys, its first layer by window
        self._owners: dict[nn.Module | None, nn.Module | None] = {}

    def find_owner(self, key: Tensor, options: AttentionOptions) -> nn.Module | None:
        """Return the first layer that attended to this `key` tensor, which is usually the calling layer."""
        if options.module not in self._owners:  # recomputation under checkpointing brings other tensors
            first_users = self._first_users.setdefault(key, {})
            self._owners[options.module] = first_users.setdefault(options.window, options.module)
        return self._owners[options.module]


class RecordingAttention:
    """Wraps an attention function, and appends each call's head counts, sizes and options to `layers`."""

    def __init__(self, attention_fn: AttentionFn, layers: list[AttentionLayer]) -> None:
        self._attention_fn, self._layers = attention_fn, layers
        self._tracker = SharedKVTracker()
        self._indices: dict[nn.Module | None, int] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self._indices[options.module] = len(self._layers)
        owner = self._tracker.find_owner(key, options)
        shape = query.shape[1], key.shape[1], key.shape[-1], value.shape[-1]
        kv_source = None if owner is options.module else self._indices[owner]
        self._layers.append(AttentionLayer(*shape, options.kind, options.sinks is not None, kv_source))
        return self._attention_fn(query, key, value, options)


def set_attn_implementation(model: nn.Module, name: str) -> None:
    model.config._attn_implementation = name  # type: ignore[union-attr]


def register_attention() -> None:
    """Register `attention_forward` with transformers, under the name `ATTENTION_KEY`."""
    from transformers import AttentionInterface  # slow to import, and a dry run needs none of it

    AttentionInterface.register(ATTENTION_KEY, attention_forward)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    padless: AttentionFn | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It delegates to the callable passed as `padless=`.

    Raises `Unsupported` for any argument that padless would otherwise silently ignore.
    """
    if padless is None:
        raise Unsupported("its layers do not pass keyword arguments on to attention")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("its attention is not causal")
    for name, given in (kwargs | {"attention_mask": attention_mask}).items():
        if name not in _IGNORED_KWARGS and (isinstance(given, Tensor) or given):
            raise Unsupported(f"its attention takes `{name}`, which padless does not implement")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not torch.compiler.is_compiling():
        options = AttentionOptions(scale, sliding_window, softcap, s_aux, module)
        return padless(query, key, value, options), None
    inputs = [states.transpose(1, 2) for states in (query, key, value)]
    if s_aux is not None:
        inputs.append(s_aux)
    like = shape_only(query, (*inputs[0].shape[:3], value.shape[3]))
    return call_eagerly(_attend_eagerly, module, inputs, [like], scale, sliding_window, softcap)[0], None


def _attend_eagerly(
    module: nn.Module, inputs: list[Tensor], scale: float, window: int | None, softcap: float | None
) -> list[Tensor]:
    """Run attention in eager mode, on behalf of a compiled transformer block.

    `inputs` are the queries, keys and values as `[rows, tokens, heads, dim]`, and then any attention sinks.
    """
    context, sinks = current_context.get(), inputs[3] if len(inputs) > 3 else None
    assert context
    query, key, value = (states.transpose(1, 2) for states in inputs[:3])
    return [context.attention_fn(query, key, value, AttentionOptions(scale, window, softcap, sinks, module))]


def group_segments(segments: list[Segment], max_keys: int) -> list[list[Segment]]:
    """Group adjacent sequences of a packed row so that each group attends to at most `max_keys` tokens.

    A shared prefix counts once for each sequence that reads it. A sequence of more than `max_keys` tokens
    forms a group of its own.
    """
    groups: list[list[Segment]] = []
    num_keys = 0
    for segment in segments:
        if not groups or num_keys + segment.num_keys > max_keys:
            groups.append([])
            num_keys = 0
        groups[-1].append(segment)
        num_keys += segment.num_keys
    return groups


def spans_within(spans: list[range], outer: range) -> list[range]:
    """Return the parts of these disjoint, ascending spans that lie in `outer`."""
    first = bisect_right(spans, outer.start, key=lambda span: span.stop)
    last = bisect_left(spans, outer.stop, key=lambda span: span.start)
    return [range(max(span.start, outer.start), min(span.stop, outer.stop)) for span in spans[first:last]]


def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenate tensors as `torch.cat` does, but return a single tensor without copying it."""
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def split_keys_and_values(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Split the flat list `[*key_tensors, *value_tensors]` into its two halves."""
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


def merge_logsumexp_(logsumexp: Tensor, part_logsumexp: Tensor) -> None:
    """Set `logsumexp` to `logaddexp(logsumexp, part_logsumexp)`, to include more attention scores in it."""
    logsumexp.copy_(torch.logaddexp(logsumexp, part_logsumexp))


def merge_sinks_(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    """Apply `[heads]` attention sinks to a `[tokens, heads, dim]` output and its log-sum-exp, in place."""
    output.mul_((logsumexp - sinks.float()).sigmoid_()[..., None])
    merge_logsumexp_(logsumexp, sinks.float())


def sinks_backward(grad_output: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Return the `[heads]` gradient of the attention sinks. `output` and `logsumexp` must include them."""
    probabilities = (sinks.float() - logsumexp).exp_()
    return -(probabilities * (grad_output.float() * output).sum(-1)).sum(0)
