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
        self._ages, self._extent = ages.view(-1, 1, 1, 1), extent
        prompt, own = (torch.arange(length, device=ages.device) for length in extent[2:])
        in_prompt = ((lengths + ages)[:, None] - prompt).masked_fill(prompt >= lengths[:, None], -1)
        # How far each key lies behind the query; negative where there is none.
        self._behind = torch.cat([in_prompt, ages[:, None] - own], dim=1)[:, None, None]
        self._masks: dict[int | None, Tensor] = {}
        self._seatings: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        layer, (slots, _, prompt, own) = next(self._layers), self._extent
        n, heads = key.shape[:2]
        layer.keys.scatter_(2, self._ages.expand_as(key), key)
        layer.values.scatter_(2, self._ages.expand_as(value), value)

        query = query.reshape(n, heads, -1, query.shape[-1])  # [n, heads, queries, dim]
        on_prompt = self._times_prompt(query, layer.prompt_keys[:slots, :, :prompt].mT)
        scores, scale = torch.cat([on_prompt, query @ layer.keys[:n, :, :own].mT], dim=-1), options.scale
        if options.softcap:
            scores, scale = torch.tanh(scores * (scale / options.softcap)), options.softcap
        weights = torch.add(self._mask(options.window), scores, alpha=scale).softmax(-1).to(value.dtype)

        output = self._times_prompt(weights[..., :prompt], layer.prompt_values[:slots, :, :prompt])
        output += weights[..., prompt:] @ layer.values[:n, :, :own]
        return output.view(n, 1, -1, value.shape[-1])

    def _times_prompt(self, rows: Tensor, prompts: Tensor) -> Tensor:
        """`[n, heads, queries, a]` times each row's own of `[slots, heads, a, b]`, one product a slot."""
        n, heads, queries, inner = rows.shape
        row_in_seat, seat_of_row = self._seating(heads)
        seated = rows.reshape(n * heads, -1).index_select(0, row_in_seat)
        product = torch.bmm(seated.view(len(prompts) * heads, -1, inner), prompts.flatten(0, 1))
        return product.view(len(seated), -1).index_select(0, seat_of_row).view(n, heads, queries, -1)

    def _seating(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from flat `[n, heads]` to flat `[slots, heads, samples]`, and back."""
        if heads not in self._seatings:
            (slots, samples, *_), device = self._extent, self._slots.device
            by_head = self._slots[:, None] * heads + torch.arange(heads, device=device)
            seats = (by_head * samples + self._samples[:, None]).flatten()
            rows = seats.new_zeros(slots * heads * samples)  # an empty seat borrows row 0, and is never read
            self._seatings[heads] = rows.scatter_(0, seats, torch.arange(len(seats), device=device)), seats
        return self._seatings[heads]

    def _mask(self, window: int | None) -> Tensor:  # fp32 [n, 1, 1, keys]
        if window not in self._masks:
            hidden = (self._behind < 0) | (self._behind >= (window or torch.inf))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)
        return self._masks[window]
