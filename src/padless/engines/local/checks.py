"""The start-up checks of a decoder, its attention and its graphs."""

import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.engines.interface import Request, Workload
from padless.engines.local.attention_metadata import (
    DecodeShape,
    build_attention_metadata,
    build_tiers,
    list_block_reads,
    sort_blocks_by_ref_count,
)
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.cuda_graphs import StepFn, capture_graph
from padless.engines.local.decoder import Decoder
from padless.engines.local.fast_decoder import default_block_size
from padless.engines.local.kv_cache import KVCache
from padless.engines.local.paged_attention import PagedAttention
from padless.engines.local.recurrence import StepRecurrence
from padless.engines.local.state_cache import StateCache
from padless.kernels.attention import AttentionLayer, Unsupported
from padless.kernels.kernel_checks import (
    probe_layers,
    probe_sinks,
    random_tensors,
    reference_attention,
    require_close,
)
from padless.kernels.recurrent.checks import distinct_layers, probe_case
from padless.kernels.recurrent.interception import PLAIN_TORCH
from padless.kernels.recurrent.recurrences import RecurrentLayer, to_plain_torch
from padless.kernels.self_check import Probe
from padless.layout.inputs import upload
from padless.model.heads import Policy

# How many tokens each row takes over from the first, and how many are its own.
ROWS = [(0, 531), (531, 0), (300, 290), (0, 7), (5, 1060)]
LARGE = 64.0  # one feature of every query and key, as Qwen2's biases give them: raw scores in the thousands


def check_decoder(probe: Probe, make: Callable[..., Decoder]) -> None:
    for logits, sequences, places in _decode(probe, probe.policy, make):
        if not probe.agrees(logits, probe.logits[sequences, places]):
            raise Unsupported("its decoded logits differ from those of a whole pass")


def check_decode_attention(
    flash: bool, layers: Iterable[AttentionLayer], device: torch.device, dtype: torch.dtype
) -> float:
    page_size, errors = default_block_size(device, flash), []
    table, paths = _scattered_paths(page_size)
    rows, pages = len(paths), sort_blocks_by_ref_count(paths)
    shape = DecodeShape(rows, 0, () if flash else build_tiers(np.array([page.readers for page in pages])))
    for indices in shape.ranges:
        table.move_into(pages[indices.start : indices.stop], indices)
    reads = list_block_reads(paths, page_size, in_pieces=flash)
    shape = shape._replace(width=reads.least.width, segments=len(reads.rows) * flash)
    tables = upload(build_attention_metadata(reads, shape, page_size), device)
    positions = upload([path.length for path in paths], device)

    for layer in probe_layers(layers):
        if flash and (layer.options.window or layer.options.softcap):
            raise Unsupported("it knows no sliding window and no cap on scores")
        if flash and layer.key_dim != layer.value_dim:
            raise Unsupported("it needs keys and values of one width")
        (cache,) = KVCache(
            [layer], len(pages), page_size, torch.empty(0, device=device, dtype=dtype), flash
        ).layers
        # All of it is noise, so a read past what is filled shows.
        query, keys, values = random_tensors(
            (1, layer.query_heads, rows, layer.key_dim), *(x.shape for x in cache[:2])
        )
        sinks = probe_sinks(layer).to(dtype) if layer.has_sinks else None
        options = layer.options._replace(sinks=None if sinks is None else sinks.float())
        if not (options.softcap or layer.has_sinks):
            query[..., 0] = keys[..., 0] = LARGE
        query, keys, values = (states.to(dtype).float() for states in (query, keys, values))

        expected, new = [], []
        for row, path in enumerate(paths):
            spans = list(path.spans(path.length + 1))
            key, value = (torch.cat([x[p.index, :, :count] for p, count in spans], 1) for x in (keys, values))
            expected.append(reference_attention(query[0, :, row, None], key, value, options))
            new.append((key[None, :, -1:], value[None, :, -1:]))
            last, count = spans[-1]
            keys[last.index, :, count - 1] = values[last.index, :, count - 1] = (
                0  # the step has to write these
            )
        cache.keys.copy_(keys)
        cache.values.copy_(values)
        attend = PagedAttention(shape, tables, positions)
        attend.slots.write(cache, *(torch.cat(states, dim=2).to(device, dtype) for states in zip(*new)))
        options = options._replace(sinks=None if sinks is None else sinks.to(device))
        actual = attend(query.to(device, dtype), cache, options)[0]
        errors.append(require_close("output", actual, torch.stack(expected)[:, :, 0], dtype))
    return max(errors)


def _scattered_paths(page_size: int) -> tuple[BlockManager, list[BlockTable]]:
    """A path for each of `ROWS`, on pages in no order, with room that is not filled yet."""
    table, paths = BlockManager(2**20, page_size), []
    for row, (shared, own) in enumerate(ROWS):
        ids = [0] * shared + [row] * own
        paths.append(path := table.longest_start(ids))
        table.hold(path)
        table.reserve(path, len(ids) + page_size + 1)
        table.append(path, ids[path.length :])
    random.Random(0).shuffle(table.pages)
    for index, page in enumerate(table.pages):
        page.index = index
    return table, paths


def check_cuda_graphs(probe: Probe, policy: Policy, make: Callable[..., Decoder]) -> None:
    """Each replay, with its new tokens, must equal the step that it stands for, and leave the same states."""
    if any(type(part).__name__.endswith("Experts") for part in policy.modules()):
        # Right on a probe's three rows, and gigabytes a layer on a rollout's.
        raise Unsupported("under a capture, transformers may copy an expert's weights for each token")

    def record_with_care(step: StepFn, state: Tensor, pool: Any) -> StepFn:
        step(state)  # a first call may wait for what it sets up
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")  # finds what would break a capture, and breaks nothing
        try:
            step(state)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return capture_graph(step, state, pool)

    replayed = _decode(probe, policy, partial(make, record=record_with_care))
    stepped = _decode(probe, policy, partial(make, record=lambda step, *_: step))
    for (actual, *_), (expected, *_) in zip(replayed, stepped, strict=True):
        if not (actual - expected).norm() <= 0.01 * expected.norm():
            raise Unsupported("a replay differs from the step that it recorded")


def _decode(
    probe: Probe, policy: Policy, make: Callable[..., Decoder]
) -> Iterator[tuple[Tensor, list[int], list[int]]]:
    """Decodes the probe's own tokens. Yields logits, and the sequences and places that they are of."""
    ids = probe.ids.cpu().numpy().astype(np.int32)

    def request(sequence: int, prompt: int, new: int) -> Request:
        return Request(ids[sequence, :prompt], seed=sequence, max_new_tokens=new, temperature=1.0)

    # Sequences 0 and 1 have their first six tokens in common: here a group, and two prompts that part there.
    waiting = deque(request(*each) for each in [(2, 3, 6), (0, 6, 5), (1, 6, 3), (0, 9, 3), (1, 9, 3)])
    # The first ends early, on a GPU in the middle of a burst, and gets a second turn.
    first, stop_ids = waiting[0], frozenset([int(ids[2, 4])])
    decoder, unfinished = make(policy, Workload(5, 12), 2**40), 6
    while unfinished:
        rows, steps = decoder.schedule(waiting, stop_ids)
        sequences, starts = [row.seed for row in rows], [len(row.prompt) + len(row.ids) - 1 for row in rows]
        for step in range(steps):
            places = [start + step for start in starts]
            logits = decoder.logits(probe.ids[sequences, places], step)
            live = [number for number, row in enumerate(rows) if not row.ended]
            if live:
                yield logits[live], [sequences[n] for n in live], [places[n] for n in live]
            for number in live:
                rows[number].ids.append(token := int(ids[sequences[number], places[number] + 1]))
                rows[number].ended = token in stop_ids
        decoder.record(finished := [row for row in rows if row.ended or len(row.ids) == row.max_new_tokens])
        unfinished -= len(finished)
        if first in finished:
            waiting.append(request(2, 8, 2))


# MERGED: The start-up check of a decode step's convolutions and scans, in the precision that will run.


def check_decode_recurrences(
    kernels: str | None, layers: Iterable[RecurrentLayer], device: torch.device, dtype: torch.dtype
) -> None:
    """Of two rows, the first must follow the formula, and the second is told to keep its state."""
    for layer in distinct_layers(layers):
        inputs, weights, formula = probe_case(layer, 1, dtype)
        seen: Any = layer.recurrence
        recurrence = replace(seen, **{name: w.to(device) for name, w in weights.items()})
        if kernels == PLAIN_TORCH:
            recurrence = to_plain_torch(recurrence)
        shape, like = recurrence.state_shape(inputs), torch.empty(0, device=device, dtype=dtype)
        states = StateCache({0: layer._replace(state_shape=shape)}, 2, like)
        before = random_tensors((3, 2, *shape))[0][2].to(layer.state_dtype(dtype))
        states.layers[0].copy_(before)

        step = StepRecurrence(states, None, torch.tensor([True, False], device=device))
        output = step(0, recurrence, tuple(x.transpose(0, 1).to(device) for x in inputs))
        in_fp32 = replace(seen, **{name: w.float() for name, w in weights.items()})
        expected = formula(in_fp32, before[:1].float(), *(x[:1, 0].float() for x in inputs))
        require_close("recurrent output", output[0, :1], expected[0], dtype)
        require_close("recurrent state", states.layers[0][:1], expected[1], dtype)
        if not torch.equal(states.layers[0][1].cpu(), before[1]):
            raise Unsupported("a row that has ended does not keep its recurrent state")
