"""A preallocated key-value cache in which a group's rows read one copy of their prompt."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from padless.model.attention import Options


class LayerShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int


class Layer(NamedTuple):
    prompt_keys: Tensor  # [prompt slots, heads, longest prompt, dim]
    prompt_values: Tensor
    keys: Tensor  # [rows, heads, max_new_tokens, dim]
    values: Tensor

    @classmethod
    def empty(
        cls, shape: LayerShape, prompts: tuple[int, int], rows: tuple[int, int], like: Tensor
    ) -> "Layer":
        """`prompts` and `rows` are each a count and a length."""
        dims = (shape.key_dim, shape.value_dim)
        return cls(
            *(like.new_zeros(n, shape.heads, length, dim) for n, length in (prompts, rows) for dim in dims)
        )


class DecodeAttention:
    """The `Attender` of one decode step. No shape depends on a tensor's values, so it can be a CUDA graph."""

    def __init__(
        self,
        layers: list[Layer],
        seats: Tensor,  # [3, n] each row's prompt slot, its sample number, and its cached prompt length
        ages: Tensor,  # [n]
        extent: tuple[int, int, int, int],  # prompt slots, samples, prompt length and own length in use
    ) -> None:
        self._layers: Iterator[Layer] = iter(layers)
        self._slots, self._samples, lengths = seats
        self._ages, self._extent = ages, extent
        self._rows = torch.arange(len(ages), device=ages.device)
        prompt, own = (torch.arange(length, device=ages.device) for length in extent[2:])
        in_prompt = ((lengths + ages)[:, None] - prompt).masked_fill(prompt >= lengths[:, None], -1)
        # How far each key lies behind the query; negative where there is none.
        self._behind = torch.cat([in_prompt, ages[:, None] - own], dim=1)[:, None, None]
        self._hidden: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        layer, (slots, _, prompt, own) = next(self._layers), self._extent
        n, heads = key.shape[:2]
        layer.keys[self._rows, :, self._ages] = key[:, :, 0]
        layer.values[self._rows, :, self._ages] = value[:, :, 0]

        query = (query * options.scale).reshape(n, heads, -1, query.shape[-1])  # [n, heads, queries, dim]
        on_prompt = self._times_prompt(query, layer.prompt_keys[:slots, :, :prompt].mT)
        scores = torch.cat([on_prompt, query @ layer.keys[:n, :, :own].mT], dim=-1)
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        scores.masked_fill_(self._hidden_keys(options.window), -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)

        output = self._times_prompt(weights[..., :prompt], layer.prompt_values[:slots, :, :prompt])
        output += weights[..., prompt:] @ layer.values[:n, :, :own]
        return output.reshape(n, 1, -1, value.shape[-1])

    def _times_prompt(self, rows: Tensor, prompts: Tensor) -> Tensor:
        """`[n, heads, queries, a]` times each row's own of `[slots, heads, a, b]`, one product a slot."""
        _, heads, queries, inner = rows.shape
        grid = rows.new_zeros(len(prompts), heads, self._extent[1], queries, inner)
        grid[self._slots, :, self._samples] = rows
        product = (grid.flatten(2, 3) @ prompts).unflatten(2, (self._extent[1], queries))
        return product[self._slots, :, self._samples]

    def _hidden_keys(self, window: int | None) -> Tensor:
        if window not in self._hidden:
            absent = self._behind < 0
            self._hidden[window] = absent | (self._behind >= window) if window else absent
        return self._hidden[window]
