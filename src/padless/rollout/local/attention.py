"""Attention of one new token a row over the paged cache, from the tables of `reads.py`.

No shape depends on a tensor's values, so a step can be a CUDA graph. Scores stay in fp32, as they do in
training: in bf16 a score of a thousand would be off by two.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.model.attention import Options
from padless.rollout.local.cache import Layer, Slots
from padless.rollout.local.reads import SEGMENT_ROWS, Shape


class PagedAttention:
    """One step's attention, for each layer in turn. Write the new keys and values to `slots` first."""

    def __init__(self, shape: Shape, tables: Tensor, positions: Tensor, page_size: int) -> None:
        self._shape, self._positions = shape, positions[:, None]
        size = 3 * shape.rows * shape.width
        self._firsts, self._starts, room = tables[:size].view(3, shape.rows, shape.width)
        self._own_tables = tables[size:]
        self._visible = (self._positions + 1 - self._starts).minimum(room).clamp(min=0)  # tokens of each page
        last = (self._visible > 0).sum(1, keepdim=True) - 1
        slots = (self._firsts + self._visible - 1).gather(1, last)[:, 0]
        self.slots = Slots(slots // page_size, slots % page_size)
        # Made by the first layer that needs them.
        self._indices: dict[tuple[int, int], list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def __call__(self, query: Tensor, layer: Layer, options: Options) -> Tensor:
        """`[1, query heads, rows, dim]` to `[1, rows, query heads, dim]`."""
        heads = layer.keys.shape[1]
        kind, tiers = (heads, query.shape[1] // heads), self._shape.tiers
        if kind not in self._indices:
            self._indices[kind] = (self._for_products if tiers else self._for_flash)(*kind)
        kernel = self._by_products if tiers else self._by_flash
        output = kernel(query[0].transpose(0, 1).flatten(0, 1), layer, options, *self._indices[kind])
        return output.view(1, self._shape.rows, query.shape[1], -1)

    def _by_products(
        self, query: Tensor, layer: Layer, options: Options, by_row: Tensor, by_page: Tensor, sources: Tensor
    ) -> Tensor:
        """The products run page by page, and the softmax row by row."""
        page_size, scale = layer.keys.shape[2], options.scale
        scores = self._products(query.float().index_select(0, sources), layer.keys.mT, "scores")
        scores = scores.index_select(0, by_row.flatten()).view(
            self._shape.rows, -1, by_row.shape[1] * page_size
        )
        if options.softcap:
            scores, scale = torch.tanh(scores * (scale / options.softcap)), options.softcap
        weights = torch.add(self._mask(options.window, page_size), scores, alpha=scale).softmax(-1)
        weights = weights.to(query.dtype).view(-1, page_size).index_select(0, by_page)
        return F.embedding_bag(by_row, self._products(weights, layer.values, "outputs"), mode="sum")

    def _products(self, rows: Tensor, states: Tensor, name: str) -> Tensor:
        """`[pairs * query heads, a]` times their pages of `[pages, heads, a, b]`. The spare pair gets 0."""
        if (kind := (name, len(rows), states.shape[-1])) not in self._buffers:
            self._buffers[kind] = rows.new_zeros(kind[1:])
        result = self._buffers[kind]
        for pages, pairs in self._tiers(len(rows) // (self._shape.pairs + 1)):
            matrices = states[pages].flatten(0, 1).to(rows.dtype)
            left, out = (each[pairs].view(len(matrices), -1, each.shape[1]) for each in (rows, result))
            torch.bmm(left, matrices, out=out)
        return result

    def _tiers(self, query_heads: int) -> Iterator[tuple[slice, slice]]:
        page = pair = 0
        for pages, readers in self._shape.tiers:
            yield slice(page, page := page + pages), slice(pair, pair := pair + pages * readers * query_heads)

    def _for_products(self, heads: int, queries: int) -> list[Tensor]:
        """Between `[rows, heads, queries, width]` and each tier's `[pages, heads, readers, queries]`."""
        rows, width, *_ = self._shape
        firsts, readers, ranks = self._own_tables.view(3, rows, 1, 1, width)
        head, query = self._arange(heads)[:, None, None], self._arange(queries)[:, None]
        by_row = ((firsts * heads + head * readers + ranks) * queries + query).view(-1, width)
        by_page = by_row.new_zeros((self._shape.pairs + 1) * heads * queries)  # an unused pair is never read
        by_page.scatter_(0, by_row.flatten(), self._arange(by_row.numel()))
        return [by_row, by_page, by_page // width]

    def _mask(self, window: int | None, page_size: int) -> Tensor:  # fp32 [rows, 1, width * page size]
        if window not in self._masks:
            offsets = self._arange(page_size)
            hidden = offsets >= self._visible[..., None]
            if window:
                hidden |= offsets <= (self._positions - window - self._starts)[..., None]
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0).view(len(hidden), 1, -1)
        return self._masks[window]

    def _by_flash(
        self, query: Tensor, layer: Layer, options: Options, by_row: Tensor, sources: Tensor, *offsets: Tensor
    ) -> Tensor:
        """A segment for each piece of a page and its readers. A row's pieces are merged by their log-sum-exp.

        `block_table` would read a shared page once for each row, and cannot skip the rest of a half-used one.
        """
        _, heads, page_size, dim = layer.keys.shape
        query_starts, key_starts, filled = offsets
        # The operator under `varlen_attn`, which does not pass `seqused_k` on in torch 2.11.
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            query.index_select(0, sources).view(-1, heads, dim),
            *(states.transpose(1, 2).flatten(0, 1) for states in layer),  # [tokens, heads, dim]
            query_starts,
            key_starts,
            SEGMENT_ROWS * len(query) // (self._shape.rows * heads),
            page_size,
            0.0,
            False,
            False,
            scale=options.scale,
            seqused_k=filled,
        )
        shares = logsumexp.T.flatten()[by_row].view(self._shape.rows, -1, self._shape.width)
        shares = shares.where(self._visible[:, None] > 0, -torch.inf).softmax(-1)  # over no keys it is +inf
        return F.embedding_bag(
            by_row, output.view(-1, dim), mode="sum", per_sample_weights=shares.to(query.dtype).flatten(0, 1)
        )

    def _for_flash(self, heads: int, queries: int) -> list[Tensor]:
        """Indices between `[rows, heads, queries, width]` and `[pairs, queries, heads]`, and the segments."""
        rows, width, _, segments = self._shape
        pairs, entries, firsts = self._own_tables.split([rows * width, self._shape.pairs, segments + 1])
        head, query = self._arange(heads), self._arange(queries)[:, None]
        by_row = (pairs.view(rows, 1, 1, width) * queries + query) * heads + head[:, None, None]
        sources = ((entries // width)[:, None, None] * heads + head) * queries + query
        leaders = entries[firsts.clamp(max=len(entries) - 1)]  # a segment that only pads has no queries
        offsets = firsts * queries, self._firsts.flatten()[leaders], self._visible.flatten()[leaders[:-1]]
        return [by_row.view(-1, width), sources.flatten(), *(each.int() for each in offsets)]

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._firsts.device)
