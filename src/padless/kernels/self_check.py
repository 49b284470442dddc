"""Compares the loaded model, in fp32, with itself on each fast path."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from padless.batch import Batch, Sequence
from padless.errors import UserError, first_line
from padless.kernels.attention import AttentionLayer, RecordingAttention, Unsupported, set_attn_implementation
from padless.kernels.block_forward import ATTENTION_KEY, RECURRENCE_KEY
from padless.kernels.fused_head import FusedHead
from padless.kernels.pass_runner import run_passes
from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.recurrences import Recurrence, RecurrenceInputs, RecurrentLayer
from padless.layout.inputs import Layout
from padless.layout.plan import Planner
from padless.model.heads import Policy
from padless.model.limits import attention_windows, why_not_packable

# Of the spread of the logits. Rounding stays a hundred times below it, and a leak far above.
TOLERANCE = 1e-3
CUT_TOKENS = 5


class Probe:
    """Three short sequences, two with a common prompt, and the stock model's answer for each alone."""

    def __init__(self, policy: Policy, device: torch.device, longest: int) -> None:
        self.policy, self.device, self.longest = policy, device, longest
        # Some models give logits for fewer tokens than they embed.
        text, vocabulary = (
            policy.model.config.get_text_config(),
            len(policy.model.get_input_embeddings().weight),
        )
        for name in ("vocab_size", "unpadded_vocab_size", "output_vocab_size"):
            vocabulary = min(vocabulary, getattr(text, name, None) or vocabulary)
        tokens = np.random.default_rng(0).integers(0, vocabulary, (3, 12), dtype=np.int32)
        tokens[1, :6] = tokens[0, :6]
        self.ids = torch.from_numpy(tokens).long().to(device)  # equal lengths, so nothing is padded
        set_attn_implementation(policy.model, policy.default_attention)
        self.logits = _stock_logits(policy.model, self.ids)  # [3, 12, vocabulary]
        if not self.agrees(self.logits[0, :6], self.logits[1, :6]):
            raise UserError(
                f"{type(policy.model).__name__} is not a causal language model: its logits at a token depend "
                "on the tokens after it."
            )
        self.batch = Batch.of([Sequence(row[:length], 2)] for row, length in zip(tokens, (12, 9, 5)))
        self.layers: list[AttentionLayer] = []  # as `check_packing` sees them
        self.recurrent_layers: dict[StateKey, RecurrentLayer] = {}  # likewise, in the order of their calls

    def agrees(self, actual: Tensor, expected: Tensor) -> bool:
        return bool((actual - expected).abs().max() <= TOLERANCE * self.logits.std(-1).mean())

    def check_head(self, head: FusedHead) -> None:
        model, linear = self.policy.model, self.policy.model.get_output_embeddings()
        if type(linear) is not nn.Linear:
            raise Unsupported("its head is not a plain linear layer")
        if linear.out_features != self.logits.shape[-1]:
            raise Unsupported("its logits are not one for each row of its head")
        hidden = model.base_model(input_ids=self.ids[:1], use_cache=False).last_hidden_state
        if hidden.shape[-1] != linear.in_features:
            raise Unsupported("it has layers between its blocks and its head")
        # Blown up, so that a cap shows even on a model whose logits are still small.
        gain = 100 / (head.scale * linear(hidden).abs().max())
        with linear.register_forward_hook(lambda _, __, output: output * gain):
            expected = model(input_ids=self.ids[:1], use_cache=False).logits
            if not torch.allclose(head.logits(linear(hidden)), expected.float(), atol=1e-3):
                raise Unsupported("it changes its hidden states before the head, or its logits after it")

    def check_layout(self, layout: Layout) -> None:
        self._compare(self.policy(layout(self.batch).to(self.device)))

    def check_cut(self, layout: Layout) -> None:
        """Passes that go on from a common start, and from within a reply."""
        passes = Planner(layout.name, max_tokens=CUT_TOKENS).plan(self.batch).scoring_passes[0]
        outputs: dict[int, Tensor] = {}
        for numbers, together in run_passes(self.policy, layout, passes, self.device):
            outputs |= dict(zip(numbers, together.split(self.batch.response_lengths[numbers].tolist())))
        self._compare(torch.cat([outputs[number] for number in sorted(outputs)]))

    def _compare(self, actual: Tensor) -> None:
        logprobs = (self.logits / self.policy.temperature).log_softmax(-1)
        picked = logprobs[:, :-1].gather(-1, self.ids[:, 1:, None])[..., 0]
        expected = torch.cat([row[1 : len(s.tokens) - 1] for row, s in zip(picked, self.batch.sequences)])
        if not self.agrees(actual * self.policy.temperature, expected * self.policy.temperature):
            raise Unsupported("its log-probs there differ from the stock model's")

    def check_packing(self) -> None:
        """Fill one packed sequence with NaN: any path to the others shows, however weak it is today."""
        if reason := why_not_packable(self.policy.model.config):
            raise Unsupported(reason)
        inputs = Layout("packed")(self.batch).to(self.device)
        arguments = self.policy.model_kwargs(inputs)
        self.layers = []
        recording = RecordingAttention(arguments[ATTENTION_KEY], self.layers)

        def recording_states(slot: StateKey, recurrence: Recurrence, tokens: RecurrenceInputs) -> Tensor:
            self.recurrent_layers[slot] = RecurrentLayer.from_call(recurrence, tokens)
            return arguments[RECURRENCE_KEY].recur(slot, recurrence, tokens)

        recorders: dict[str, object] = {ATTENTION_KEY: recording}
        if RECURRENCE_KEY in arguments:
            recorders[RECURRENCE_KEY] = arguments[RECURRENCE_KEY]._replace(recur=recording_states)
        first = len(self.batch.sequences[0].tokens)
        places = torch.arange(inputs.input_ids.shape[1], device=self.device)
        embeddings = self.policy.model.get_input_embeddings()
        with embeddings.register_forward_hook(
            lambda _, __, out: out.index_fill(1, places[:first], torch.nan)
        ):
            logits = self.policy.logits(arguments | recorders, places[first:])
        if not (windows := [layer.options.window for layer in self.layers]):
            raise Unsupported("its attention does not go through transformers' attention interface")
        if logits.isnan().any():
            raise Unsupported("it carries state from one sequence into the next")
        declared, longest = attention_windows(self.policy.model.config), self.longest
        if [min(w or longest, longest) for w in windows] != [min(w or longest, longest) for w in declared]:
            raise Unsupported("its layers do not tell attention the windows that its config declares")


def _stock_logits(model: Any, ids: Tensor) -> Tensor:
    try:
        logits = model(input_ids=ids, use_cache=False).logits.float()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as a model that cannot do without an image
        raise UserError(
            f"{type(model).__name__} does not run on text alone in transformers: {first_line(error)}"
        ) from error
    if logits.shape[:-1] != ids.shape:
        raise UserError(f"{type(model).__name__} does not give one row of logits for each token.")
    if logits.isnan().any():
        raise UserError("The model's logits are NaN before any training. Its weights may be damaged.")
    return logits
