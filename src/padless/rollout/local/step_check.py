"""The start-up check of a decode step's convolutions and scans, in the precision that will run."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from padless.model.attention import Unsupported
from padless.model.kernel_checks import noise, require_close
from padless.model.recurrent.checks import one_of_each_kind, probe_case
from padless.model.recurrent.interception import PLAIN_TORCH
from padless.model.recurrent.recurrences import RecurrentLayer, in_plain_torch
from padless.rollout.local.recurrence import StepRecurrence
from padless.rollout.local.states import States


def check_steps(
    kernels: str | None, layers: Iterable[RecurrentLayer], device: torch.device, dtype: torch.dtype
) -> None:
    """Of two rows, the first must follow the formula, and the second is told to keep its state."""
    for layer in one_of_each_kind(layers):
        inputs, weights, formula = probe_case(layer, 1, dtype)
        seen: Any = layer.recurrence
        recurrence = replace(seen, **{name: w.to(device) for name, w in weights.items()})
        if kernels == PLAIN_TORCH:
            recurrence = in_plain_torch(recurrence)
        shape, like = recurrence.state_shape(inputs), torch.empty(0, device=device, dtype=dtype)
        states = States({0: layer._replace(state_shape=shape)}, 2, like)
        before = noise((3, 2, *shape))[0][2].to(layer.state_dtype(dtype))
        states.layers[0].copy_(before)

        step = StepRecurrence(states, None, torch.tensor([True, False], device=device))
        output = step(0, recurrence, tuple(x.transpose(0, 1).to(device) for x in inputs))
        in_fp32 = replace(seen, **{name: w.float() for name, w in weights.items()})
        expected = formula(in_fp32, before[:1].float(), *(x[:1, 0].float() for x in inputs))
        require_close("recurrent output", output[0, :1], expected[0], dtype)
        require_close("recurrent state", states.layers[0][:1], expected[1], dtype)
        if not torch.equal(states.layers[0][1].cpu(), before[1]):
            raise Unsupported("a row that has ended does not keep its recurrent state")
