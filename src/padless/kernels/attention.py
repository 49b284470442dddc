"""The one attention function that padless registers with transformers.

It holds no logic of its own: a forward pass names an `AttentionFn` through the `padless` keyword, which
transformers hands down to every attention layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from padless.errors import first_line
from padless.kernels.block_forward import ATTENTION_KEY, current_run
from padless.kernels.opaque_op import call_eagerly, shape_only

# Passed down by transformers, and of no consequence for the result.
_IRRELEVANT = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    "deterministic",
}


class Unsupported(Exception):
    """The model asks for something that padless's attention does not implement."""


def failure_reason(check: Callable[..., object], *arguments: Any) -> str | None:
    """Why the check failed, or None."""
    try:
        check(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Unsupported as error:
        return str(error)
    except Exception as error:  # a model that was never meant for this path may fail in any way
        return f"it raised {type(error).__name__}: {first_line(error)}"
    return None


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None  # a token sees this many keys, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [query heads]: a score that each query sees beside those of its keys
    module: nn.Module | None = None  # the layer that asks

    @property
    def kind(self) -> "AttentionOptions":
        """What layers may have in common."""
        return AttentionOptions(self.scale, self.window, self.softcap)


class AttentionLayer(NamedTuple):
    """What one layer asks of attention."""

    query_heads: int
    kv_heads: int  # of keys and values
    key_dim: int
    value_dim: int
    options: AttentionOptions  # only their `kind`
    has_sinks: bool = False
    kv_source: int | None = None  # the earlier attention layer whose keys and values it reads


class SharedKVTracker:
    """Which layer made the keys and values that a layer of this pass attends to. Gemma 4's last make none."""

    def __init__(self) -> None:
        self._makers = WeakIdKeyDictionary()  # of each tensor of keys, by window
        self._owners: dict[nn.Module | None, nn.Module | None] = {}

    def of(self, key: Tensor, options: AttentionOptions) -> nn.Module | None:
        if options.module not in self._owners:  # gradient checkpointing asks again, with other tensors
            makers = self._makers.setdefault(key, {})
            self._owners[options.module] = makers.setdefault(options.window, options.module)
        return self._owners[options.module]


class AttentionFn(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """`[rows, heads, width, dim]` each, to `[rows, width, heads, dim]`."""
        ...


class RecordingAttention:
    """An `AttentionFn` that adds to `layers` what each layer asks of another."""

    def __init__(self, attend: AttentionFn, layers: list[AttentionLayer]) -> None:
        self._attend, self._layers = attend, layers
        self._owners, self._numbers = SharedKVTracker(), dict[nn.Module | None, int]()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        owner, self._numbers[options.module] = self._owners.of(key, options), len(self._layers)
        shape = query.shape[1], key.shape[1], key.shape[-1], value.shape[-1]
        kv_source = None if owner is options.module else self._numbers[owner]
        self._layers.append(AttentionLayer(*shape, options.kind, options.sinks is not None, kv_source))
        return self._attend(query, key, value, options)


def set_attn_implementation(model: nn.Module, name: str) -> None:
    model.config._attn_implementation = name  # type: ignore[union-attr]


def register_attention() -> None:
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
    **others: Any,
) -> tuple[Tensor, None]:
    if padless is None:
        raise Unsupported("its layers do not pass keyword arguments on to attention")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("its attention is not causal")
    for name, given in (others | {"attention_mask": attention_mask}).items():
        if name not in _IRRELEVANT and (isinstance(given, Tensor) or given):
            raise Unsupported(f"its attention takes `{name}`, which padless does not implement")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not torch.compiler.is_compiling():
        return padless(
            query, key, value, AttentionOptions(scale, sliding_window, softcap, s_aux, module)
        ), None
    inputs = [each.transpose(1, 2) for each in (query, key, value)] + ([] if s_aux is None else [s_aux])
    like = shape_only(query, (*inputs[0].shape[:3], value.shape[3]))
    return call_eagerly(_attend, module, inputs, [like], scale, sliding_window, softcap)[0], None


def _attend(
    module: nn.Module, inputs: list[Tensor], scale: float, window: int | None, softcap: float | None
) -> list[Tensor]:
    """A compiled block's attention. `inputs` are `[rows, width, heads, dim]` each, and then any sinks."""
    run, sinks = current_run.get(), inputs[3] if len(inputs) > 3 else None
    assert run
    states = (each.transpose(1, 2) for each in inputs[:3])
    return [run.attend(*states, AttentionOptions(scale, window, softcap, sinks, module))]
