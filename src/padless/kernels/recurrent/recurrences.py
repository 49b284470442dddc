"""One interface for the operations of recurrent layers: causal convolution, delta rule and Mamba-2 scan.

`recurrence(inputs, state)` returns the output and the final state, and changes nothing in place.
`recurrence.step(inputs, state)` does so for one token of each sequence, and may overwrite the state. Inputs
and outputs are `[n, T, ...]` and states are `[n, ...]`. A state of zeros, or None, starts a sequence.

Each class holds the model's own functions for a sequence and for one step. With `plain` set, the class uses
those functions' pure-PyTorch fallbacks instead of a kernel package.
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

from padless.kernels.attention import concat
from padless.kernels.prefix_cache import StateKey
from padless.parallel.device import value_for_device

RecurrenceInputs = tuple[Tensor, ...]  # [n, T, ...] each
# `CHUNK_TOKENS` is the largest chunk size of a chunked scan, and `CALL_TOKENS` the most tokens in one call of
# transformers' plain-torch scans. Work grows with the square of the chunk size, and of the number of chunks
# in a call. On a GPU, larger sizes save kernel launches.
CHUNK_TOKENS = {"cpu": 32, "cuda": 64}
CALL_TOKENS = {"cpu": 256, "cuda": 1024}


@dataclass(frozen=True)
class Convolution:
    """A recurrent layer's depthwise causal convolution, over a `[rows, tokens, channels]` input.

    The state that it carries from one call to the next is the last few tokens' inputs.
    """

    sequence_fn: Callable[..., Tensor]
    step_fn: Callable[..., Tensor]
    weight: Tensor  # [channels, history + 1]
    bias: Tensor | None
    activation: str | None
    plain: bool = False

    @property
    def history(self) -> int:
        """The number of earlier tokens that each output of the convolution depends on: kernel size - 1."""
        return self.weight.shape[1] - 1

    def state_shape(self, inputs: RecurrenceInputs) -> tuple[int, ...]:
        return self.history, len(self.weight)

    def __call__(self, inputs: RecurrenceInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        (tokens,) = inputs
        before = tokens.new_zeros(len(tokens), *self.state_shape(inputs)) if state is None else state
        joined = torch.cat([before, tokens], dim=1)
        return self.convolve(joined)[:, self.history : joined.shape[1]], joined[:, tokens.shape[1] :]

    def convolve(self, tokens: Tensor) -> Tensor:
        """Apply the causal convolution to `[rows, T, channels]` tokens, as if no tokens came before them.

        The result may be longer than T, and the caller must drop the excess.
        """
        if self.plain or not tokens.is_cpu:
            function = _select_function(self.sequence_fn, self.plain)
            return function(tokens.mT, self.weight, self.bias, activation=self.activation).mT
        from transformers.activations import ACT2FN  # slow to import

        # Convolve as a channels-last image. transformers' function transposes, and takes three times as long.
        image, weight = tokens[:, None].permute(0, 3, 1, 2), self.weight[:, None, None]
        image = F.conv2d(
            image.to(weight.dtype), weight, self.bias, padding=(0, self.history), groups=len(weight)
        )
        output = image.permute(0, 2, 3, 1).squeeze(1)
        return (ACT2FN[self.activation](output) if self.activation else output).to(tokens.dtype)

    def step(self, inputs: RecurrenceInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.step_fn(inputs[0].mT, state.mT, self.weight, self.bias, self.activation).mT, state


@dataclass(frozen=True)
class DeltaRule:
    """The recurrence of a Gated DeltaNet layer. Its inputs are the query, key, value, log-decay and beta."""

    sequence_fn: Callable[..., tuple[Tensor, Tensor]]
    step_fn: Callable[..., tuple[Tensor, Tensor]]
    normalizes: bool  # whether queries and keys are L2-normalised
    plain: bool = False

    gates = (3, 4)  # the indices of the inputs that, at zero, make a token leave the state unchanged

    def state_shape(self, inputs: RecurrenceInputs) -> tuple[int, ...]:
        _, key, value, *_ = inputs
        return value.shape[2], key.shape[3], value.shape[3]

    def __call__(self, inputs: RecurrenceInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        # padless's `delta_rule` runs on a CPU without `plain`, and on a GPU with `plain`. Otherwise
        # transformers' function runs.
        if inputs[0].is_cpu != self.plain:
            return delta_rule(inputs, state, _fit_chunk_size(inputs), self.normalizes)
        run = partial(self._run, self.sequence_fn)
        return _run_in_pieces(run, inputs, state) if self.plain else run(inputs, state)

    def step(self, inputs: RecurrenceInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(self.step_fn, inputs, state)

    def _run(self, function: Any, inputs: RecurrenceInputs, state: Tensor | None, **options: int) -> Any:
        query, key, value, decay, beta = inputs
        return _select_function(function, self.plain)(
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
    """The recurrence (selective scan) of a Mamba-2 layer.

    Its inputs are x, the time step dt (after its bias, softplus and limits), B and C, as in the paper.
    """

    sequence_fn: Callable[..., tuple[Tensor, Tensor]]
    step_fn: Callable[..., Tensor]
    A: Tensor  # [heads]
    D: Tensor  # [heads]
    chunk_size: int
    plain: bool = False

    gates = (1,)  # a time step of zero leaves the state unchanged

    def state_shape(self, inputs: RecurrenceInputs) -> tuple[int, ...]:
        x, _, B, _ = inputs
        return *x.shape[2:], B.shape[3]

    def __call__(self, inputs: RecurrenceInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if inputs[0].is_cpu or self.plain:
            return _run_in_pieces(self._run, inputs, state)
        return self._run(inputs, state, self.chunk_size)

    def _run(self, inputs: RecurrenceInputs, state: Tensor | None, chunk_size: int) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        output, state = _select_function(self.sequence_fn, self.plain)(
            x, dt, self.A, B, C, chunk_size, D=self.D, initial_states=state, return_final_states=True
        )
        return output, state.float()

    def step(self, inputs: RecurrenceInputs, state: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, B, C = (tensor[:, 0] for tensor in inputs)
        A, D = self.A[:, None, None].expand(state.shape[1:]), self.D[:, None].expand(x.shape[1:])
        no_bias = torch.zeros_like(self.A)[:, None].expand_as(D)  # the GPU's kernel must be given one
        output = self.step_fn(state, x, dt[..., None].expand_as(x), A, B, C, D, dt_bias=no_bias)
        return output[:, None], state


Scan = DeltaRule | Mamba2Scan
Recurrence = Convolution | Scan


def to_plain_torch(recurrence: Recurrence) -> Recurrence:
    """Return a copy of a recurrent layer's convolution or scan that uses no optional kernel package."""
    return replace(recurrence, plain=True)


def _select_function(function: Callable[..., Any], plain: bool) -> Any:
    return plain_function(function) if plain else function


def plain_function(function: Callable[..., Any]) -> Any:
    """Return the pure-PyTorch version of one of transformers' functions for recurrent layers.

    transformers wraps that version in decorators that call an optional kernel package instead. This strips
    the decorators.
    """
    function = inspect.unwrap(function)
    if isinstance(function, nn.Module):  # the `kernels` package turns it into one
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


class RecurrenceFn(Protocol):
    """Runs the recurrent layers of one forward pass, continuing every sequence from its own recurrent state.

    It is called for each convolution or scan in those layers. `key` identifies that convolution or scan
    within the model, and is the same in every forward pass.
    """

    def __call__(self, key: StateKey, recurrence: Recurrence, inputs: RecurrenceInputs, /) -> Tensor: ...


class RecurrentLayer(NamedTuple):
    """A recurrent layer's convolution or scan, with the shapes seen in a test forward pass at start-up."""

    recurrence: Recurrence
    input_shapes: tuple[tuple[int, ...], ...]  # of one token
    state_shape: tuple[int, ...]  # of one sequence

    @classmethod
    def from_call(cls, recurrence: Recurrence, inputs: RecurrenceInputs) -> "RecurrentLayer":
        shapes = tuple(tuple(x.shape[2:]) for x in inputs)
        return cls(replace(recurrence, plain=False), shapes, recurrence.state_shape(inputs))

    def state_dtype(self, compute: torch.dtype) -> torch.dtype:
        return compute if isinstance(self.recurrence, Convolution) else torch.float32


def _fit_chunk_size(inputs: RecurrenceInputs) -> int:
    """Return the chunk size that pads least, since a recurrent layer's scan pads to whole chunks."""
    length, limit = inputs[0].shape[1], value_for_device(CHUNK_TOKENS, inputs[0].device)
    return ceil(length / ceil(length / limit))


def _run_in_pieces(run: Callable[..., Any], inputs: RecurrenceInputs, state: Any) -> tuple[Tensor, Tensor]:
    """Run a recurrent layer's pure-PyTorch scan on `CALL_TOKENS` tokens at a time, carrying the state.

    The chunk size is chosen for the least padding, in place of the model's large default.
    """
    outputs, limit = [], value_for_device(CALL_TOKENS, inputs[0].device)
    for piece in zip(*(x.split(limit, dim=1) if x.shape[1] > limit else [x] for x in inputs)):
        output, state = run(piece, state, chunk_size=_fit_chunk_size(piece))
        outputs.append(output)
    return concat(outputs, dim=1), state


def delta_rule(
    inputs: tuple[Tensor, ...], state: Tensor | None, chunk_size: int, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """Return the gated delta rule's `[rows, tokens, heads, value dim]` output, and its final state.

    `inputs` are the query, key, value, log-decay and beta, each `[rows, tokens, heads, ...]`. A state is
    `[rows, heads, key dim, value dim]`, and None means zeros. `normalizes` L2-normalises queries and keys.

    This is the chunked form in pure PyTorch and fp32, for a CPU and for a GPU without a kernel package.
    transformers' own fallback takes 1.7 times as long on a CPU, and launches several times as many kernels:
    its loop slices full-length tensors, so each step of its backward pass fills full-length tensors. Here
    each chunk is contiguous, and the loop has only the operations that depend on the state.
    """
    (rows, length, groups, key_dim), (heads, value_dim) = inputs[1].shape, inputs[2].shape[2:]

    def chunked(tensor: Tensor) -> Tensor:  # [chunks, rows, key heads, value heads of each, chunk, dim]
        tensor = tensor.float().reshape(rows, length, groups, tensor.shape[2] // groups, -1)
        if padding := -length % chunk_size:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, 0, 0, padding))
        return tensor.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 4, 2, 5).contiguous()

    query, key, value, decay, beta = map(chunked, inputs)
    if normalizes:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = decay.cumsum(-2)  # the log of the decay since the chunk's start
    future = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=decay.device).triu(1)
    pair_decay = (decay - decay.mT).masked_fill(future, -torch.inf).exp()
    total_decay, query = decay.exp(), query * key_dim**-0.5
    # Each token's update of the state depends on the earlier updates in its chunk, so solve one triangular
    # system per chunk.
    solved = torch.linalg.solve_triangular(
        key @ key.mT * pair_decay * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    parts = (
        query * total_decay,
        key * total_decay,
        key * (decay[..., -1:, :] - decay).exp(),
        value,
        solved,
        query @ key.mT * pair_decay,
        total_decay[..., -1:, :],
    )
    first = value.new_zeros(rows * heads, key_dim, value_dim) if state is None else state.flatten(0, 1)
    output, last = _ChunkScan.apply(first, *(part.flatten(1, 3) for part in parts))
    output = output.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    output = output[:, :length] if length % chunk_size else output
    return output.to(inputs[0].dtype), last.unflatten(0, (rows, heads))


class _ChunkScan(torch.autograd.Function):
    """The sequential part of the gated delta rule, on `[chunks, rows * heads, ...]` tensors.

    For each chunk, starting from the state S:

        error = value - read_key @ S
        change = solved @ error
        output = query @ S + scores @ change
        S = decay * S + write_key^T @ change
    """

    @staticmethod
    def forward(ctx: Any, first: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
        query, read_key, write_key, value, solved, scores, decay = parts
        states, last = first.new_empty(len(value), *first.shape), first.new_empty(first.shape)
        states[0], error, change = first, value.clone(), torch.empty_like(value)
        for n, (state, after) in enumerate(zip(states, [*states[1:], last])):
            torch.bmm(solved[n], error[n].baddbmm_(read_key[n], state, alpha=-1), out=change[n])
            torch.mul(state, decay[n], out=after).baddbmm_(write_key[n].mT, change[n])
        ctx.save_for_backward(query, read_key, write_key, solved, scores, decay, states, error, change)
        return (query @ states).add_(scores @ change), last

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_last: Tensor) -> tuple[Tensor, ...]:
        query, read_key, write_key, solved, scores, decay, states, error, change = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_change, grad_error = scores.mT @ grad_output, torch.empty_like(error)
        grad_states = states.new_empty(len(states) + 1, *grad_last.shape)
        torch.matmul(query.mT, grad_output, out=grad_states[:-1])
        grad_states[-1], grad_after = grad_last, grad_states[1:]
        for n in reversed(range(len(states))):
            torch.bmm(solved[n].mT, grad_change[n].baddbmm_(write_key[n], grad_after[n]), out=grad_error[n])
            grad_states[n].addcmul_(grad_after[n], decay[n]).baddbmm_(read_key[n].mT, grad_error[n], alpha=-1)
        return (
            grad_states[0],
            grad_output @ states.mT,
            (grad_error @ states.mT).neg_(),
            change @ grad_after.mT,
            grad_error,
            grad_change @ error.mT,
            grad_output @ change.mT,
            (states * grad_after).sum((-2, -1), keepdim=True),
        )
