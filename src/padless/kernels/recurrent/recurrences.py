"""Each kind of stateful call in one form, on the functions of the model's own modelling file.

Inputs and outputs are `[n, T, ...]` and states `[n, ...]`. A state of zeros, or None, starts a sequence.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.delta_rule import delta_rule

RecurrenceInputs = tuple[Tensor, ...]  # [n, T, ...] each
# Tokens in a chunk, and in a call of transformers' plain functions. Work grows with the square of a chunk,
# and of the number of chunks in a call. A GPU gets larger ones than a CPU, which take fewer launches.
CPU_SIZES, GPU_SIZES = (32, 256), (64, 1024)


@dataclass(frozen=True)
class Convolution:
    """Depthwise and causal. Its one input is `[n, T, channels]`, and its state the last `reach` of those."""

    whole: Callable[..., Tensor]
    one: Callable[..., Tensor]
    weight: Tensor  # [channels, reach + 1]
    bias: Tensor | None
    activation: str | None
    plain: bool = False

    @property
    def reach(self) -> int:
        return self.weight.shape[1] - 1

    def state_shape(self, inputs: RecurrenceInputs) -> tuple[int, ...]:
        return self.reach, len(self.weight)

    def __call__(self, inputs: RecurrenceInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        (tokens,) = inputs
        before = tokens.new_zeros(len(tokens), *self.state_shape(inputs)) if state is None else state
        joined = torch.cat([before, tokens], dim=1)
        return self.over(joined)[:, self.reach : joined.shape[1]], joined[:, tokens.shape[1] :]

    def over(self, tokens: Tensor) -> Tensor:
        """From a state of zeros. It may give more outputs than there are tokens, which are to be dropped."""
        if self.plain or not tokens.is_cpu:
            return _chosen(self.whole, self.plain)(
                tokens.mT, self.weight, self.bias, activation=self.activation
            ).mT
        from transformers.activations import ACT2FN  # slow to import

        # As an image with its channels last. The stock function transposes, and takes three times as long.
        image, weight = tokens[:, None].permute(0, 3, 1, 2), self.weight[:, None, None]
        image = F.conv2d(
            image.to(weight.dtype), weight, self.bias, padding=(0, self.reach), groups=len(weight)
        )
        output = image.permute(0, 2, 3, 1).squeeze(1)
        return (ACT2FN[self.activation](output) if self.activation else output).to(tokens.dtype)

    def step(self, inputs: RecurrenceInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        return _chosen(self.one, self.plain)(
            inputs[0].mT, state.mT, self.weight, self.bias, self.activation
        ).mT, state


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet. Its inputs are the query, key, value, log of the decay, and beta."""

    whole: Callable[..., tuple[Tensor, Tensor]]
    one: Callable[..., tuple[Tensor, Tensor]]
    normalizes: bool  # the query and the key
    plain: bool = False

    gates = (3, 4)  # the inputs that, at zero, make a token leave the state as it is

    def state_shape(self, inputs: RecurrenceInputs) -> tuple[int, ...]:
        _, key, value, *_ = inputs
        return value.shape[2], key.shape[3], value.shape[3]

    def __call__(self, inputs: RecurrenceInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        # A CPU's fast path is a GPU's plain one. Each device has the model's own function as its other.
        if inputs[0].is_cpu != self.plain:
            return delta_rule(inputs, state, _even_chunk(inputs), self.normalizes)
        run = partial(self._run, self.whole)
        return _in_pieces(run, inputs, state) if self.plain else run(inputs, state)

    def step(self, inputs: RecurrenceInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(self.one, inputs, state)

    def _run(self, function: Any, inputs: RecurrenceInputs, state: Tensor | None, **options: int) -> Any:
        query, key, value, decay, beta = inputs
        return _chosen(function, self.plain)(
            query,
            key,
            value,
            g=decay,
            beta=beta,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=self.normalizes,
            **options,
        )


@dataclass(frozen=True)
class Mamba2Scan:
    """Its inputs are x, the time step after its bias, softplus and limits, B and C."""

    whole: Callable[..., tuple[Tensor, Tensor]]
    one: Callable[..., Tensor]
    A: Tensor  # [heads]
    D: Tensor  # [heads]
    chunk_size: int
    plain: bool = False

    gates = (1,)

    def state_shape(self, inputs: RecurrenceInputs) -> tuple[int, ...]:
        x, _, B, _ = inputs
        return *x.shape[2:], B.shape[3]

    def __call__(self, inputs: RecurrenceInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if inputs[0].is_cpu or self.plain:
            return _in_pieces(self._run, inputs, state)
        return self._run(inputs, state, self.chunk_size)

    def _run(self, inputs: RecurrenceInputs, state: Tensor | None, chunk_size: int) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        output, state = _chosen(self.whole, self.plain)(
            x, dt, self.A, B, C, chunk_size, D=self.D, initial_states=state, return_final_states=True
        )
        return output, state.float()

    def step(self, inputs: RecurrenceInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, B, C = (tensor[:, 0] for tensor in inputs)
        A, D = self.A[:, None, None].expand(state.shape[1:]), self.D[:, None].expand(x.shape[1:])
        no_bias = torch.zeros_like(self.A)[:, None].expand_as(D)  # the GPU's kernel must be given one
        return _chosen(self.one, self.plain)(
            state, x, dt[..., None].expand_as(x), A, B, C, D, dt_bias=no_bias
        )[:, None], state


Scan = DeltaRule | Mamba2Scan
# Calling one changes nothing in place. Its `step` takes one token a row, and may write over the state.
Recurrence = Convolution | Scan


def to_plain_torch(recurrence: Recurrence) -> Recurrence:
    """On the functions that transformers itself falls back to, with no kernel of anyone's."""
    return replace(recurrence, plain=True)


def _chosen(function: Callable[..., Any], plain: bool) -> Any:
    return plain_function(function) if plain else function


def plain_function(function: Callable[..., Any]) -> Any:
    """What a modelling file defines, under the wrappers that hand its calls to a kernel package."""
    function = inspect.unwrap(function)
    if isinstance(function, nn.Module):  # the `kernels` package turns it into one
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


class RecurrenceFn(Protocol):
    def __call__(self, slot: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs) -> Tensor:
        """`slot` names the call within the model, and is the same in every pass."""
        ...


class RecurrentLayer(NamedTuple):
    """One stateful call, as the start-up check saw it."""

    recurrence: Recurrence
    input_shapes: tuple[tuple[int, ...], ...]  # of one token
    state_shape: tuple[int, ...]  # of one sequence

    @classmethod
    def from_call(cls, recurrence: Recurrence, inputs: RecurrenceInputs) -> "RecurrentLayer":
        shapes = tuple(tuple(x.shape[2:]) for x in inputs)
        return cls(replace(recurrence, plain=False), shapes, recurrence.state_shape(inputs))

    def state_dtype(self, compute: torch.dtype) -> torch.dtype:
        return compute if isinstance(self.recurrence, Convolution) else torch.float32


def _even_chunk(inputs: RecurrenceInputs) -> int:
    """A scan pads to a whole number of chunks, and this size needs the least."""
    length, (most, _) = inputs[0].shape[1], CPU_SIZES if inputs[0].is_cpu else GPU_SIZES
    return ceil(length / ceil(length / most))


def _in_pieces(run: Callable[..., Any], inputs: RecurrenceInputs, state: Any) -> tuple[Tensor, Tensor]:
    """Transformers' functions in plain torch, which would pad even a short run to a chunk of up to 256."""
    outputs, (_, most) = [], CPU_SIZES if inputs[0].is_cpu else GPU_SIZES
    for piece in zip(*(x.split(most, dim=1) if x.shape[1] > most else [x] for x in inputs)):
        output, state = run(piece, state, chunk_size=_even_chunk(piece))
        outputs.append(output)
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], state
