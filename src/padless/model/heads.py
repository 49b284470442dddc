"""A transformers model and a head as one module, so that FSDP wraps both in one root."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.attention import AttentionFn, register_attention, set_attn_implementation
from padless.kernels.block_forward import (
    ATTENTION_KEY,
    RECURRENCE_KEY,
    CompiledPass,
    compiled_pass,
    install_block_forward,
    set_context_var,
)
from padless.kernels.compile import Compiler, grad_mode_without_saving
from padless.kernels.fused_head import FusedHead, LogitsFn, UnfusedReduction, make_logprob_fn
from padless.kernels.prefix_cache import PrefixCache, PrefixStore
from padless.kernels.recurrent.interception import FAST_KERNELS, RecurrenceBackend, intercept_recurrences
from padless.kernels.recurrent.recurrences import RecurrenceFn
from padless.kernels.recurrent.segment_recurrence import SegmentRecurrence
from padless.kernels.segment_attention import PORTABLE, SegmentAttention
from padless.layout.inputs import ModelInputs
from padless.model.blocks import transformer_blocks
from padless.model.classifier import init_score_weight

# In place of log-probs, what a policy gives at the `[P]` places: `readout(policy, arguments, places)`.
OutputFn = Callable[["Policy", dict[str, Any], Tensor], Tensor]
# A method of the head's layer, where that is an FSDP unit: it calls a function with the weights gathered.
WITH_WEIGHTS = "padless_with_weights"


class Scorer(nn.Module):
    """Maps a microbatch to one fp32 number a response token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        register_attention()
        for number, block in enumerate(transformer_blocks(model)):
            install_block_forward(block, number)
        self.model, self.attention = model, PORTABLE
        self.recurrence = FAST_KERNELS if intercept_recurrences(model) else None
        self.default_attention: str = model.config._attn_implementation
        self.compiler: Compiler | None = None  # it serves `forward`, and never a decoder

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiler and self.compiler.enabled)

    def copy_kernels_from(self, checked: "Scorer") -> None:
        """For another copy of a model that has been through the self-check."""
        self.attention, self.recurrence = checked.attention, checked.recurrence

    def forward(self, inputs: ModelInputs, store: PrefixStore | None = None, *readout: OutputFn) -> Tensor:
        compiled = None
        # A length of one would get a graph of its own, so such a pass runs eagerly.
        if self.compiler and self.is_compiled and inputs.input_ids.shape[1] > 1:
            compiled = CompiledPass(self.compiler.block_forward, torch.is_grad_enabled())
        with set_context_var(compiled_pass, compiled):
            outputs = self.outputs(self.model_kwargs(inputs, store), inputs, *readout)
        return outputs.index_select(0, inputs.output_index)

    def outputs(
        self, arguments: dict[str, Any], inputs: ModelInputs
    ) -> Tensor:  # [P], one for each predictor
        raise NotImplementedError

    def custom_attention_kwargs(
        self, input_ids: Tensor, position_ids: Tensor, attend: AttentionFn, recur: RecurrenceFn | None = None
    ) -> dict[str, Any]:
        """The model's arguments for a pass through padless's attention. A hybrid needs `recur` too."""
        set_attn_implementation(self.model, ATTENTION_KEY)
        arguments = {
            "input_ids": input_ids,
            "position_ids": position_ids,
            "use_cache": False,
            ATTENTION_KEY: attend,
        }
        recurring = (
            {RECURRENCE_KEY: RecurrenceBackend(recur, self.recurrence)} if recur and self.recurrence else {}
        )
        return arguments | recurring

    def model_kwargs(self, inputs: ModelInputs, store: PrefixStore | None = None) -> dict[str, Any]:
        if inputs.segments:
            device, store = inputs.input_ids.device, PrefixStore() if store is None else store
            carry = PrefixCache(inputs.read_spans, inputs.write_spans, store)
            attend = SegmentAttention(inputs.segments, device, self.attention, carry, not self.is_compiled)
            recur = SegmentRecurrence(inputs.segments, device, carry)
            return self.custom_attention_kwargs(inputs.input_ids, inputs.position_ids, attend, recur)
        set_attn_implementation(self.model, self.default_attention)
        names = ("input_ids", "position_ids", "attention_mask")
        return {name: getattr(inputs, name) for name in names} | {"use_cache": False}

    def hidden_states(self, arguments: dict[str, Any], places: Tensor) -> Tensor:  # [P, hidden]
        hidden = self._run(self.model.base_model, arguments).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, places)

    def _run(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        compiled = compiled_pass.get()
        scores = compiled and not compiled.needs_gradient and self.compiler and self.compiler.trains
        with grad_mode_without_saving() if scores else nullcontext():
            return model(**arguments)


class Policy(Scorer):
    """Log-probs. Without a `head` they come from the stock model's full logits."""

    def __init__(self, model: Any, head: FusedHead | None, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.head, self.temperature = head, temperature

    def outputs(
        self, arguments: dict[str, Any], inputs: ModelInputs, readout: OutputFn | None = None
    ) -> Tensor:
        if readout:
            return readout(self, arguments, inputs.logit_positions)
        return self.reduce_logits(arguments, inputs.logit_positions, make_logprob_fn(inputs.targets))

    def logits(self, arguments: dict[str, Any], places: Tensor) -> Tensor:  # fp32 [P, vocabulary]
        if self.head:
            linear = self.model.get_output_embeddings()
            hidden = self.hidden_states(arguments, places).to(linear.weight.dtype)  # Mamba's stay in fp32
            return self.head.logits(linear(hidden))
        return self._run(self.model, arguments).logits.flatten(0, 1).index_select(0, places).float()

    def reduce_logits(
        self, arguments: dict[str, Any], places: Tensor, logits_fn: LogitsFn
    ) -> Tensor:  # fp32 [P]
        if not self.head:
            return UnfusedReduction.apply(self.logits(arguments, places) / self.temperature, logits_fn)
        linear, hidden = self.model.get_output_embeddings(), self.hidden_states(arguments, places)
        kernel = self.compiler.reduce_logits if self.compiler and self.is_compiled else None
        run = partial(
            self.head.reduce, linear, logits_fn=logits_fn, temperature=self.temperature, kernel=kernel
        )
        return getattr(linear, WITH_WEIGHTS)(run, hidden) if hasattr(linear, WITH_WEIGHTS) else run(hidden)


class Critic(Scorer):
    """The value of the state before each response token."""

    def __init__(self, model: Any, seed: int) -> None:
        super().__init__(model.base_model)
        self.value_weight = nn.Parameter(init_score_weight(model, seed))
        self.value_bias = nn.Parameter(torch.zeros(1))

    def outputs(self, arguments: dict[str, Any], inputs: ModelInputs) -> Tensor:
        hidden = self.hidden_states(arguments, inputs.logit_positions).float()
        return F.linear(hidden, self.value_weight.float(), self.value_bias.float())[:, 0]


class RewardModel(Scorer):
    """A sequence classifier's score of what comes before each response token."""

    def outputs(self, arguments: dict[str, Any], inputs: ModelInputs) -> Tensor:
        hidden = self.hidden_states(arguments, inputs.logit_positions).float()
        return F.linear(hidden, self.model.score.weight.float())[:, 0]
