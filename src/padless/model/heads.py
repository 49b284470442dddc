"""The modules that a run trains or scores with: `Policy`, `Critic` and `RewardModel`.

Each wraps a transformers model and a head in one module, so that FSDP shards both under one root. In the
shapes below, P is the number of token positions at which the head is evaluated.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.attention import AttentionFn, Bidirectional, register_attention, set_attn_implementation
from padless.kernels.block_forward import (
    ATTENTION_KEY,
    RECURRENCE_KEY,
    CompiledPass,
    compiled_pass,
    install_block_forward,
    set_context_var,
)
from padless.kernels.fused_head import FusedHead, LogitsFn, make_logprob_fn, reduce_unfused
from padless.kernels.prefix_cache import PrefixCache, PrefixStore
from padless.kernels.recurrent.interception import FAST_KERNELS, RecurrenceBackend, intercept_recurrences
from padless.kernels.recurrent.recurrences import RecurrenceFn
from padless.kernels.recurrent.segment_recurrence import SegmentRecurrence
from padless.kernels.segment_attention import PORTABLE, SegmentAttention
from padless.layout.inputs import ModelInputs
from padless.model.blocks import transformer_blocks
from padless.model.classifier import init_score_weight
from padless.model.compile import Compiler, grad_mode_without_saving
from padless.model.limits import bidirectional_layers
from padless.model.lora.token_rows import active_rows
from padless.model.vision.embeddings import (
    IMAGES_KEY,
    ImageEmbeddings,
    embed_images,
    stand_in_id,
    token_types,
)

# A function that makes a `Policy` return another per-token value than log-probs, such as a divergence from a
# teacher. It is called as `fn(policy, model_kwargs, inputs)`.
OutputFn = Callable[["Policy", dict[str, Any], ModelInputs], Tensor]
# The name of a method that is added to an LM head which FSDP shards separately. Calling it with `(fn, *args)`
# runs `fn(*args)` while the head's weights are gathered.
WITH_WEIGHTS = "padless_with_weights"


class Scorer(nn.Module):
    """The base class of modules that map a microbatch to one fp32 value for each response token."""

    has_entropy = False  # whether the outputs come from a distribution over tokens

    def __init__(self, model: Any) -> None:
        super().__init__()
        register_attention()
        for index, block in enumerate(transformer_blocks(model)):
            install_block_forward(block, index)
        self.model, self.attention = model, PORTABLE
        self.recurrence = FAST_KERNELS if intercept_recurrences(model) else None
        self.default_attention: str = model.config._attn_implementation
        self.compiler: Compiler | None = None

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiler and self.compiler.enabled)

    def copy_kernels_from(self, checked: "Scorer") -> None:
        """Use the attention and recurrent kernels of `checked`, a copy that passed the start-up check."""
        self.attention, self.recurrence = checked.attention, checked.recurrence

    def forward(self, inputs: ModelInputs, store: PrefixStore | None = None, *output_fn: OutputFn) -> Tensor:
        with self.compiled_blocks(inputs.input_ids.shape[1]):
            outputs = self.outputs(self.model_kwargs(inputs, store), inputs, *output_fn)
        return outputs.index_select(0, inputs.output_index)

    def compiled_blocks(self, width: int) -> AbstractContextManager[None]:
        """Return a context in which a compiled model runs its compiled blocks, on rows of `width` tokens."""
        compiled = None
        # torch.compile would build a separate graph for a single token, so such an input runs eagerly.
        if self.compiler and self.is_compiled and width > 1:
            compiled = CompiledPass(self.compiler.block_forward, torch.is_grad_enabled())
        return set_context_var(compiled_pass, compiled)

    def outputs(self, kwargs: dict[str, Any], inputs: ModelInputs) -> Tensor:
        """Run the model and return fp32 `[len(inputs.logit_positions)]`, one value for each position."""
        raise NotImplementedError

    def custom_attention_kwargs(
        self, input_ids: Tensor, position_ids: Tensor, attend: AttentionFn, recur: RecurrenceFn | None = None
    ) -> dict[str, Any]:
        """Switch the model to padless's attention, and return the keyword arguments for one forward pass.

        `attend` computes the attention layers. A hybrid model also needs `recur`, for its recurrent layers.
        """
        set_attn_implementation(self.model, ATTENTION_KEY)
        kwargs: dict[str, Any] = {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False}
        kwargs[ATTENTION_KEY] = attend
        if recur and self.recurrence:
            kwargs[RECURRENCE_KEY] = RecurrenceBackend(recur, self.recurrence)
        return kwargs

    def model_kwargs(self, inputs: ModelInputs, store: PrefixStore | None = None) -> dict[str, Any]:
        """Return the model's keyword arguments for a microbatch, and select its attention function.

        Packed inputs use padless's attention, and padded ones use transformers'. `store` holds the attention
        keys and values of prefixes that earlier microbatches computed.
        """
        if inputs.segments:
            device, store = inputs.input_ids.device, PrefixStore() if store is None else store
            cache = PrefixCache(inputs.read_spans, inputs.write_spans, store)
            layers = bidirectional_layers(self.model.config) if inputs.image_spans else None
            bidirectional = Bidirectional(layers, inputs.image_spans) if layers else None
            attend = SegmentAttention(
                inputs.segments, device, self.attention, cache, not self.is_compiled, bidirectional
            )
            recur = SegmentRecurrence(inputs.segments, device, cache)
            kwargs = self.custom_attention_kwargs(inputs.input_ids, inputs.position_ids, attend, recur)
        else:
            set_attn_implementation(self.model, self.default_attention)
            names = ("input_ids", "position_ids", "attention_mask")
            kwargs = {name: getattr(inputs, name) for name in names} | {"use_cache": False}
        if inputs.image_positions is None:
            return kwargs
        assert inputs.image_features is not None, "the inputs have images, but nothing encoded them"
        return self.with_images(kwargs, ImageEmbeddings(inputs.image_positions, inputs.image_features))

    def with_images(self, kwargs: dict[str, Any], images: ImageEmbeddings) -> dict[str, Any]:
        """Return the keyword arguments of a forward pass with its images added."""
        ids = kwargs["input_ids"]
        ids = ids.flatten().index_fill(0, images.positions, stand_in_id(self.model.config)).view_as(ids)
        # transformers builds its attention mask from the token types. padless's attention has the spans.
        types = {} if ATTENTION_KEY in kwargs else token_types(self.model, ids, images.positions)
        return kwargs | types | {"input_ids": ids, IMAGES_KEY: images}

    def hidden_states(self, kwargs: dict[str, Any], positions: Tensor) -> Tensor:
        """Run the backbone and return its last hidden states at `positions`: `[positions, hidden]`.

        `positions` are indices into the flattened `input_ids`.
        """
        hidden = self.run_model(self.model.base_model, kwargs).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, positions)

    def run_model(self, model: nn.Module, kwargs: dict[str, Any]) -> Any:
        """Call `model(**kwargs)`, which is the whole model or its backbone, with any images in `kwargs`.

        A compiled model that is being trained runs in grad mode even for inference, to reuse its training
        graphs.
        """
        compiled = compiled_pass.get()
        reuses_graphs = compiled and not compiled.needs_gradient and self.compiler and self.compiler.trains
        images = kwargs.get(IMAGES_KEY)
        with (
            grad_mode_without_saving() if reuses_graphs else nullcontext(),
            embed_images(self.model, images) if images else nullcontext(),
        ):
            return model(**{name: value for name, value in kwargs.items() if name != IMAGES_KEY})


class Policy(Scorer):
    """A language model that returns the log-prob of each response token.

    With a `FusedHead` as `head`, the logits are computed a chunk at a time. Without one, the model's own
    forward computes them all at once.
    """

    has_entropy = True

    def __init__(self, model: Any, head: FusedHead | None, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.head, self.temperature = head, temperature

    def outputs(
        self, kwargs: dict[str, Any], inputs: ModelInputs, output_fn: OutputFn | None = None
    ) -> Tensor:
        if output_fn:
            return output_fn(self, kwargs, inputs)
        return self.reduce_logits(kwargs, inputs, make_logprob_fn(inputs.targets))

    def logits(self, kwargs: dict[str, Any], positions: Tensor) -> Tensor:
        """Return the fp32 `[positions, vocab]` logits, before the temperature is applied."""
        raw_logits, head = self.raw_logits(kwargs, positions)
        return head.logits(raw_logits)

    def raw_logits(self, kwargs: dict[str, Any], positions: Tensor) -> tuple[Tensor, FusedHead]:
        """Return the LM head's `[positions, vocab]` output, and the scale and softcap that it still needs."""
        if self.head:
            linear = self.model.get_output_embeddings()
            hidden = self.hidden_states(kwargs, positions).to(linear.weight.dtype)  # Mamba's are fp32
            return linear(hidden), self.head
        logits = self.run_model(self.model, kwargs).logits
        return logits.flatten(0, 1).index_select(0, positions), FusedHead()

    def reduce_logits(self, kwargs: dict[str, Any], inputs: ModelInputs, logits_fn: LogitsFn) -> Tensor:
        """Return one fp32 value, such as a log-prob, for each of `inputs.logit_positions`.

        `logits_fn` computes it from the position's logits, after they are divided by the temperature. If
        `inputs.with_entropy`, the result is `[positions, 2]`, with the entropy second.
        """
        positions = inputs.logit_positions
        temperatures = [(own or self.temperature, count) for own, count in inputs.temperatures]
        if not self.head:
            logits, _ = self.raw_logits(kwargs, positions)
            return reduce_unfused(logits, logits_fn, temperatures, inputs.with_entropy)
        linear, hidden = self.model.get_output_embeddings(), self.hidden_states(kwargs, positions)
        kernel = self.compiler.reduce_logits if self.compiler and self.is_compiled else None
        reduce = partial(self.head.reduce, linear, kernel=kernel, rows=active_rows(linear))
        run = partial(
            reduce, logits_fn=logits_fn, temperatures=temperatures, with_entropy=inputs.with_entropy
        )
        return getattr(linear, WITH_WEIGHTS)(run, hidden) if hasattr(linear, WITH_WEIGHTS) else run(hidden)


class Critic(Scorer):
    """A backbone with a value head, which returns the value of the state before each response token."""

    def __init__(self, model: Any, seed: int) -> None:
        super().__init__(model.base_model)
        self.value_weight = nn.Parameter(init_score_weight(model, seed))
        self.value_bias = nn.Parameter(torch.zeros(1))

    def outputs(self, kwargs: dict[str, Any], inputs: ModelInputs) -> Tensor:
        hidden = self.hidden_states(kwargs, inputs.logit_positions).float()
        return F.linear(hidden, self.value_weight.float(), self.value_bias.float())[:, 0]


class RewardModel(Scorer):
    """A sequence classifier that returns, at each response token, the score of the text before it."""

    def outputs(self, kwargs: dict[str, Any], inputs: ModelInputs) -> Tensor:
        hidden = self.hidden_states(kwargs, inputs.logit_positions).float()
        return F.linear(hidden, self.model.score.weight.float())[:, 0]
