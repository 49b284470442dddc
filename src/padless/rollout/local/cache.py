"""A preallocated key-value cache in which a group's rows read one copy of their prompt."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen

from padless.model.attention import AttentionLayer, Options


class Extent(NamedTuple):
    """A corner of the cache."""

    rows: int
    own: int  # tokens of a row
    slots: int  # prompts
    prompt: int  # tokens of a prompt
    samples: int  # rows that can read one prompt

    @property
    def tokens(self) -> int:
        return self.rows * self.own + self.slots * self.prompt


class Layer(NamedTuple):
    prompt_keys: Tensor  # [prompt slots, heads, longest prompt, dim]
    prompt_values: Tensor
    keys: Tensor  # [rows, heads, max_new_tokens, dim]
    values: Tensor

    @classmethod
    def empty(cls, shape: AttentionLayer, whole: Extent, like: Tensor) -> "Layer":
        sizes, dims = ((whole.slots, whole.prompt), (whole.rows, whole.own)), (shape.key_dim, shape.value_dim)
        return cls(*(like.new_zeros(n, shape.heads, length, dim) for n, length in sizes for dim in dims))


class DecodeAttention:
    """The `Attender` of one decode step. No shape depends on a tensor's values, so it can be a CUDA graph.

    Scores stay in fp32, as they do in training. In bf16 a score of a thousand would be off by two.
    """

    def __init__(
        self,
        layers: list[Layer],
        seats: Tensor,  # [3, n] each row's prompt slot, its sample number, and its cached prompt length
        ages: Tensor,  # [n]
        extent: Extent,
        flash: bool,  # reads only the filled part of the extent, but knows no window or cap
    ) -> None:
        self._layers: Iterator[Layer] = iter(layers)
        self._slots, self._samples, self._lengths = seats
        self._ages, self._extent, self._flash = ages, extent, flash
        # Made by the first layer that needs them.
        self._masks: dict[int | None, Tensor] = {}
        self._seatings: dict[int, tuple[Tensor, Tensor]] = {}
        self._offsets: dict[tuple[int, int], list[list[Tensor]]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        layer, ages = next(self._layers), self._ages.view(-1, 1, 1, 1)
        n, heads = key.shape[:2]
        layer.keys.scatter_(2, ages.expand_as(key), key)
        layer.values.scatter_(2, ages.expand_as(value), value)
        query = query.reshape(n, heads, -1, query.shape[-1])  # [n, heads, queries, dim]
        output = (self._by_flash if self._flash else self._by_products)(query, layer, options)
        return output.view(n, 1, -1, value.shape[-1])

    def _by_products(self, query: Tensor, layer: Layer, options: Options) -> Tensor:
        n, own, slots, prompt, _ = self._extent
        prompt_keys, prompt_values = (states[:slots, :, :prompt].flatten(0, 1) for states in layer[:2])
        keys, values = (states[:n, :, :own] for states in layer[2:])

        query, scale = query.float(), options.scale
        on_prompt = self._unseat(self._seat(query) @ prompt_keys.float().mT)
        scores = torch.cat([on_prompt, query @ keys.float().mT], dim=-1)
        if options.softcap:
            scores, scale = torch.tanh(scores * (scale / options.softcap)), options.softcap
        weights = torch.add(self._mask(options.window), scores, alpha=scale).softmax(-1).to(values.dtype)
        return (
            self._unseat(self._seat(weights[..., :prompt]) @ prompt_values) + weights[..., prompt:] @ values
        )

    def _by_flash(self, query: Tensor, layer: Layer, options: Options) -> Tensor:
        """One call on the prompts and one on the rows' own tokens, merged by their log-sum-exp."""
        of_prompts, of_rows = self._offsets_for(layer, query.shape[2])
        on_prompt, prompt_logsumexp = map(
            self._unseat, _attend_to_filled(self._seat(query), *layer[:2], of_prompts, options.scale)
        )
        on_own, own_logsumexp = (
            result.unflatten(0, query.shape[:2])
            for result in _attend_to_filled(query.flatten(0, 1), *layer[2:], of_rows, options.scale)
        )
        # The kernel's log-sum-exp over no keys is +inf.
        share = (prompt_logsumexp - own_logsumexp).sigmoid().where(self._lengths.view(-1, 1, 1, 1) > 0, 0)
        return on_own.float().lerp(on_prompt.float(), share).to(query.dtype)

    def _seat(self, rows: Tensor) -> Tensor:
        """`[n, heads, queries, a]` to `[slots * heads, samples * queries, a]`, by the prompt that is read."""
        n, heads, queries, inner = rows.shape
        seated = rows.reshape(n * heads, queries, inner).index_select(0, self._seating(heads)[0])
        return seated.view(self._extent.slots * heads, self._extent.samples * queries, inner)

    def _unseat(self, seated: Tensor) -> Tensor:
        heads = len(seated) // self._extent.slots
        by_seat = seated.unflatten(1, (self._extent.samples, -1)).flatten(0, 1)
        return by_seat.index_select(0, self._seating(heads)[1]).unflatten(0, (-1, heads))

    def _seating(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from flat `[n, heads]` to flat `[slots, heads, samples]`, and back."""
        if heads not in self._seatings:
            slots, samples, device = self._extent.slots, self._extent.samples, self._slots.device
            by_head = self._slots[:, None] * heads + torch.arange(heads, device=device)
            seats = (by_head * samples + self._samples[:, None]).flatten()
            rows = seats.new_zeros(slots * heads * samples)  # an empty seat borrows row 0, and is never read
            self._seatings[heads] = rows.scatter_(0, seats, torch.arange(len(seats), device=device)), seats
        return self._seatings[heads]

    def _mask(self, window: int | None) -> Tensor:  # fp32 [n, 1, 1, keys]
        if window not in self._masks:
            lengths, ages = self._lengths[:, None], self._ages[:, None]
            prompt, own = (
                torch.arange(n, device=ages.device) for n in (self._extent.prompt, self._extent.own)
            )
            # How far each key lies behind the query; negative where there is none.
            behind = torch.cat([(lengths + ages - prompt).where(prompt < lengths, -1), ages - own], dim=1)
            hidden = (behind < 0) | (behind >= (window or torch.inf))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[window]

    def _offsets_for(self, layer: Layer, queries: int) -> list[list[Tensor]]:
        heads = layer.keys.shape[1]
        if (heads, queries) not in self._offsets:
            by_slot = self._lengths.new_zeros(self._extent.slots)
            by_slot.scatter_reduce_(0, self._slots, self._lengths, "amax")
            self._offsets[heads, queries] = [
                _offsets(by_slot, heads, self._extent.samples * queries, layer.prompt_keys.shape[2]),
                _offsets(self._ages + 1, heads, queries, layer.keys.shape[2]),
            ]
        return self._offsets[heads, queries]


def _offsets(filled: Tensor, heads: int, queries: int, room: int) -> list[Tensor]:
    """Where queries and keys start. Each head of each row is two segments: what is filled, and the rest.

    The rest has no queries, so it is never read. `seqused_k` would say the same, but torch 2.11 lacks it.
    """
    filled = filled[:, None].expand(-1, heads).flatten()
    query_lengths = torch.stack([torch.full_like(filled, queries), torch.zeros_like(filled)], dim=1)
    key_lengths = torch.stack([filled, room - filled], dim=1)
    return [F.pad(lengths.flatten().cumsum(0), (1, 0)).int() for lengths in (query_lengths, key_lengths)]


def _attend_to_filled(
    query: Tensor, keys: Tensor, values: Tensor, offsets: list[Tensor], scale: float
) -> tuple[Tensor, Tensor]:
    """`[m, queries, dim]` over the cache's first m heads. Returns that shape, and `[m, queries, 1]`."""
    kernel: Any = varlen.varlen_attn
    output, logsumexp = kernel(
        *(
            states.flatten(0, -2)[:, None] for states in (query.contiguous(), keys, values)
        ),  # [tokens, 1, dim]
        *offsets,
        query.shape[1],
        keys.shape[2],
        scale=scale,
        return_aux=varlen.AuxRequest(lse=True),
    )
    return output.view(query.shape), logsumexp.view(*query.shape[:2], 1)
