"""`FastDecoder`, which computes next-token logits with continuous batching and prefix caching."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.engines.interface import Request, Workload
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.cuda_graphs import CaptureFn, CudaGraphRunner
from padless.engines.local.kv_cache import KVCache, kv_elements_per_token
from padless.engines.local.paged_attention import (
    SEGMENT_ROWS,
    DecodeShape,
    PagedAttention,
    build_attention_metadata,
    build_tiers,
    list_block_reads,
    sort_blocks_by_ref_count,
)
from padless.engines.local.prefill import PrefillAttention, PrefillChunk, split_into_passes
from padless.engines.local.recurrent_state import (
    StateCache,
    StateManager,
    StepRecurrence,
    bytes_per_slot,
    prefill_recurrence,
    split_state_slots,
)
from padless.engines.local.reordered_weights import ReorderedWeights
from padless.engines.local.scheduler import Scheduler
from padless.kernels.attention import AttentionLayer, AttentionOptions
from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.recurrences import Recurrence, RecurrenceFn, RecurrenceInputs, RecurrentLayer
from padless.layout.inputs import upload
from padless.model.heads import Policy
from padless.parallel.device import value_for_device

MAX_ROWS = 1024  # bounds the [rows, vocabulary] logits
MAX_FLASH_BLOCKS = 2**15  # FlashAttention's launch grid holds 65,535 segments
MERGED_TOKENS = 512  # a prefill this short costs little more than a read of the weights, so it joins a step
GPU_BURST = 16  # decode steps between two syncs with the host
BLOCK_SIZES = {"cpu": 64, "cuda": 16}  # for the matmul backend, which reads unfilled slots too
FLASH_BLOCK_SIZE = 256  # FlashAttention reads only what is filled, and is faster on long segments


def default_block_size(device: torch.device, flash: bool) -> int:
    return FLASH_BLOCK_SIZE if flash else value_for_device(BLOCK_SIZES, device)


class PrefillPass(NamedTuple):
    """One forward pass of prefill: the functions that run its attention layers and any recurrent layers."""

    attention: PrefillAttention
    recurrence: RecurrenceFn | None


class FastDecoder:
    """Computes next-token logits with continuous batching, a paged KV cache and prefix caching.

    `budget` is the bytes for the KV cache and the recurrent states. With `flash`, attention runs on
    FlashAttention. With `capture`, decode steps run as CUDA graphs, on padded shapes that seldom change.
    """

    def __init__(
        self,
        policy: Policy,
        workload: Workload,
        budget: float,
        attention_layers: list[AttentionLayer],
        recurrent_layers: Mapping[StateKey, RecurrentLayer],
        flash: bool = False,
        capture: CaptureFn | None = None,
        block_size: int | None = None,
    ) -> None:
        like = policy.model.get_input_embeddings().weight
        self.policy, self.workload, self._device, self._flash = policy, workload, like.device, flash
        self._max_rows = min(workload.max_requests, MAX_ROWS)
        self._burst = 1 if like.is_cpu else GPU_BURST
        self._block_size = block_size or default_block_size(like.device, flash)

        block_bytes = kv_elements_per_token(attention_layers) * like.itemsize * self._block_size
        blocks_per_request = -(-workload.max_length // self._block_size)
        # One extra block for each request, which starts a new block where it diverges from a shared prefix.
        useful_blocks = workload.max_requests * (blocks_per_request + 1)
        self.state_cache, self._num_snapshots = None, 0
        if slot_bytes := bytes_per_slot(recurrent_layers.values(), like.dtype):
            slots = int(max(budget / 2, budget - useful_blocks * block_bytes) / slot_bytes)
            self._max_rows, self._num_snapshots = split_state_slots(slots, self._max_rows, workload)
            self.state_cache = StateCache(recurrent_layers, self._max_rows + self._num_snapshots, like)
            budget -= self.state_cache.nbytes
        num_blocks = min(int(budget / block_bytes), useful_blocks)
        if flash:
            num_blocks = min(num_blocks, MAX_FLASH_BLOCKS)
        self._num_blocks = max(blocks_per_request, num_blocks)
        self.kv_cache = KVCache(attention_layers, self._num_blocks, self._block_size, like, heads_last=flash)
        self.nbytes = self.kv_cache.nbytes + (self.state_cache.nbytes if self.state_cache else 0)
        self._spare_bytes = budget - self.kv_cache.nbytes
        self.graphs = None
        if capture:
            hybrid = bool(recurrent_layers)
            self.graphs = CudaGraphRunner(capture, self._max_rows, self._num_blocks, self._block_size, hybrid)

        # `schedule` sets these for the decode steps that follow it.
        self._shape, self._chunks = DecodeShape(0, 0), list[PrefillChunk]()
        self._metadata = self._positions = self._active = self._stop_tokens = torch.empty(0)
        self._stop_ids = frozenset[int]()
        self.reset()

    def reset(self) -> None:
        """Forget all cached prefixes, but keep the caches' memory and the CUDA graphs that read it."""
        state_manager = None
        if self.state_cache:
            state_manager = StateManager(self._max_rows, self._num_snapshots, self.workload.multi_turn)
        block_manager = BlockManager(self._num_blocks, self._block_size)
        self.scheduler = Scheduler(block_manager, self._max_rows, self._burst, state_manager)
        self._reordered_weights = ReorderedWeights(self.policy, self._spare_bytes)

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        block_manager, state_manager = self.scheduler.block_manager, self.scheduler.state_manager
        num_used = len(block_manager.blocks)
        self._chunks, steps = self.scheduler.schedule(waiting)
        self.kv_cache.clear(num_used, len(block_manager.blocks))
        if self.state_cache and state_manager:
            for source, target in state_manager.take_copies():
                self.state_cache.copy(source, target)
            self._stop_ids, self._stop_tokens = stop_ids, upload(list(stop_ids), self._device)
        rows = self.scheduler.rows
        block_tables = list(rows.values())
        if self._flash:
            reads = list_block_reads(block_tables, self._block_size, split_blocks=True)
            self._shape = self._flash_shape(reads.min_shape)
        else:
            self._shape = self._arrange_tiers(block_tables)
            reads = list_block_reads(block_tables, self._block_size, split_blocks=False)
        self._metadata = upload(build_attention_metadata(reads, self._shape, self._block_size), self._device)
        self._positions = upload([table.length for table in block_tables], self._device)
        return list(rows), steps

    def logits(self, tokens: Tensor, step: int) -> Tensor:
        if step == 0:
            self._active = torch.ones_like(tokens)
        elif self.state_cache:  # a row that ends in the middle of a burst keeps its state for the next turn
            self._active = self._active * (tokens[:, None] != self._stop_tokens).all(1)
        sources = torch.arange(len(tokens), device=self._device)
        row_inputs = torch.stack([self._active, sources, tokens, self._positions + step])  # [4, rows]
        if padding := self._shape.rows - len(tokens):
            row_inputs = torch.cat([row_inputs, row_inputs[:, :1].expand(-1, padding)], dim=1)
        inputs = torch.cat([row_inputs.flatten(), self._metadata])  # one tensor, so a replay needs one copy
        if merged := self._prefill():
            return self._decode(self._shape, inputs, merged)[: len(tokens)]
        if self.graphs:
            return self.graphs.replay(self._shape, partial(self._decode, self._shape), inputs)[: len(tokens)]
        with self._reordered_weights.applied():
            return self._decode(self._shape, inputs)

    def update(self, finished: list[Request]) -> None:
        self.scheduler.update(finished, self._stop_ids)

    def _flash_shape(self, min_shape: DecodeShape) -> DecodeShape:
        shape = self.graphs.pad_for_flash(min_shape) if self.graphs else min_shape
        # An upper bound on FlashAttention's varlen sequences: one for each block, one more for each request
        # (it may split a shared block in two), and one more for every SEGMENT_ROWS readers of a block.
        max_segments = self._num_blocks + shape.rows + shape.pairs // SEGMENT_ROWS
        return shape._replace(segments=min(shape.pairs, max_segments))

    def _arrange_tiers(self, block_tables: list[BlockTable]) -> DecodeShape:
        """Reorder the KV cache for matmul attention, and return the decode step's shape.

        Blocks that a similar number of requests read become adjacent, so that one batched matmul covers them.
        Most blocks are already in place from the previous step.
        """
        blocks = sort_blocks_by_ref_count(block_tables)
        readers = np.array([block.ref_count for block in blocks])
        width = max(len(table.blocks) for table in block_tables)
        shape = DecodeShape(len(block_tables), width, build_tiers(readers))
        if self.graphs:
            shape = self.graphs.pad_for_matmul(shape, readers, sum(len(block.tokens) for block in blocks))
        for indices in shape.tier_ranges:
            swaps = self.scheduler.block_manager.move_blocks(blocks[indices.start : indices.stop], indices)
            self.kv_cache.swap(swaps)
        return shape

    def _prefill(self) -> PrefillPass | None:
        """Prefill the newly admitted prompts, in one or more forward passes.

        If the last pass is short, it is not run but returned, to be batched with the next decode step.
        """
        passes, self._chunks = list(split_into_passes(self._chunks, self._device)), []
        for chunks in passes:
            if self.state_cache and not any(chunk.tokens for chunk in chunks):
                for chunk in chunks:
                    for target in chunk.targets:
                        self.state_cache.copy(chunk.source, target)
                continue
            attention = PrefillAttention(chunks, self._block_size, self._device, self.policy.attention)
            recur = prefill_recurrence(chunks, self.state_cache, self._device) if self.state_cache else None
            if chunks is passes[-1] and len(attention.tokens) <= MERGED_TOKENS:
                return PrefillPass(attention, recur)
            self._run_prefill_pass(attention, recur)
        return None

    def _run_prefill_pass(self, prefill: PrefillAttention, recur: RecurrenceFn | None) -> None:
        layers = iter(self.kv_cache.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            prefill.slot_mapping.write(layer, key, value)
            return prefill(query, key, value, layer, options)

        tokens, positions = prefill.tokens[None], prefill.positions[None]
        kwargs = self.policy.custom_attention_kwargs(tokens, positions, attend, recur)
        self.policy.hidden_states(kwargs, prefill.tokens[:0])  # no output is wanted

    def _decode(self, shape: DecodeShape, inputs: Tensor, merged: PrefillPass | None = None) -> Tensor:
        """Run one decode step, and return its logits, `[rows, vocabulary]`.

        `merged` is a short prefill to run in the same forward pass. Its tokens follow the decode tokens.
        """
        rows, layers = shape.rows, iter(self.kv_cache.layers)
        active, sources, tokens, positions = inputs[: 4 * rows].view(4, rows)
        paged = PagedAttention(shape, inputs[4 * rows :], positions)
        prefill = merged.attention if merged else None
        recur: RecurrenceFn | None = None
        if self.state_cache:
            freezes_rows = self.graphs or (self._burst > 1 and self.workload.multi_turn)
            recur = StepRecurrence(
                self.state_cache, sources if self.graphs else None, active > 0 if freezes_rows else None
            )
            if merged and merged.recurrence:
                recur = partial(_prefill_and_step, merged.recurrence, recur, rows)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            if not prefill:
                paged.slot_mapping.write(layer, key, value)
                return paged(query, layer, options)
            new = query[:, :, rows:], key[:, :, rows:], value[:, :, rows:]
            prefill.slot_mapping.write(layer, *new[1:])
            paged.slot_mapping.write(layer, key[:, :, :rows], value[:, :, :rows])
            decoded = paged(query[:, :, :rows], layer, options)
            return torch.cat([decoded, prefill(*new, layer, options)], dim=1)

        if prefill:
            tokens, positions = torch.cat([tokens, prefill.tokens]), torch.cat([positions, prefill.positions])
        kwargs = self.policy.custom_attention_kwargs(tokens[None], positions[None], attend, recur)
        return self.policy.logits(kwargs, torch.arange(rows, device=self._device))


def _prefill_and_step(
    prefill: RecurrenceFn,
    step: RecurrenceFn,
    rows: int,
    state_key: StateKey,
    recurrence: Recurrence,
    inputs: RecurrenceInputs,
) -> Tensor:
    """Run a recurrent layer on a packed input: `rows` decode tokens, followed by prompt tokens to prefill."""
    # The prefill runs first, since it computes the states that new requests start decoding from.
    prefilled = prefill(state_key, recurrence, tuple(x[:, rows:] for x in inputs))
    return torch.cat([step(state_key, recurrence, tuple(x[:, :rows] for x in inputs)), prefilled], dim=1)
