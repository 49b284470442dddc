"""The start-up checks of a decoder, its attention and its graphs."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from padless.model.attention import AttentionLayer, Unsupported
from padless.model.kernel_checks import attention_formula, noise, probe_layers, require_close
from padless.model.scorers import Policy
from padless.model.selfcheck import Probe
from padless.rollout.local.cache import DecodeAttention, Extent, Layer
from padless.rollout.local.decoder import Decoder, Row
from padless.rollout.local.graphs import Step, record

# Each row's prompt slot, its sample number, its prompt's length and its age. Slot 1 is empty.
ROWS = [(0, 0, 531, 0), (0, 2, 531, 300), (2, 0, 0, 7), (3, 1, 5, 1060)]
LARGE = 64.0  # one feature of every query and key, as Qwen2's biases give them: raw scores in the thousands


def check_decoder(probe: Probe, make: Callable[..., Decoder]) -> None:
    for logits, sequences, places in _decode(probe, probe.policy, make):
        if not probe.agrees(logits, probe.logits[sequences, places]):
            raise Unsupported("its decoded logits differ from those of a whole pass")


def check_decode_attention(
    flash: bool, layers: Iterable[AttentionLayer], device: torch.device, dtype: torch.dtype
) -> float:
    whole, errors = Extent(len(ROWS), 1100, 4, 600, 3), []
    seats, ages = torch.tensor(ROWS).T.to(device).split([3, 1])
    for shape in probe_layers(layers):
        if flash and (shape.options.window or shape.options.softcap):
            raise Unsupported("it knows no sliding window and no cap on scores")
        if flash and shape.key_dim != shape.value_dim:
            raise Unsupported("it needs keys and values of one width")
        sizes = [states.shape for states in Layer.empty(shape, whole, torch.empty(0, device="meta"))]
        query, *states = noise((len(ROWS), shape.query_heads, 1, shape.key_dim), *sizes)
        cache = Layer(*states)  # all of it is noise, so a read past what is filled shows
        if not shape.options.softcap:
            query[..., 0] = cache.prompt_keys[..., 0] = cache.keys[..., 0] = LARGE

        expected, new = [], []
        for row, (slot, _, length, age) in enumerate(ROWS):
            key, value = (
                torch.cat([prompts[slot, :, :length], own[row, :, : age + 1]], dim=1).to(dtype).float()
                for prompts, own in zip(cache[:2], cache[2:])
            )
            expected.append(attention_formula(query[row].to(dtype).float(), key, value, shape.options))
            new.append((key[:, -1:], value[:, -1:]))
            cache.keys[row, :, age] = cache.values[row, :, age] = 0  # the step has to write these
        attend = DecodeAttention([Layer(*(x.to(device, dtype) for x in cache))], seats, ages[0], whole, flash)
        query, key, value = (x.to(device, dtype) for x in (query, *map(torch.stack, zip(*new))))
        actual = attend(query, key, value, shape.options).transpose(1, 2)
        errors.append(require_close("output", actual, torch.stack(expected), dtype))
    return max(errors)


def check_graphs(probe: Probe, policy: Policy, make: Callable[..., Decoder]) -> None:
    """Each replay, with its new tokens, must equal the step that it stands for."""
    if any(type(part).__name__.endswith("Experts") for part in policy.modules()):
        # Right on a probe's three rows, and gigabytes a layer on a rollout's.
        raise Unsupported("under a capture, transformers may copy an expert's weights for each token")

    def compare(step: Step, replay: Step, state: Tensor) -> Tensor:
        actual, expected = replay(state), step(state)
        if not (actual - expected).norm() <= 0.01 * expected.norm():
            raise Unsupported("a replay differs from the step that it recorded")
        return actual

    def record_with_care(step: Step, state: Tensor) -> Step:
        step(state)  # a first call may wait for what it sets up
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")  # finds what would break a capture, and breaks nothing
        try:
            step(state)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return partial(compare, step, record(step, state))

    deque(_decode(probe, policy, partial(make, record=record_with_care)), maxlen=0)


def _decode(
    probe: Probe, policy: Policy, make: Callable[..., Decoder]
) -> Iterator[tuple[Tensor, list[int], list[int]]]:
    """Decode the probe's own tokens, and let one row finish early. Yields logits, and whose they are."""
    ids = probe.ids.cpu().numpy().astype(np.int32)
    # Sequences 0 and 1 have their first six tokens in common. A row's key here is its sequence.
    work = [Row(ids[0, :6], 0, 0, key=0), Row(ids[1, :6], 0, 1, key=1), Row(ids[2, :3], 1, 0, key=2)]
    decoder, waiting = make(policy, work, 3, 2**40), deque(work)
    while waiting:
        decoder.admit(waiting)
        for age in range(3):
            sequences = [row.key for row in decoder.rows]
            places = [len(row.prompt) - 1 + age for row in decoder.rows]
            ages = torch.full((len(places),), age, device=probe.device)
            yield decoder.logits(probe.ids[sequences, places], ages, age), sequences, places
            for row, place in zip(decoder.rows, places):
                row.ids.append(int(ids[row.key, place + 1]))
            if age == 1 and len(places) > 1:
                decoder.keep([len(places) - 1, *range(1, len(places) - 1)])
        decoder.keep([])
