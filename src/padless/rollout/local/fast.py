"""The fast decoder: a paged cache, in which requests come and go and share what they start with."""

from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from padless.model.attention import AttentionLayer, Options
from padless.model.scorers import Policy
from padless.rollout.engine import Load, Request
from padless.rollout.local.attention import PagedAttention
from padless.rollout.local.cache import Cache, numbers_per_token, upload
from padless.rollout.local.graphs import Graphs, Recorder
from padless.rollout.local.pages import PageTable, Path
from padless.rollout.local.prefill import PrefillAttention, in_passes
from padless.rollout.local.reads import SEGMENT_ROWS, Shape, most_read_first, reads_of, tables_for, tiers_for
from padless.rollout.local.scheduler import Prefill, Scheduler

MOST_ROWS = 1024  # bounds the [rows, vocabulary] logits
MOST_FLASH_PAGES = 2**15  # FlashAttention's launch grid holds 65,535 segments
MERGED_TOKENS = 512  # a prefill this short costs little more than a read of the weights, so it joins a step
GPU_BURST = 16
PAGE_SIZES = {"cpu": 64, "cuda": 16}  # for matrix products, which read whole pages
FLASH_PAGE_SIZE = 256  # FlashAttention reads only what is filled, and is faster on long segments


def page_size_for(device: torch.device, flash: bool) -> int:
    return FLASH_PAGE_SIZE if flash else PAGE_SIZES[device.type]


class FastDecoder:
    """With `record`, a step's shapes are padded so that they change seldom, and each is a CUDA graph."""

    def __init__(
        self,
        policy: Policy,
        load: Load,
        budget: float,  # bytes
        shapes: list[AttentionLayer],
        flash: bool = False,
        record: Recorder | None = None,
        page_size: int | None = None,
    ) -> None:
        like = policy.model.get_input_embeddings().weight
        self.policy, self.load, self._device, self._flash = policy, load, like.device, flash
        self._rows, self._burst = min(load.requests, MOST_ROWS), GPU_BURST if like.is_cuda else 1
        self._page_size = page_size or page_size_for(like.device, flash)

        per_token = numbers_per_token(shapes) * like.itemsize
        longest = -(-load.longest // self._page_size)
        # One more for each request, whose own tokens start a page where it parts from the others.
        pages = min(int(budget / per_token / self._page_size), load.requests * (longest + 1))
        self._pages = max(longest, min(pages, MOST_FLASH_PAGES) if flash else pages)
        self.cache = Cache(shapes, self._pages, self._page_size, like, heads_last=flash)
        self.graphs = Graphs(record, self._rows, self._pages, self._page_size) if record else None

        self._shape, self._prefills = Shape(0, 0), list[Prefill]()
        self._tables = self._positions = torch.empty(0)
        self.forget()

    def forget(self) -> None:
        """Empties the cache, and keeps its memory and the graphs that read it."""
        self.scheduler = Scheduler(PageTable(self._pages, self._page_size), self._rows, self._burst)

    def schedule(self, waiting: deque[Request]) -> tuple[list[Request], int]:
        table = self.scheduler.table
        used = len(table.pages)
        self._prefills, steps = self.scheduler.schedule(waiting)
        self.cache.clear(used, len(table.pages))
        paths = list(self.scheduler.running.values())
        if self._flash:
            reads = reads_of(paths, self._page_size, in_pieces=True)
            self._shape = self._for_flash(reads.least)
        else:
            self._shape = self._for_products(paths)
            reads = reads_of(paths, self._page_size, in_pieces=False)
        self._tables = upload(tables_for(reads, self._shape, self._page_size), self._device)
        self._positions = upload([path.length for path in paths], self._device)
        return list(self.scheduler.running), steps

    def logits(self, tokens: Tensor, step: int) -> Tensor:
        inputs = torch.stack([tokens, self._positions + step])
        if padding := self._shape.rows - len(tokens):
            inputs = torch.cat([inputs, inputs[:, :1].expand(2, padding)], dim=1)
        state = torch.cat([inputs.flatten(), self._tables])
        if merged := self._prefill():
            return self._step(self._shape, state, merged)[: len(tokens)]
        if self.graphs:
            return self.graphs.replay(self._shape, partial(self._step, self._shape), state)[: len(tokens)]
        return self._step(self._shape, state)

    def record(self, finished: list[Request]) -> None:
        self.scheduler.record(finished)

    def _for_flash(self, least: Shape) -> Shape:
        shape = self.graphs.for_flash(least) if self.graphs else least
        # Each row cuts at most one more piece, and only a piece with many readers takes several segments.
        return shape._replace(
            segments=min(shape.pairs, self._pages + shape.rows + shape.pairs // SEGMENT_ROWS)
        )

    def _for_products(self, paths: list[Path]) -> Shape:
        """Also moves the pages that are read into the shape's tiers. Most are there already."""
        pages = most_read_first(paths)
        readers = np.array([page.readers for page in pages])
        shape = Shape(len(paths), max(len(path.pages) for path in paths), tiers_for(readers))
        if self.graphs:
            shape = self.graphs.for_products(shape, readers, sum(len(page.tokens) for page in pages))
        for indices in shape.ranges:
            self.cache.swap(self.scheduler.table.move_into(pages[indices.start : indices.stop], indices))
        return shape

    def _prefill(self) -> PrefillAttention | None:
        """Runs what is to be prefilled, but for a short last pass, which it returns."""
        passes, self._prefills = list(in_passes(self._prefills)), []
        for prefills in passes:
            prefill = PrefillAttention(prefills, self._page_size, self._device, self.policy.attention)
            if prefills is passes[-1] and len(prefill.tokens) <= MERGED_TOKENS:
                return prefill
            self._prefill_alone(prefill)
        return None

    def _prefill_alone(self, prefill: PrefillAttention) -> None:
        layers = iter(self.cache.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            prefill.slots.write(layer := next(layers), key, value)
            return prefill(query, key, value, layer, options)

        arguments = self.policy.arguments(prefill.tokens[None], prefill.positions[None], attend)
        self.policy.hidden(arguments, prefill.tokens[:0])  # no output is wanted

    def _step(self, shape: Shape, state: Tensor, prefill: PrefillAttention | None = None) -> Tensor:
        rows, layers = shape.rows, iter(self.cache.layers)
        tokens, positions = state[: 2 * rows].view(2, rows)
        paged = PagedAttention(shape, state[2 * rows :], positions)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            layer = next(layers)
            if not prefill:
                paged.slots.write(layer, key, value)
                return paged(query, layer, options)
            new = query[:, :, rows:], key[:, :, rows:], value[:, :, rows:]
            prefill.slots.write(layer, *new[1:])
            paged.slots.write(layer, key[:, :, :rows], value[:, :, :rows])
            return torch.cat(
                [paged(query[:, :, :rows], layer, options), prefill(*new, layer, options)], dim=1
            )

        if prefill:
            tokens, positions = torch.cat([tokens, prefill.tokens]), torch.cat([positions, prefill.positions])
        arguments = self.policy.arguments(tokens[None], positions[None], attend)
        return self.policy.logits(arguments, torch.arange(rows, device=self._device))
