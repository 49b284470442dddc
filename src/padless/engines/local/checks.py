"""Start-up checks that compare the local engine's fast decoding code with reference implementations.

Each check raises `Unsupported` with the reason, and the run then falls back to a slower path.
"""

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

from padless.engines.interface import Request, SamplingFilter, Workload
from padless.engines.local.attention_metadata import (
    AttentionShape,
    LayerGroup,
    build_attention_metadata,
    build_tiers,
    list_block_reads,
    sort_blocks_by_ref_count,
)
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.cuda_graphs import StepFn, capture_graph
from padless.engines.local.decoder import PADDED, Decoder
from padless.engines.local.fast_decoder import default_block_size
from padless.engines.local.images import PromptImages
from padless.engines.local.kv_cache import KVCache
from padless.engines.local.paged_attention import PagedAttention
from padless.engines.local.recurrent_state import StateCache, StepRecurrence
from padless.engines.local.sampling import PLAIN_HEAD, Sampler
from padless.kernels.attention import AttentionLayer, Unsupported
from padless.kernels.kernel_checks import (
    TOLERANCE,
    probe_layers,
    probe_sinks,
    random_tensors,
    reference_attention,
    require_close,
)
from padless.kernels.recurrent.checks import distinct_layers, probe_case
from padless.kernels.recurrent.interception import PLAIN_TORCH
from padless.kernels.recurrent.recurrences import RecurrentLayer, to_plain_torch
from padless.layout.inputs import Layout, upload
from padless.model.blocks import experts_kernel
from padless.model.heads import Policy
from padless.model.self_check import IMAGE_TOLERANCE, Probe

# Test sequences for paged attention, as (tokens shared with the first sequence, tokens of its own).
PROBE_ROWS = [(0, 531), (531, 0), (300, 290), (0, 7), (5, 1060)]
# The value of the first dimension of every test query and key. It gives attention scores in the thousands, as
# Qwen2's biases do, which reveals a kernel that keeps its scores in bf16.
LARGE_FEATURE = 64.0
# The first batch of the compiled decode step: its requests, and the bytes for their caches.
FIRST_ROWS, FIRST_BUDGET = {"cpu": 16, "cuda": 256}, 2**28


def check_decoder(probe: Probe, make: Callable[..., Decoder]) -> None:
    """Check that decoding token by token gives the same logits as one full forward pass.

    `probe` has a few short test sequences and their expected logits. `make` builds the `Decoder` to check.
    If the run's data has images, the check covers those too.
    """
    for logits, sequences, positions in _decode_probe(probe, probe.policy, make):
        if not probe.agrees(logits, probe.logits[sequences, positions]):
            raise Unsupported("its decoded logits differ from those of a full forward pass")
    if probe.requires_images:
        check_image_decoding(probe, make)


def check_image_decoding(probe: Probe, make: Callable[..., Decoder]) -> None:
    """Check that decoding after prompts with images gives the logits of transformers' multimodal model."""
    assert probe.images
    batch = probe.images.batch
    images = PromptImages(
        probe.images.features, Layout(PADDED, three_axis_positions=probe.images.three_axis_positions)
    )
    decoder = make(probe.policy, Workload(len(batch), batch.longest, multi_turn=False), 2**40, images=images)
    responses = [sequence.response.tolist() for sequence in batch.sequences]
    requests = [
        Request(sequence.tokens[: sequence.prompt_length], number, len(responses[number]), temperature=1.0)
        for number, sequence in enumerate(batch.sequences)
    ]
    waiting = deque(requests)
    while any(len(request.ids) < request.max_new_tokens for request in requests):
        rows, steps = decoder.schedule(waiting, frozenset())
        for step in range(steps):
            tokens = upload([row.last_token for row in rows], probe.device)
            logits = decoder.step(tokens, step, with_logits=True)[:, 3:].float()
            expected = torch.stack([probe.images.logits[row.seed, len(row.ids)] for row in rows])
            if not probe.agrees(logits, expected, IMAGE_TOLERANCE):
                raise Unsupported(
                    "its decoded logits after an image differ from those of transformers' own code"
                )
            for row in rows:
                row.ids.append(responses[row.seed][len(row.ids)])
        decoder.update([row for row in rows if len(row.ids) == row.max_new_tokens])


def check_decode_attention(
    flash: bool,
    layers: Iterable[AttentionLayer],
    device: torch.device,
    dtype: torch.dtype,
    split_kv: bool = False,
) -> float:
    """Compare paged attention with reference attention, on random inputs for each kind of layer.

    Return the largest error, or raise `Unsupported` if it is too large.
    """
    block_size, errors = default_block_size(device, flash), []
    block_manager, block_tables = _scattered_block_tables(block_size)
    rows, blocks = len(block_tables), sort_blocks_by_ref_count(block_tables)
    tiers = build_tiers(np.array([block.ref_count for block in blocks]))
    matmul_shape = AttentionShape.for_matmuls(rows, max(len(table.blocks) for table in block_tables), tiers)
    lengths = np.array([block_table.length for block_table in block_tables])

    for layer in probe_layers(layers):
        group = LayerGroup.for_layer(layer, flash, max_length=2**31)
        if not group.flash:
            for indices in matmul_shape.tier_ranges:
                block_manager.move_blocks(blocks[indices.start : indices.stop], indices)
        reads = list_block_reads(block_tables, block_size, split_blocks=group.flash)
        if group.window:
            reads = reads.within_window(group.window, lengths, steps=1)
        shape = reads.flash_shape if group.flash else matmul_shape
        metadata = upload(build_attention_metadata(reads, shape, block_size), device)
        like = torch.empty(0, device=device, dtype=dtype)
        (cache,) = KVCache([layer], len(blocks), block_size, like, [group.flash]).layers
        # The whole cache is filled with random values, so reading an unfilled slot gives a wrong result.
        query_shape = 1, layer.query_heads, rows, layer.key_dim
        query, keys, values = random_tensors(query_shape, cache.keys.shape, cache.values.shape)
        sinks = probe_sinks(layer).to(dtype) if layer.has_sinks else None
        options = layer.options._replace(sinks=None if sinks is None else sinks.float())
        if not (options.softcap or layer.has_sinks):
            query[..., 0] = keys[..., 0] = LARGE_FEATURE
        query, keys, values = (states.to(dtype).float() for states in (query, keys, values))

        expected, new = [], []
        for row, block_table in enumerate(block_tables):
            spans = list(block_table.spans(block_table.length + 1))
            key, value = (torch.cat([x[p.index, :, :count] for p, count in spans], 1) for x in (keys, values))
            expected.append(reference_attention(query[0, :, row, None], key, value, options))
            new.append((key[None, :, -1:], value[None, :, -1:]))
            last, count = spans[-1]
            # Erase the newest token's key and value, to check that the decode step writes them.
            keys[last.index, :, count - 1] = values[last.index, :, count - 1] = 0
        cache.keys.copy_(keys)
        cache.values.copy_(values)
        attend = PagedAttention(shape, metadata, upload(lengths, device), split_kv=split_kv)
        new_keys, new_values = (torch.cat(states, dim=2).to(device, dtype) for states in zip(*new))
        attend.slot_mapping.write(cache, new_keys, new_values)
        options = options._replace(sinks=None if sinks is None else sinks.to(device))
        actual = attend(query.to(device, dtype), cache, options)[0]
        errors.append(require_close("output", actual, torch.stack(expected)[:, :, 0], dtype))
    return max(errors)


def _scattered_block_tables(block_size: int) -> tuple[BlockManager, list[BlockTable]]:
    """Return block tables for the test sequences in `PROBE_ROWS`, on shuffled and partly filled blocks."""
    block_manager, block_tables = BlockManager(2**20, block_size), []
    for row, (shared, unshared) in enumerate(PROBE_ROWS):
        ids = [0] * shared + [row] * unshared
        block_table = block_manager.match_prefix(ids)
        block_tables.append(block_table)
        block_manager.acquire(block_table)
        block_manager.allocate(block_table, len(ids) + block_size + 1)
        block_manager.append(block_table, ids[block_table.length :])
    random.Random(0).shuffle(block_manager.blocks)
    for index, block in enumerate(block_manager.blocks):
        block.index = index
    return block_manager, block_tables


def check_cuda_graphs(probe: Probe, policy: Policy, make: Callable[..., Decoder]) -> None:
    """Check that decoding under CUDA graphs gives the same logits as running the same steps eagerly."""
    if experts_kernel(policy.model) in ("auto", "batched_mm"):
        # Such a model would pass this small test, but copy gigabytes of experts in each step of a rollout.
        raise Unsupported("its experts have a kernel without host syncs only in bf16, on Hopper or Blackwell")
    replayed = _decode_probe(probe, policy, partial(make, capture=capture_without_syncs), filters=True)
    stepped = _decode_probe(probe, policy, partial(make, capture=lambda step, *_: step), filters=True)
    for (actual, *_), (expected, *_) in zip(replayed, stepped, strict=True):
        if not (actual - expected).norm() <= 0.01 * expected.norm():
            raise Unsupported("a CUDA graph's replay differs from the same decode step run eagerly")


def capture_without_syncs(step: StepFn, inputs: Tensor, pool: Any) -> StepFn:
    """Capture a CUDA graph as `capture_graph` does, but first raise if `step` syncs with the host."""
    step(inputs)  # a first call may sync while it sets things up
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")  # safely finds syncs that would break a capture
    try:
        step(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return capture_graph(step, inputs, pool)


def check_compiled_decoder(
    probe: Probe, policy: Policy, make: Callable[..., Decoder], dtype: torch.dtype
) -> None:
    """Check that compiled decode steps give the logits of eager ones, and sample the same tokens."""
    # Inductor tunes a kernel for the size that it sees first, so start with a batch of a realistic size.
    prompt, rows = probe.ids[0].cpu().numpy().astype(np.int64), FIRST_ROWS[probe.device.type]
    decoder = make(policy, Workload(rows, len(prompt) + 1, multi_turn=False), FIRST_BUDGET, compiled=True)
    requests, _ = decoder.schedule(deque(Request(prompt, seed, 1, 1.0) for seed in range(rows)), frozenset())
    decoder.step(probe.ids[0, -1].expand(len(requests)), 0)
    del decoder

    actual, expected = (
        torch.cat([logits for logits, *_ in _decode_probe(probe, policy, partial(make, compiled=compiled))])
        for compiled in (True, False)
    )
    # The median, since rounding sends a few tokens of a mixture of experts to other experts.
    error = ((actual - expected).norm(dim=1) / expected.std(1) / expected.shape[1] ** 0.5).median()
    if not error <= TOLERANCE[dtype]:
        raise Unsupported(f"its logits differ from eager mode's by {error:.1%}")


def _decode_probe(
    probe: Probe, policy: Policy, make: Callable[..., Decoder], filters: bool = False
) -> Iterator[tuple[Tensor, list[int], list[int]]]:
    """Feed the test sequences in `probe` through a `Decoder` token by token, whatever it samples.

    Yield each step's logits, and for each row of them the index of its sequence and its token position. Raise
    if the decoder samples other tokens from those logits than eager code does. With `filters`, one of the
    requests samples with top-k and top-p.
    """
    ids = probe.ids.cpu().numpy().astype(np.int64)

    def request(sequence: int, prompt: int, new: int) -> Request:
        return Request(ids[sequence, :prompt], sequence, new, temperature=(1.0, 0.0, 0.7)[sequence])

    # Each request is (test sequence, prompt length, new tokens). Sequences 0 and 1 share their first six
    # tokens, so two prompts are identical, and two others diverge after a common prefix.
    waiting = deque(request(*lengths) for lengths in [(2, 3, 6), (0, 6, 5), (1, 6, 3), (0, 9, 3), (1, 9, 3)])
    # The first request samples a stop token early, on a GPU between two host syncs. It is then continued by a
    # new request, as in a second chat turn.
    first, stop_ids = waiting[0], frozenset([int(ids[2, 4])])
    if filters:
        first.sampling_filter = SamplingFilter(top_k=20, top_p=0.9)
    decoder, unfinished = make(policy, Workload(5, 12), 2**40), 6
    while unfinished:
        rows, steps = decoder.schedule(waiting, stop_ids)
        sequences, starts = [row.seed for row in rows], [len(row.prompt) + len(row.ids) - 1 for row in rows]
        for step in range(steps):
            positions = [start + step for start in starts]
            result = decoder.step(probe.ids[sequences, positions], step, with_logits=True)
            sampled, logits = result[:, :3], result[:, 3:].float()
            live = [number for number, row in enumerate(rows) if not row.ended]
            if live:
                _check_sampled(sampled[live], logits[live], [rows[number] for number in live])
                yield logits[live], [sequences[n] for n in live], [positions[n] for n in live]
            for number in live:
                token = int(ids[sequences[number], positions[number] + 1])
                rows[number].ids.append(token)
                rows[number].ended = token in stop_ids
        finished = [row for row in rows if row.ended or len(row.ids) == row.max_new_tokens]
        decoder.update(finished)
        unfinished -= len(finished)
        if first in finished:
            waiting.append(request(2, 8, 2))


def _check_sampled(sampled: Tensor, logits: Tensor, requests: list[Request]) -> None:
    """Check a decode step's `[requests, 3]` tokens, log-probs and entropies against eager sampling."""
    sampler, settings = Sampler.for_requests(requests)
    expected = sampler(logits, PLAIN_HEAD, upload(settings, logits.device))
    if not torch.allclose(sampled, expected, rtol=0, atol=1e-2, equal_nan=True):
        raise Unsupported("it samples other tokens than eager code does from the same logits")


def check_decode_recurrences(
    kernels: str | None, layers: Iterable[RecurrentLayer], device: torch.device, dtype: torch.dtype
) -> None:
    """Check one decode step of each kind of recurrent layer (convolution or scan), in `dtype`.

    The step runs on two sequences. The first must match the reference implementation. The second is marked as
    finished, so its recurrent state must not change.
    """
    for layer in distinct_layers(layers):
        inputs, weights, reference = probe_case(layer, 1, dtype)
        original: Any = layer.recurrence
        recurrence = replace(original, **{name: w.to(device) for name, w in weights.items()})
        if kernels == PLAIN_TORCH:
            recurrence = to_plain_torch(recurrence)
        shape, like = recurrence.state_shape(inputs), torch.empty(0, device=device, dtype=dtype)
        states = StateCache({0: layer._replace(state_shape=shape)}, 2, like)
        before = random_tensors((3, 2, *shape))[0][2].to(layer.state_dtype(dtype))
        states.layers[0].copy_(before)

        step = StepRecurrence(states, None, torch.tensor([True, False], device=device))
        output = step(0, recurrence, tuple(x.transpose(0, 1).to(device) for x in inputs))
        in_fp32 = replace(original, **{name: w.float() for name, w in weights.items()})
        expected = reference(in_fp32, before[:1].float(), *(x[:1, 0].float() for x in inputs))
        require_close("recurrent output", output[0, :1], expected[0], dtype)
        require_close("recurrent state", states.layers[0][:1], expected[1], dtype)
        if not torch.equal(states.layers[0][1].cpu(), before[1]):
            raise Unsupported("a decode step changes the recurrent state of a request that has finished")
