"""Attention of one new token a row over the paged cache, from the tables of `reads.py`.

No shape depends on a tensor's values, so a step can be a CUDA graph. Scores stay in fp32, as they do in
training: in bf16 a score of a thousand would be off by two.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.local.attention_metadata import SEGMENT_ROWS, DecodeShape
from padless.engines.local.kv_cache import LayerKVCache, SlotMapping
from padless.kernels.attention import AttentionOptions


class PagedAttention:
    """One step's attention, for each layer in turn. Write the new keys and values to `slots` first."""

    def __init__(self, shape: DecodeShape, tables: Tensor, positions: Tensor) -> None:  # positions: [rows]
        size = 3 * shape.rows * shape.width
        self.shape, self.kernel_tables = shape, tables[size:]
        self.first_slots, starts, room = tables[:size].view(3, shape.rows, shape.width)
        self.behind = positions[:, None] - starts  # how far each page's first token lies behind the query
        self.visible = (self.behind + 1).minimum(room).clamp(min=0)  # tokens of each page
        last = (self.visible > 0).sum(1, keepdim=True) - 1
        self.slots = SlotMapping((self.first_slots + self.visible - 1).gather(1, last)[:, 0])
        self._kernels: dict[tuple[object, ...], MatmulBackend | FlashBackend] = {}  # by kind of layer

    def __call__(self, query: Tensor, layer: LayerKVCache, options: AttentionOptions) -> Tensor:
        """`[1, query heads, rows, dim]` to `[1, rows, query heads, dim]`."""
        _, query_heads, rows, dim = query.shape
        if (kind := (query_heads, layer.keys.shape, layer.values.shape, options.kind)) not in self._kernels:
            self._kernels[kind] = (MatmulBackend if self.shape.tiers else FlashBackend)(
                self, query_heads, layer, options
            )
        output = self._kernels[kind](query.transpose(1, 2).reshape(-1, dim), layer, options.sinks)
        return output.view(1, rows, query_heads, -1)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.visible.device)


class MatmulBackend:
    """Matrix products page by page, and the softmax row by row.

    All that layers have in common is made once, views too: on a CPU each call is a good part of the work.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, tiers, _), (pages, heads, page_size, dim) = step.shape, layer.keys.shape
        self._options, queries, count = options, query_heads // heads, (step.shape.pairs + 1) * query_heads

        # Between `[rows, heads, queries, width]` and each tier's `[pages, heads, readers, queries]`.
        firsts, readers, ranks = step.kernel_tables.view(3, rows, 1, 1, width)
        places = firsts * heads + step.arange(heads)[:, None, None] * readers + ranks
        self._by_row = (places * queries + step.arange(queries)[:, None]).flatten()
        self._by_page = self._by_row.new_zeros(count)  # what a pair that no row has gives is never read
        self._by_page.scatter_(0, self._by_row, step.arange(rows * query_heads * width))
        self._sources, self._row_starts = self._by_page // width, step.arange(rows * query_heads) * width

        offsets = step.arange(page_size)
        hidden = offsets >= step.visible[..., None]
        if options.window:
            hidden |= offsets <= step.behind[..., None] - options.window
        self._mask = torch.where(hidden, -torch.inf, 0.0).view(rows, 1, -1)
        self._row_shape = rows, query_heads, width * page_size

        def by_tier(inner: int, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
            whole = step.visible.new_zeros(count, inner, dtype=dtype)  # the spare pair's stay zero
            parts = whole.split([*(t.pages * t.readers * query_heads for t in tiers), query_heads])
            return whole, [part.view(tier.pages * heads, -1, inner) for tier, part in zip(tiers, parts)]

        self._queries, self._scores = by_tier(dim, torch.float32), by_tier(page_size, torch.float32)
        self._weights = by_tier(page_size, layer.values.dtype)
        self._outputs = by_tier(layer.values.shape[3], layer.values.dtype)
        self._matrices = [*(tier.pages * heads for tier in tiers), (pages - step.shape.pages) * heads]

    def __call__(self, query: Tensor, layer: LayerKVCache, sinks: Tensor | None) -> Tensor:
        """`[rows * query heads, dim]`, in and out."""
        scale, softcap = self._options.scale, self._options.softcap
        torch.index_select(query.float(), 0, self._sources, out=self._queries[0])
        keys = layer.keys.flatten(0, 1).mT.split_with_sizes(self._matrices)
        for queries, pages, out in zip(self._queries[1], keys, self._scores[1]):
            torch.bmm(queries, pages.float(), out=out)

        scores = self._scores[0].index_select(0, self._by_row).view(self._row_shape)
        if softcap:
            scores, scale = torch.tanh(scores * (scale / softcap)), softcap
        by_row = _softmax(torch.add(self._mask, scores, alpha=scale), sinks).to(query.dtype)
        torch.index_select(by_row.view(-1, layer.keys.shape[2]), 0, self._by_page, out=self._weights[0])

        values = layer.values.flatten(0, 1).split_with_sizes(self._matrices)
        for weights, pages, out in zip(self._weights[1], values, self._outputs[1]):
            torch.bmm(weights, pages, out=out)
        return F.embedding_bag(self._by_row, self._outputs[0], self._row_starts, mode="sum")


class FlashBackend:
    """A segment for each piece of a page and its readers. A row's pieces are merged by their log-sum-exp.

    `block_table` would read a shared page once for each row, and cannot skip the rest of a half-used one.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, _, segments), heads = step.shape, layer.keys.shape[1]
        self._scale, self._queries = options.scale, query_heads // heads
        pairs, entries, firsts = step.kernel_tables.split([rows * width, step.shape.pairs, segments + 1])

        # Between `[rows, heads, queries, width]` and `[pairs, queries, heads]`.
        head, query = step.arange(heads), step.arange(self._queries)[:, None]
        by_row = (pairs.view(rows, 1, 1, width) * self._queries + query) * heads + head[:, None, None]
        self._by_row, self._filled = by_row.view(rows, query_heads, width), step.visible[:, None] > 0
        self._sources = (((entries // width)[:, None, None] * heads + head) * self._queries + query).flatten()

        leaders = entries[firsts.clamp(max=step.shape.pairs - 1)]  # a segment that only pads has no queries
        self._starts = (firsts * self._queries).int(), step.first_slots.flatten()[leaders].int()
        self._lengths = step.visible.flatten()[leaders[:-1]].int()

    def __call__(self, query: Tensor, layer: LayerKVCache, sinks: Tensor | None) -> Tensor:
        """`[rows * query heads, dim]`, in and out."""
        _, heads, page_size, dim = layer.keys.shape
        # The operator under `varlen_attn`, which does not pass `seqused_k` on in torch 2.11.
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            query.index_select(0, self._sources).view(-1, heads, dim),
            *(
                states.transpose(1, 2).flatten(0, 1) for states in (layer.keys, layer.values)
            ),  # [slots, heads, dim]
            *self._starts,
            SEGMENT_ROWS * self._queries,
            page_size,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=self._scale,
            seqused_k=self._lengths,
        )
        # The kernel's log-sum-exp over no keys is +inf.
        shares = _softmax(logsumexp.T.flatten()[self._by_row].where(self._filled, -torch.inf), sinks)
        by_row, shares = self._by_row.flatten(0, 1), shares.to(query.dtype).flatten(0, 1)
        return F.embedding_bag(by_row, output.view(-1, dim), mode="sum", per_sample_weights=shares)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:  # fp32 [rows, query heads, any]
    if sinks is None:
        return scores.softmax(-1)
    return scores.softmax(-1) * (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
