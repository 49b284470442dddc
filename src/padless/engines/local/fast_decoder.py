"""The fast decoder: a paged cache, in which requests come and go and share what they start with."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.engines.interface import Request, Workload
from padless.engines.local.attention_metadata import (
    SEGMENT_ROWS,
    DecodeShape,
    build_attention_metadata,
    build_tiers,
    list_block_reads,
    sort_blocks_by_ref_count,
)
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.cuda_graphs import CaptureFn, CudaGraphRunner
from padless.engines.local.kv_cache import KVCache, kv_elements_per_token
from padless.engines.local.paged_attention import PagedAttention
from padless.engines.local.prefill import PrefillAttention, PrefillChunk, split_into_passes
from padless.engines.local.recurrence import StepRecurrence, prefill_recurrence
from padless.engines.local.reordered_weights import ReorderedWeights
from padless.engines.local.scheduler import Scheduler
from padless.engines.local.state_cache import StateCache, StateManager, bytes_per_slot, split_state_slots
from padless.kernels.attention import AttentionLayer, AttentionOptions
from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.recurrences import Recurrence, RecurrenceFn, RecurrenceInputs, RecurrentLayer
from padless.layout.inputs import upload
from padless.model.heads import Policy

MAX_ROWS = 1024  # bounds the [rows, vocabulary] logits
MAX_FLASH_BLOCKS = 2**15  # FlashAttention's launch grid holds 65,535 segments
MERGED_TOKENS = 512  # a prefill this short costs little more than a read of the weights, so it joins a step
GPU_BURST = 16
BLOCK_SIZES = {"cpu": 64, "cuda": 16}  # for matrix products, which read whole pages
FLASH_BLOCK_SIZE = 256  # FlashAttention reads only what is filled, and is faster on long segments


def default_block_size(device: torch.device, flash: bool) -> int:
    return FLASH_BLOCK_SIZE if flash else BLOCK_SIZES[device.type]


class PrefillPass(NamedTuple):
    attention: PrefillAttention
    recur: RecurrenceFn | None


class FastDecoder:
    """With `record`, a step's shapes are padded so that they change seldom, and each is a CUDA graph."""

    def __init__(
        self,
        policy: Policy,
        load: Workload,
        budget: float,  # bytes
        shapes: list[AttentionLayer],
        recurrent: Mapping[StateKey, RecurrentLayer],
        flash: bool = False,
        record: CaptureFn | None = None,
        page_size: int | None = None,
    ) -> None:
        like = policy.model.get_input_embeddings().weight
        self.policy, self.load, self._device, self._flash = policy, load, like.device, flash
        self._rows, self._burst = min(load.max_requests, MAX_ROWS), GPU_BURST if like.is_cuda else 1
        self._page_size = page_size or default_block_size(like.device, flash)

        per_token = kv_elements_per_token(shapes) * like.itemsize
        longest = -(-load.max_length // self._page_size)
        # One more for each request, whose own tokens start a page where it parts from the others.
        useful, per_page = load.max_requests * (longest + 1), per_token * self._page_size
        self.states, self._snapshots = None, 0
        if per_slot := bytes_per_slot(recurrent.values(), like.dtype):
            slots = int(max(budget / 2, budget - useful * per_page) / per_slot)
            self._rows, self._snapshots = split_state_slots(slots, self._rows, load)
            self.states = StateCache(recurrent, self._rows + self._snapshots, like)
            budget -= self.states.nbytes
        pages = min(int(budget / per_page), useful)
        self._pages = max(longest, min(pages, MAX_FLASH_BLOCKS) if flash else pages)
        self.cache = KVCache(shapes, self._pages, self._page_size, like, heads_last=flash)
        self.graphs = (
            CudaGraphRunner(record, self._rows, self._pages, self._page_size, bool(recurrent))
            if record
            else None
        )
        self.nbytes = self.cache.nbytes + (self.states.nbytes if self.states else 0)

        self._spare = budget - self.cache.nbytes

        self._shape, self._prefills = DecodeShape(0, 0), list[PrefillChunk]()
        self._tables = self._positions = self._moving = self._stops = torch.empty(0)
        self._stop_ids = frozenset[int]()
        self.forget()

    def forget(self) -> None:
        """Empties the cache, and keeps its memory and the graphs that read it."""
        states = StateManager(self._rows, self._snapshots, self.load.multi_turn) if self.states else None
        self.scheduler = Scheduler(
            BlockManager(self._pages, self._page_size), self._rows, self._burst, states
        )
        self._reordered = ReorderedWeights(self.policy, self._spare)

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        table = self.scheduler.table
        used = len(table.pages)
        self._prefills, steps = self.scheduler.schedule(waiting)
        self.cache.clear(used, len(table.pages))
        if self.states and self.scheduler.states:
            for move in self.scheduler.states.take_moves():
                self.states.copy(*move)
            self._stop_ids, self._stops = stop_ids, upload(list(stop_ids), self._device)
        rows = self.scheduler.rows
        paths = list(rows.values())
        if self._flash:
            reads = list_block_reads(paths, self._page_size, in_pieces=True)
            self._shape = self._for_flash(reads.least)
        else:
            self._shape = self._for_products(paths)
            reads = list_block_reads(paths, self._page_size, in_pieces=False)
        self._tables = upload(build_attention_metadata(reads, self._shape, self._page_size), self._device)
        self._positions = upload([path.length for path in paths], self._device)
        return list(rows), steps

    def logits(self, tokens: Tensor, step: int) -> Tensor:
        if not step:
            self._moving = torch.ones_like(tokens)
        elif self.states:  # a row that ends in the middle of a burst keeps the state for its next turn
            self._moving = self._moving * (tokens[:, None] != self._stops).all(1)
        sources = torch.arange(len(tokens), device=self._device)
        inputs = torch.stack([self._moving, sources, tokens, self._positions + step])
        if padding := self._shape.rows - len(tokens):
            inputs = torch.cat([inputs, inputs[:, :1].expand(-1, padding)], dim=1)
        state = torch.cat([inputs.flatten(), self._tables])
        if merged := self._prefill():
            return self._step(self._shape, state, merged)[: len(tokens)]
        if self.graphs:
            return self.graphs.replay(self._shape, partial(self._step, self._shape), state)[: len(tokens)]
        with self._reordered.for_a_step():
            return self._step(self._shape, state)

    def record(self, finished: list[Request]) -> None:
        self.scheduler.record(finished, self._stop_ids)

    def _for_flash(self, least: DecodeShape) -> DecodeShape:
        shape = self.graphs.for_flash(least) if self.graphs else least
        # Each row cuts at most one more piece, and only a piece with many readers takes several segments.
        return shape._replace(
            segments=min(shape.pairs, self._pages + shape.rows + shape.pairs // SEGMENT_ROWS)
        )

    def _for_products(self, paths: list[BlockTable]) -> DecodeShape:
        """Also moves the pages that are read into the shape's tiers. Most are there already."""
        pages = sort_blocks_by_ref_count(paths)
        readers = np.array([page.readers for page in pages])
        shape = DecodeShape(len(paths), max(len(path.pages) for path in paths), build_tiers(readers))
        if self.graphs:
            shape = self.graphs.for_products(shape, readers, sum(len(page.tokens) for page in pages))
        for indices in shape.ranges:
            self.cache.swap(self.scheduler.table.move_into(pages[indices.start : indices.stop], indices))
        return shape

    def _prefill(self) -> PrefillPass | None:
        """Runs what is to be prefilled, but for a short last pass, which it returns."""
        passes, self._prefills = list(split_into_passes(self._prefills, self._device)), []
        for prefills in passes:
            if self.states and not any(prefill.tokens for prefill in prefills):
                for *_, source, targets in prefills:
                    for target in targets:
                        self.states.copy(source, target)
                continue
            attention = PrefillAttention(prefills, self._page_size, self._device, self.policy.attention)
            recur = prefill_recurrence(prefills, self.states, self._device) if self.states else None
            if prefills is passes[-1] and len(attention.tokens) <= MERGED_TOKENS:
                return PrefillPass(attention, recur)
            self._prefill_alone(attention, recur)
        return None

    def _prefill_alone(self, prefill: PrefillAttention, recur: RecurrenceFn | None) -> None:
        layers = iter(self.cache.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            prefill.slots.write(layer := next(layers), key, value)
            return prefill(query, key, value, layer, options)

        arguments = self.policy.custom_attention_kwargs(
            prefill.tokens[None], prefill.positions[None], attend, recur
        )
        self.policy.hidden_states(arguments, prefill.tokens[:0])  # no output is wanted

    def _step(self, shape: DecodeShape, state: Tensor, merged: PrefillPass | None = None) -> Tensor:
        rows, layers = shape.rows, iter(self.cache.layers)
        moving, sources, tokens, positions = state[: 4 * rows].view(4, rows)
        paged, prefill = PagedAttention(shape, state[4 * rows :], positions), merged and merged.attention
        recur: RecurrenceFn | None = None
        if self.states:
            holds = self.graphs or (self._burst > 1 and self.load.multi_turn)
            recur = StepRecurrence(
                self.states, sources if self.graphs else None, moving > 0 if holds else None
            )
            if merged and merged.recur:
                recur = partial(_prefill_and_step, merged.recur, recur, rows)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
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
        arguments = self.policy.custom_attention_kwargs(tokens[None], positions[None], attend, recur)
        return self.policy.logits(arguments, torch.arange(rows, device=self._device))


def _prefill_and_step(
    prefill: RecurrenceFn,
    step: RecurrenceFn,
    rows: int,
    slot: StateKey,
    recurrence: Recurrence,
    inputs: RecurrenceInputs,
) -> Tensor:
    new = prefill(
        slot, recurrence, tuple(x[:, rows:] for x in inputs)
    )  # first: it gives new rows their states
    return torch.cat([step(slot, recurrence, tuple(x[:, :rows] for x in inputs)), new], dim=1)
