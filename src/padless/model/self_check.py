"""Compares the model's outputs under packing and fast kernels with those of the unmodified model.

This check runs at start-up, on the run's real weights, in fp32. It is not `padless selftest`. Nor does it
check config settings, as `model/validation.py` does, or decide which checks to run, as
`run/startup_checks.py` does.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from padless.batch import Batch, Sequence, Tokens
from padless.errors import UserError, first_line
from padless.kernels.attention import AttentionLayer, RecordingAttention, Unsupported, set_attn_implementation
from padless.kernels.block_forward import ATTENTION_KEY, RECURRENCE_KEY
from padless.kernels.fused_head import FusedHead
from padless.kernels.pass_runner import run_passes
from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.recurrences import Recurrence, RecurrenceInputs, RecurrentLayer
from padless.layout.inputs import Layout, upload
from padless.layout.plan import Planner
from padless.model.heads import Policy
from padless.model.limits import attention_windows, bidirectional_layers, why_not_packable

if TYPE_CHECKING:  # a text-only run never imports it
    from padless.model.vision.self_check import ImageProbe

# The largest allowed difference from the unmodified model, relative to the standard deviation of the logits.
# Rounding errors are a hundred times smaller, and a leak between sequences is far larger.
TOLERANCE = 1e-3
# Sequences with images are far longer. On SmolVLM-256M their rounding errors reach 7e-5, and a wrong mask or
# wrong features give about 1.
IMAGE_TOLERANCE = 1e-2
SPLIT_BUDGET = 5  # a token budget that splits the probe's sequences


class Probe:
    """A small test batch, with the unmodified model's logits for it.

    The batch has three short sequences, two of them with a common prefix. Each `check_*` method runs them
    through one optimisation, such as packing, and raises `Unsupported` if the result differs. `longest` is
    the run's maximum sequence length. If the run's data has images, the checks of layouts cover those too.
    """

    def __init__(self, policy: Policy, device: torch.device, longest: int) -> None:
        self.policy, self.device, self.longest = policy, device, longest
        # Some models give logits for fewer tokens than they embed.
        text = policy.model.config.get_text_config()
        vocabulary = len(policy.model.get_input_embeddings().weight)
        for name in ("vocab_size", "unpadded_vocab_size", "output_vocab_size"):
            vocabulary = min(vocabulary, getattr(text, name, None) or vocabulary)
        tokens = np.random.default_rng(0).integers(0, vocabulary, (3, 12))
        tokens[1, :6] = tokens[0, :6]
        self.ids = torch.from_numpy(tokens).long().to(device)  # equal lengths, so nothing is padded
        set_attn_implementation(policy.model, policy.default_attention)
        self.logits = _reference_logits(policy.model, self.ids)  # [3, 12, vocabulary]
        if not self.agrees(self.logits[0, :6], self.logits[1, :6]):
            raise UserError(
                f"{type(policy.model).__name__} is not a causal language model: its logits at a token depend "
                "on the tokens after it."
            )
        self.batch = Batch.of([Sequence(row[:length], 2)] for row, length in zip(tokens, (12, 9, 5)))
        # `check_packing` records the model's attention and recurrent layers here, in the order that they run.
        self.layers: list[AttentionLayer] = []
        self.recurrent_layers: dict[StateKey, RecurrentLayer] = {}
        self.images: ImageProbe | None = None  # test sequences with images, if the run may have any

    @property
    def requires_images(self) -> bool:
        return bool(self.images and self.images.required)

    def agrees(self, actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
        """Return whether two tensors of logits or log-probs are equal up to rounding."""
        return bool((actual - expected).abs().max() <= tolerance * self.logits.std(-1).mean())

    def check_head(self, head: FusedHead) -> None:
        """Check that the model's logits are its linear head's output, with `head`'s scale and softcap."""
        model, linear = self.policy.model, self.policy.model.get_output_embeddings()
        if type(linear) is not nn.Linear:
            raise Unsupported("the model's LM head is not a plain linear layer")
        if linear.out_features != self.logits.shape[-1]:
            raise Unsupported("the model's number of logits differs from its LM head's output size")
        hidden = model.base_model(input_ids=self.ids[:1], use_cache=False).last_hidden_state
        if hidden.shape[-1] != linear.in_features:
            raise Unsupported("the model has extra layers between its last block and its LM head")
        # Scale the logits up, so that a softcap shows even on a model whose logits are still small.
        gain = 100 / (head.scale * linear(hidden).abs().max())
        with linear.register_forward_hook(lambda _, __, output: output * gain):
            expected = model(input_ids=self.ids[:1], use_cache=False).logits
            if not torch.allclose(head.logits(linear(hidden)), expected.float(), atol=1e-3):
                raise Unsupported(
                    "the model transforms its hidden states or its logits around the LM head, in a way that "
                    "padless does not reproduce"
                )

    def check_layout(self, layout: Layout) -> None:
        """Check that the test sequences get the unmodified model's log-probs when batched in `layout`."""
        self._compare(self.policy(layout(self.batch).to(self.device)))
        if self.requires_images:
            self.check_images(layout)

    def check_splitting(self, layout: Layout) -> None:
        """Check that splitting the test sequences over several microbatches keeps their log-probs."""
        self._compare(self._score(self.batch, layout, SPLIT_BUDGET))
        if self.requires_images:
            self.check_images(layout, split=True)

    def check_images(self, layout: Layout, split: bool = False) -> None:
        """Check that sequences with images get the log-probs of transformers' own multimodal model.

        `split` cuts them into microbatches of a third of their length, which is less than an image.
        """
        assert self.images
        batch, temperature = self.images.batch, self.policy.temperature
        layout = replace(layout, three_axis_positions=self.images.three_axis_positions)
        budget = batch.longest // 3 if split else batch.longest * len(batch)
        actual = self._score(batch, layout, budget, self.images.features)
        targets = upload([sequence.response for sequence in batch.sequences], self.device)
        expected = (self.images.logits / temperature).log_softmax(-1).gather(-1, targets[..., None])
        if not self.agrees(actual * temperature, expected.flatten() * temperature, IMAGE_TOLERANCE):
            raise Unsupported("its log-probs after an image differ from those of transformers' own code")

    def _score(
        self, batch: Batch, layout: Layout, budget: int, features: Callable[[Tokens], Tensor] | None = None
    ) -> Tensor:
        """Return the log-probs of all responses, computed in microbatches of `budget` tokens."""
        whole_images = bool(bidirectional_layers(self.policy.model.config))
        passes = Planner(layout.name, budget, whole_images=whole_images).plan(batch).scoring_passes[0]
        outputs: dict[int, Tensor] = {}
        for seq_ids, flat in run_passes(self.policy, layout, passes, self.device, image_features=features):
            outputs |= dict(zip(seq_ids, flat.split(batch.response_lengths[seq_ids].tolist())))
        return torch.cat([outputs[seq_id] for seq_id in sorted(outputs)])

    def _compare(self, actual: Tensor) -> None:
        logprobs = (self.logits / self.policy.temperature).log_softmax(-1)
        picked = logprobs[:, :-1].gather(-1, self.ids[:, 1:, None])[..., 0]
        expected = torch.cat([row[1 : len(s.tokens) - 1] for row, s in zip(picked, self.batch.sequences)])
        if not self.agrees(actual * self.policy.temperature, expected * self.policy.temperature):
            raise Unsupported(
                "the model's log-probs on a test batch differ from those of each sequence run alone"
            )

    def check_packing(self) -> None:
        """Check that no information leaks from one packed sequence into the next.

        The first sequence's embeddings are set to NaN, so any leak makes the others' logits NaN, however
        small the weights that carry it. This also records the model's attention and recurrent layers, for
        later kernel checks.
        """
        if reason := why_not_packable(self.policy.model.config):
            raise Unsupported(reason)
        inputs = Layout("packed")(self.batch).to(self.device)
        kwargs = self.policy.model_kwargs(inputs)
        self.layers = []
        recording = RecordingAttention(kwargs[ATTENTION_KEY], self.layers)

        def record_recurrence(key: StateKey, recurrence: Recurrence, tokens: RecurrenceInputs) -> Tensor:
            self.recurrent_layers[key] = RecurrentLayer.from_call(recurrence, tokens)
            return kwargs[RECURRENCE_KEY].fn(key, recurrence, tokens)

        recorders: dict[str, object] = {ATTENTION_KEY: recording}
        if RECURRENCE_KEY in kwargs:
            recorders[RECURRENCE_KEY] = kwargs[RECURRENCE_KEY]._replace(fn=record_recurrence)
        first = len(self.batch.sequences[0].tokens)
        positions = torch.arange(inputs.input_ids.shape[1], device=self.device)
        embeddings = self.policy.model.get_input_embeddings()
        with embeddings.register_forward_hook(
            lambda _, __, out: out.index_fill(1, positions[:first], torch.nan)
        ):
            logits = self.policy.logits(kwargs | recorders, positions[first:])
        windows = [layer.options.window for layer in self.layers]
        if not windows:
            raise Unsupported("the model's attention does not go through transformers' attention interface")
        if logits.isnan().any():
            raise Unsupported("it carries state from one sequence into the next")
        declared, longest = attention_windows(self.policy.model.config), self.longest
        if [min(w or longest, longest) for w in windows] != [min(w or longest, longest) for w in declared]:
            raise Unsupported(
                "the sliding windows that the model passes to attention differ from those in its config"
            )


def _reference_logits(model: Any, ids: Tensor) -> Tensor:
    """Return the unmodified model's fp32 logits, or raise `UserError` if it cannot compute valid ones."""
    try:
        logits = model(input_ids=ids, use_cache=False).logits.float()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # such as a model that cannot do without an image
        raise UserError(
            f"{type(model).__name__} does not run on text alone in transformers: {first_line(error)}"
        ) from error
    if logits.shape[:-1] != ids.shape:
        raise UserError(
            f"{type(model).__name__} does not give one row of logits for each token, so padless cannot train "
            "it."
        )
    if logits.isnan().any():
        raise UserError("The model's logits are NaN before any training. Its weights may be damaged.")
    return logits
