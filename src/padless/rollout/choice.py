"""Picks the fastest decoder that follows the stock model."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from padless.errors import UserError
from padless.layout.rows import Layout
from padless.model.attention import Unsupported
from padless.model.limits import counts_row_places
from padless.model.scorers import Policy
from padless.model.selfcheck import Probe, failure
from padless.rollout.decoder import Decoder, Row
from padless.rollout.fast import FastDecoder, layer_shapes
from padless.rollout.graphs import Graphs
from padless.rollout.plain import PlainDecoder


class DecoderChoice(NamedTuple):
    name: str
    make: Callable[[Policy, list[Row], int, float], Decoder]  # the work, max_new_tokens, cache bytes


def choose_decoder(probe: Probe, layout: Layout) -> DecoderChoice:
    candidates = [
        DecoderChoice("plain", partial(_plain, cached=True, padded=True)),
        DecoderChoice("plain, a prompt at a time", partial(_plain, cached=True, padded=False)),
        DecoderChoice("plain, without a cache", partial(_plain, cached=False, padded=False)),
    ]
    if not layout.pad_left or counts_row_places(probe.policy.model.config):
        del candidates[0]
    if not probe.why_not_segments:
        shapes = layer_shapes(probe.policy, probe.device)

        def fast(policy: Policy, work: list[Row], max_new_tokens: int, budget: float) -> Decoder:
            return FastDecoder(policy, shapes, work, max_new_tokens, budget, probe.device.type == "cuda")

        candidates.insert(0, DecoderChoice("fast", fast))
    with Graphs.off():  # the probe's weights come and go, so there is nothing to record yet
        for candidate in candidates:
            if not (problem := failure(_check, probe, candidate)):
                return candidate
    raise UserError(f"Cannot generate with this model: {problem}.")


def _plain(policy: Policy, *_: object, cached: bool, padded: bool) -> Decoder:
    return PlainDecoder(policy, cached, padded)


def _check(probe: Probe, candidate: DecoderChoice) -> None:
    """Decode the probe's own tokens, and let one row finish early."""
    ids = probe.ids.int().cpu().numpy()
    # Sequences 0 and 1 have their first six tokens in common. A row's key here is its sequence.
    work = [Row(ids[0, :6], 0, 0, key=0), Row(ids[1, :6], 0, 1, key=1), Row(ids[2, :3], 1, 0, key=2)]
    decoder, waiting = candidate.make(probe.policy, work, 3, 2**40), deque(work)
    while waiting:
        decoder.admit(waiting)
        for age in range(3):
            which = [row.key for row in decoder.rows]
            places = [len(row.prompt) - 1 + age for row in decoder.rows]
            ages = torch.full((len(which),), age, device=probe.device)
            logits = decoder.logits(probe.ids[which, places], ages, age)
            if not probe.agrees(logits, probe.logits[which, places]):
                raise Unsupported("its decoded logits differ from those of a whole pass")
            for row, place in zip(decoder.rows, places):
                row.ids.append(int(ids[row.key, place + 1]))
            if age == 1 and len(which) > 1:
                decoder.keep([len(which) - 1, *range(1, len(which) - 1)])
        decoder.keep([])
