"""A transformers model and a head as one module, so that FSDP wraps both in one root."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.layout.inputs import Inputs
from padless.model.attention import NAME, Attender, register_attention, use_attention
from padless.model.carry import Carry, Store
from padless.model.classifier import first_score
from padless.model.cpu_layers import use_cpu_layers
from padless.model.head import Head, Measure, OfAllLogits
from padless.model.recurrent.interception import FAST_KERNELS, KEYWORD, Recurring, intercept_recurrences
from padless.model.recurrent.recurrences import Recurrer
from padless.model.recurrent.segments import SegmentRecurrence
from padless.model.segment_attention import PORTABLE, SegmentAttention

# In place of log-probs, what a policy gives at the `[P]` places: `readout(policy, arguments, places)`.
Readout = Callable[["Policy", dict[str, Any], Tensor], Tensor]


class Scorer(nn.Module):
    """Maps a microbatch to one fp32 number a response token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        register_attention()
        use_cpu_layers(model)
        self.model, self.attention = model, PORTABLE
        self.recurrence = FAST_KERNELS if intercept_recurrences(model) else None
        self.stock_attention: str = model.config._attn_implementation

    def use_kernels_of(self, checked: "Scorer") -> None:
        """For another copy of a model that has been through the self-check."""
        self.attention, self.recurrence = checked.attention, checked.recurrence

    def arguments(
        self, input_ids: Tensor, position_ids: Tensor, attend: Attender, recur: Recurrer | None = None
    ) -> dict[str, Any]:
        """The model's arguments for a pass through padless's attention. A hybrid needs `recur` too."""
        use_attention(self.model, NAME)
        arguments = {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False, NAME: attend}
        return arguments | ({KEYWORD: Recurring(recur, self.recurrence)} if recur and self.recurrence else {})

    def arguments_for(self, inputs: Inputs, store: Store | None = None) -> dict[str, Any]:
        if inputs.segments:
            carry = Carry(inputs.past, inputs.kept, Store() if store is None else store)
            attend = SegmentAttention(inputs.segments, inputs.input_ids.device, self.attention, carry)
            recur = SegmentRecurrence(inputs.segments, inputs.input_ids.device, carry)
            return self.arguments(inputs.input_ids, inputs.position_ids, attend, recur)
        use_attention(self.model, self.stock_attention)
        names = ("input_ids", "position_ids", "attention_mask")
        return {name: getattr(inputs, name) for name in names} | {"use_cache": False}

    def hidden(self, arguments: dict[str, Any], places: Tensor) -> Tensor:  # [P, hidden]
        return self.model.base_model(**arguments).last_hidden_state.flatten(0, 1).index_select(0, places)


class Policy(Scorer):
    """Log-probs. Without a `head` they come from the stock model's full logits."""

    def __init__(self, model: Any, head: Head | None, temperature: float = 1.0) -> None:
        super().__init__(model)
        self.head, self.temperature = head, temperature

    def forward(self, inputs: Inputs, store: Store | None = None, readout: Readout | None = None) -> Tensor:
        arguments = self.arguments_for(inputs, store)
        if readout:
            return readout(self, arguments, inputs.predictors).index_select(0, inputs.prediction_of)
        if self.head:
            linear, hidden = self._before_head(arguments, inputs.predictors)
            logprobs = self.head.logprobs(linear, hidden, inputs.targets, self.temperature)
        else:
            logits = self.logits(arguments, inputs.predictors) / self.temperature
            logprobs = -F.cross_entropy(logits, inputs.targets, reduction="none")
        return logprobs.index_select(0, inputs.prediction_of)

    def logits(self, arguments: dict[str, Any], places: Tensor) -> Tensor:  # fp32 [P, vocabulary]
        if self.head:
            linear, hidden = self._before_head(arguments, places)
            return self.head.finish_(linear(hidden).float())
        return self.model(**arguments).logits.flatten(0, 1).index_select(0, places).float()

    def measured(self, arguments: dict[str, Any], places: Tensor, measure: Measure) -> Tensor:  # fp32 [P]
        if self.head:
            return self.head.measured(*self._before_head(arguments, places), measure, self.temperature)
        return OfAllLogits.apply(self.logits(arguments, places) / self.temperature, measure)

    def _before_head(self, arguments: dict[str, Any], places: Tensor) -> tuple[nn.Linear, Tensor]:
        linear = self.model.get_output_embeddings()
        return linear, self.hidden(arguments, places).to(linear.weight.dtype)  # Mamba's stay in fp32


class Critic(Scorer):
    """The value of the state before each response token."""

    def __init__(self, model: Any, seed: int) -> None:
        super().__init__(model.base_model)
        self.value_weight = nn.Parameter(first_score(model, seed))
        self.value_bias = nn.Parameter(torch.zeros(1))

    def forward(self, inputs: Inputs, store: Store | None = None) -> Tensor:
        hidden = self.hidden(self.arguments_for(inputs, store), inputs.predictors).float()
        values = F.linear(hidden, self.value_weight.float(), self.value_bias.float())[:, 0]
        return values.index_select(0, inputs.prediction_of)


class RewardModel(Scorer):
    """A sequence classifier's score of what comes before each response token."""

    def forward(self, inputs: Inputs, store: Store | None = None) -> Tensor:
        hidden = self.hidden(self.arguments_for(inputs, store), inputs.predictors).float()
        return F.linear(hidden, self.model.score.weight.float())[:, 0].index_select(0, inputs.prediction_of)
