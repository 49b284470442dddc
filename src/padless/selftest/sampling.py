"""Runs requests through an engine, with no run around it."""

from collections.abc import Iterable

import numpy as np

from padless.batch import Sequence, Tokens
from padless.engines.interface import Engine, Request, Workload, derive_seed


def requests_for(
    prompts: Iterable[Tokens | list[int]], samples: int, max_new_tokens: int, temperature: float = 1.0
) -> list[Request]:
    return [
        Request(np.array(prompt, dtype=np.int32), derive_seed(0, index, sample), max_new_tokens, temperature)
        for index, prompt in enumerate(prompts)
        for sample in range(samples)
    ]


def complete(engine: Engine, requests: list[Request]) -> list[Request]:
    with engine.session(Workload(len(requests), max(len(r.prompt) + r.max_new_tokens for r in requests))):
        for request in requests:
            engine.add_request(request)
        while engine.has_unfinished_requests:
            engine.step()
    return requests


def sequence_of(request: Request) -> Sequence:
    return Sequence(np.concatenate([request.prompt, request.ids], dtype=np.int32), len(request.prompt))
