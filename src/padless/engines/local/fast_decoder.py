"""`FastDecoder`, which samples tokens with continuous batching and prefix caching."""

from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.engines.interface import Request, Workload
from padless.engines.local.attention_metadata import (
    AttentionShape,
    IntArray,
    LayerGroup,
    build_attention_metadata,
    build_tiers,
    list_block_reads,
    sort_blocks_by_ref_count,
)
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.cuda_graphs import CaptureFn, CudaGraphRunner, StepSpec
from padless.engines.local.images import PromptImages, TokenSpan
from padless.engines.local.kv_cache import FLASH_PAGE, KVCache, kv_elements_per_token
from padless.engines.local.paged_attention import PagedAttention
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
from padless.engines.local.sampling import Sampler
from padless.engines.local.scheduler import Scheduler
from padless.kernels.attention import AttentionFn, AttentionLayer, AttentionOptions
from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.recurrences import Recurrence, RecurrenceFn, RecurrenceInputs, RecurrentLayer
from padless.layout.inputs import upload
from padless.model.heads import Policy
from padless.model.limits import bidirectional_layers
from padless.parallel.device import value_for_device

MAX_ROWS = 1024  # bounds the [rows, vocabulary] logits
MAX_FLASH_BLOCKS = 2**15  # each needs a segment, and FlashAttention's launch grid holds 65,535
MERGED_TOKENS = 512  # a prefill this short costs little more than a read of the weights, so it joins a step
GRAPH_BYTES_PER_LOGIT = 12  # an estimate of the memory that CUDA graphs hold for intermediate tensors
GPU_BURST = 16  # decode steps between two syncs with the host
BLOCK_SIZES = {"cpu": 64, "cuda": 16}  # for the matmul backend, which reads unfilled slots too


def default_block_size(device: torch.device, flash: bool) -> int:
    # FlashAttention reads only what is filled, and is faster on long segments.
    return FLASH_PAGE if flash else value_for_device(BLOCK_SIZES, device)


class PrefillPass(NamedTuple):
    """One forward pass of prefill: the functions that run its attention layers and any recurrent layers."""

    attention: PrefillAttention
    recurrence: RecurrenceFn | None
    chunks: list[PrefillChunk]


class FastDecoder:
    """Samples tokens with continuous batching, a paged KV cache and prefix caching.

    `budget` is the bytes for the KV cache and the recurrent states. With `flash`, attention runs on
    FlashAttention in the layers that it supports, and with `split_kv` on its split-KV kernel. With `capture`,
    decode steps run as CUDA graphs, on padded shapes that seldom change. With `compiled`, they run through
    the policy's `Compiler`. Prompts with images need `images`.
    """

    def __init__(
        self,
        policy: Policy,
        workload: Workload,
        budget: float,
        attention_layers: list[AttentionLayer],
        recurrent_layers: Mapping[StateKey, RecurrentLayer],
        flash: bool = False,
        split_kv: bool = False,
        capture: CaptureFn | None = None,
        compiled: bool = False,
        block_size: int | None = None,
        images: PromptImages | None = None,
    ) -> None:
        like = policy.model.get_input_embeddings().weight
        self.policy, self.workload, self._device = policy, workload, like.device
        self._images, self._bidirectional = images, bidirectional_layers(policy.model.config)
        self._compiler, self._split_kv = policy.compiler if compiled else None, split_kv
        self._layer_groups = [LayerGroup.for_layer(x, flash, workload.max_length) for x in attention_layers]
        self._groups = list(dict.fromkeys(self._layer_groups)) or [LayerGroup(flash)]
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
        on_flash = [group.flash for group in self._layer_groups]
        self.kv_cache = KVCache(attention_layers, self._num_blocks, self._block_size, like, on_flash)
        self.nbytes = self.kv_cache.nbytes + (self.state_cache.nbytes if self.state_cache else 0)
        self._spare_bytes = budget - self.kv_cache.nbytes
        self.graphs, self.graph_bytes = None, GRAPH_BYTES_PER_LOGIT * self._max_rows * len(like)
        if capture:
            hybrid = bool(recurrent_layers)
            self.graphs = CudaGraphRunner(capture, self._max_rows, self._num_blocks, self._block_size, hybrid)

        # `schedule` sets these for the decode steps that follow it.
        self._spec, self._chunks = StepSpec((), Sampler()), list[PrefillChunk]()
        self._inputs = self._stop_tokens = torch.empty(0)
        self._input_sizes: list[int] = []
        self._stop_ids, self._has_images = frozenset[int](), False
        self.reset()

    def reset(self) -> None:
        """Forget all cached prefixes, but keep the caches' memory and the CUDA graphs that read it."""
        state_manager = None
        if self.state_cache:
            state_manager = StateManager(self._max_rows, self._num_snapshots, self.workload.multi_turn)
        block_manager = BlockManager(self._num_blocks, self._block_size)
        self.scheduler = Scheduler(
            block_manager, self._max_rows, self._burst, state_manager, bool(self._bidirectional)
        )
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
        requests, block_tables = list(rows), list(rows.values())
        shapes, metadata = zip(*self._plan_attention(block_tables, steps))
        sampler, settings = Sampler.for_requests(requests)
        self._spec = StepSpec(shapes, sampler)

        # One tensor holds all inputs, so that a CUDA graph's replay needs one copy. It starts with a table of
        # `[5 + settings, rows]`, in which a padding row repeats the first request.
        sources = np.pad(np.arange(len(requests)), (0, self._spec.rows - len(requests)))
        positions = rotary_positions = np.array([table.length for table in block_tables])[sources]
        self._has_images = any(request.has_images for request in requests)
        if self._has_images:
            assert self._images, "a prompt has images, but the decoder has nothing that encodes them"
            rotary_positions = (
                positions + np.array(list(map(self._images.position_offset, requests)))[sources]
            )
        active, tokens = np.ones_like(sources), np.zeros_like(sources)
        by_row = np.stack([active, sources, tokens, rotary_positions, positions, *settings[:, sources]])
        self._input_sizes = [by_row.size, *map(len, metadata)]
        self._inputs = upload(np.concatenate([by_row.flatten(), *metadata]), self._device)
        return requests, steps

    def step(self, tokens: Tensor, step: int, with_logits: bool = False) -> Tensor:
        spec = self._spec._replace(with_logits=with_logits)
        by_row = self._inputs[: self._input_sizes[0]].view(-1, spec.rows)
        active, sources, row_tokens, *_ = by_row
        torch.index_select(tokens, 0, sources, out=row_tokens)
        if step > 0:
            by_row[3:6] += 1  # the rotary positions, and those in the sequences and in their completions
            if self.state_cache:  # a row that ends in the middle of a burst keeps its state for the next turn
                active *= (row_tokens[:, None] != self._stop_tokens).all(1)
        merged = self._prefill()
        spans = self._spans_with_images(merged) if self._has_images and not step else None
        if merged or spans:
            return self._decode(spec, self._inputs, merged, spans)[: len(tokens)]
        if self.graphs:
            return self.graphs.replay(spec, partial(self._decode, spec), self._inputs)[: len(tokens)]
        with nullcontext() if self._compiler else self._reordered_weights.applied():
            return self._decode(spec, self._inputs)

    def update(self, finished: list[Request]) -> None:
        self.scheduler.update(finished, self._stop_ids)

    def _plan_attention(
        self, block_tables: list[BlockTable], steps: int
    ) -> list[tuple[AttentionShape, IntArray]]:
        """Return each layer group's shape and index tables for the next `steps` decode steps."""
        shapes = {}
        if LayerGroup(flash=False) in self._groups:  # first, since this moves blocks
            number = self._groups.index(LayerGroup(flash=False))
            shapes[number] = self._arrange_tiers(number, block_tables)
        list_reads = cache(partial(list_block_reads, block_tables, self._block_size))
        plans = []
        for number, (flash, window) in enumerate(self._groups):
            reads = list_reads(split_blocks=flash)
            if window:
                reads = reads.within_window(window, np.array([t.length for t in block_tables]), steps)
            if flash:
                shape = reads.flash_shape
                shapes[number] = self.graphs.pad_for_flash(number, shape) if self.graphs else shape
            plans.append((shapes[number], build_attention_metadata(reads, shapes[number], self._block_size)))
        return plans

    def _arrange_tiers(self, group: int, block_tables: list[BlockTable]) -> AttentionShape:
        """Reorder the KV cache for matmul attention, and return the shape of layer group number `group`.

        Blocks that a similar number of requests read become adjacent, so that one batched matmul covers them.
        Most blocks are already in place from the previous step.
        """
        blocks = sort_blocks_by_ref_count(block_tables)
        readers = np.array([block.ref_count for block in blocks])
        width = max(len(table.blocks) for table in block_tables)
        shape = AttentionShape.for_matmuls(len(block_tables), width, build_tiers(readers))
        if self.graphs:
            filled = sum(len(block.tokens) for block in blocks)
            shape = self.graphs.pad_for_matmul(group, shape, readers, filled)
        for indices in shape.tier_ranges:
            swaps = self.scheduler.block_manager.move_blocks(blocks[indices.start : indices.stop], indices)
            self.kv_cache.swap(swaps)
        return shape

    def _prefill(self) -> PrefillPass | None:
        """Prefill the newly admitted prompts, in one or more forward passes.

        If the last pass is short, it is not run but returned, to be batched with the next decode step.
        """
        passes = list(split_into_passes(self._chunks, self._device, whole_images=bool(self._bidirectional)))
        self._chunks = []
        for chunks in passes:
            if self.state_cache and not any(chunk.tokens for chunk in chunks):
                for chunk in chunks:
                    for target in chunk.targets:
                        self.state_cache.copy(chunk.source, target)
                continue
            attention = PrefillAttention(
                chunks, self._block_size, self._device, self.policy.attention, self._bidirectional
            )
            recur = prefill_recurrence(chunks, self.state_cache, self._device) if self.state_cache else None
            if chunks is passes[-1] and len(attention.tokens) <= MERGED_TOKENS:
                return PrefillPass(attention, recur, chunks)
            self._run_prefill_pass(attention, recur, chunks)
        return None

    def _run_prefill_pass(
        self, prefill: PrefillAttention, recur: RecurrenceFn | None, chunks: list[PrefillChunk]
    ) -> None:
        layers = iter(self.kv_cache.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            prefill.slot_mapping.write(layer, key, value)
            return prefill(query, key, value, layer, options)

        spans = self._prefill_spans(chunks) if self._has_images else None
        kwargs = self._model_kwargs(prefill.tokens, prefill.positions, attend, recur, spans)
        with self._compiled_blocks(len(prefill.tokens)):
            self.policy.hidden_states(kwargs, prefill.tokens[:0])  # no output is wanted

    def _decode(
        self,
        spec: StepSpec,
        inputs: Tensor,
        merged: PrefillPass | None = None,
        spans: list[TokenSpan] | None = None,
    ) -> Tensor:
        """Run the model on one token of each row, and sample the next. Return what `Decoder.step` does.

        `merged` is a short prefill to run in the same forward pass. Its tokens follow the decode tokens.
        `spans` says which requests the pass's tokens belong to, if some of them may be an image's.
        """
        rows, layers = spec.rows, zip(self.kv_cache.layers, self._layer_groups)
        by_row, *metadata = inputs.split(self._input_sizes)
        (active, sources, tokens, rotary, positions), settings = by_row.view(-1, rows).tensor_split([5])
        by_group = {
            group: PagedAttention(shape, tables, positions, self._compiler, self._split_kv)
            for group, shape, tables in zip(self._groups, spec.shapes, metadata)
        }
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
            layer, group = next(layers)
            paged = by_group[group]
            if not prefill:
                paged.slot_mapping.write(layer, key, value)
                return paged(query, layer, options)
            new = query[:, :, rows:], key[:, :, rows:], value[:, :, rows:]
            prefill.slot_mapping.write(layer, *new[1:])
            paged.slot_mapping.write(layer, key[:, :, :rows], value[:, :, :rows])
            decoded = paged(query[:, :, :rows], layer, options)
            return torch.cat([decoded, prefill(*new, layer, options)], dim=1)

        if prefill:
            tokens, rotary = torch.cat([tokens, prefill.tokens]), torch.cat([rotary, prefill.positions])
        kwargs = self._model_kwargs(tokens, rotary, attend, recur, spans)
        with self._compiled_blocks(len(tokens)):
            raw_logits, head = self.policy.raw_logits(kwargs, torch.arange(rows, device=self._device))
        sampled = spec.sampler(raw_logits, head, settings, self._compiler)
        return torch.cat([sampled, head.logits(raw_logits)], dim=1) if spec.with_logits else sampled

    def _prefill_spans(self, chunks: list[PrefillChunk]) -> list[TokenSpan]:
        requests = {table: request for request, table in self.scheduler.running.items()}
        return [TokenSpan(requests[table], start, start + len(ids)) for table, start, ids, *_ in chunks]

    def _spans_with_images(self, merged: PrefillPass | None) -> list[TokenSpan] | None:
        """Return the tokens of a burst's first step, or None if it is an ordinary step on text.

        It is not if a prefill joins it, or if it feeds the last token of a prompt that ends with an image.
        """
        rows = self.scheduler.rows
        if not merged and all(request.last_token >= 0 for request in rows):
            return None
        spans = [TokenSpan(request, table.length, table.length + 1) for request, table in rows.items()]
        padding = spans[:1] * (self._spec.rows - len(spans))
        return spans + padding + self._prefill_spans(merged.chunks if merged else [])

    def _model_kwargs(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        recur: RecurrenceFn | None,
        spans: list[TokenSpan] | None,
    ) -> dict[str, Any]:
        kwargs = self.policy.custom_attention_kwargs(tokens[None], positions[None], attend, recur)
        return self._images.add_to_pass(self.policy, kwargs, spans) if self._images and spans else kwargs

    def _compiled_blocks(self, num_tokens: int) -> AbstractContextManager[None]:
        return self.policy.compiled_blocks(num_tokens) if self._compiler else nullcontext()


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
