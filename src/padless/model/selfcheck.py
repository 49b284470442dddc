"""Finds out, on the loaded model and in fp32, which fast paths give the stock model's numbers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from padless.batch import Batch, Sequence
from padless.errors import UserError, first_line
from padless.layout.plan import DENSE_LAYOUTS
from padless.layout.rows import Layout
from padless.model.attention import NAME, Options, Unsupported, use_attention
from padless.model.head import Head
from padless.model.lean import can_be_lean
from padless.model.limits import attention_windows, counts_row_places, why_not_packable
from padless.model.scorers import Policy

# Of the spread of the logits. Rounding stays a hundred times below it, and a leak far above.
TOLERANCE = 1e-3


class Probe:
    """Three short sequences, two with a common prompt, and the stock model's answer for each alone."""

    def __init__(self, policy: Policy, device: torch.device, longest: int) -> None:
        self.policy, self.device, self.longest = policy, device, longest
        vocabulary = policy.model.get_input_embeddings().weight.shape[0]
        tokens = np.random.default_rng(0).integers(0, vocabulary, (3, 12), dtype=np.int32)
        tokens[1, :6] = tokens[0, :6]
        self.ids = torch.from_numpy(tokens).long().to(device)  # equal lengths, so nothing is padded
        use_attention(policy.model, policy.stock_attention)
        self.logits = policy.model(input_ids=self.ids, use_cache=False).logits.float()  # [3, 12, vocabulary]
        self.batch = Batch.of([Sequence(row[:length], 2)] for row, length in zip(tokens, (12, 9, 5)))

    def agrees(self, actual: Tensor, expected: Tensor) -> bool:
        return bool((actual - expected).abs().max() <= TOLERANCE * self.logits.std(-1).mean())

    def check_head(self, head: Head) -> None:
        model, linear = self.policy.model, self.policy.model.get_output_embeddings()
        if type(linear) is not nn.Linear:
            raise Unsupported("its head is not a plain linear layer")
        # Blown up, so that a cap shows even on a model whose logits are still small.
        with linear.register_forward_hook(lambda _, __, output: output * (100 / output.abs().max())):
            expected = model(input_ids=self.ids[:1], use_cache=False).logits
            hidden = model.base_model(input_ids=self.ids[:1], use_cache=False).last_hidden_state
            if not torch.allclose(head.finish_(linear(hidden).float()), expected.float(), atol=1e-3):
                raise Unsupported("it changes its logits after the head")

    def check_layout(self, layout: Layout) -> None:
        logprobs = (self.logits / self.policy.temperature).log_softmax(-1)
        picked = logprobs[:, :-1].gather(-1, self.ids[:, 1:, None])[..., 0]
        expected = torch.cat([row[1 : len(s.tokens) - 1] for row, s in zip(picked, self.batch.sequences)])
        actual = self.policy(layout(self.batch).to(self.device))
        if not self.agrees(actual * self.policy.temperature, expected * self.policy.temperature):
            raise Unsupported("its log-probs there differ from the stock model's")

    @cached_property
    def why_not_segments(self) -> str | None:
        """Why padless's own attention cannot stand in for this model's, or None."""
        return why_not_packable(self.policy.model.config) or failure(self._check_isolation)

    def _check_isolation(self) -> None:
        """Fill one packed sequence with NaN: any path to the others shows, however weak it is today."""
        inputs = Layout("packed")(self.batch).to(self.device)
        arguments = self.policy.arguments_for(inputs)
        attend, windows = arguments[NAME], []

        def recording(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            windows.append(options.window)
            return attend(query, key, value, options)

        first = len(self.batch.sequences[0].tokens)
        places = torch.arange(inputs.input_ids.shape[1], device=self.device)
        embeddings = self.policy.model.get_input_embeddings()
        with embeddings.register_forward_hook(
            lambda _, __, out: out.index_fill(1, places[:first], torch.nan)
        ):
            logits = self.policy.logits(arguments | {NAME: recording}, places[first:])
        if not windows:
            raise Unsupported("its attention does not go through transformers' attention interface")
        if logits.isnan().any():
            raise Unsupported("it carries state from one sequence into the next")
        declared, longest = attention_windows(self.policy.model.config), self.longest
        if [min(w or longest, longest) for w in windows] != [min(w or longest, longest) for w in declared]:
            raise Unsupported("its layers do not tell attention the windows that its config declares")


def failure(check: Callable[..., None], *arguments: Any) -> str | None:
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


def choose_head(probe: Probe) -> Head | None:
    head = Head.of(probe.policy.model.config.get_text_config())
    return None if failure(probe.check_head, head) else head


def choose_lean(probe: Probe) -> bool:
    """Leaves the probe's policy with lean blocks if they give the stock model's log-probs."""
    policy = probe.policy
    if can_be_lean(policy.model) and not probe.why_not_segments:
        policy.use_lean_blocks(True)
        if failure(probe.check_layout, Layout("shared_prefix")):
            policy.use_lean_blocks(False)
    return policy.lean


def choose_layout(probe: Probe, wanted: str, pad_id: int) -> tuple[Layout, str | None]:
    """The layout to use, and why `auto` passed over a faster one."""
    config, reason = probe.policy.model.config, None
    if wanted not in DENSE_LAYOUTS:
        reason = probe.why_not_segments
        for name in () if reason else ("shared_prefix", "packed") if wanted == "auto" else (wanted,):
            if not (problem := failure(probe.check_layout, Layout(name, pad_id))):
                return Layout(name, pad_id), reason
            reason = problem
        if wanted != "auto":
            raise UserError(f"padding={wanted} is wrong for this model: {reason}. Use padding=auto.")
        wanted = "per_microbatch"

    # Nothing attends to pads on the right, even in a model that ignores its mask.
    for pad_left in (False,) if counts_row_places(config) else (True, False):
        if not (problem := failure(probe.check_layout, Layout(wanted, pad_id, pad_left))):
            return Layout(wanted, pad_id, pad_left), reason
    raise UserError(f"This model cannot be trained in padded rows: {problem}. Is it a causal language model?")
