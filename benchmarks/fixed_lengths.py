"""Makes completions end at given lengths. A model with random weights would never end one.

Sample `i` of every step gets `lengths[i]` tokens, its end-of-turn token included, on both sides.
It is for timing in one process: a forced token keeps the log-prob of the one that it replaces.
"""

from typing import Any

import torch
from torch import Tensor


def fix_in_padless(lengths: list[int]) -> None:
    from padless.engines.interface import Request, Workload
    from padless.engines.local.engine import LocalEngine

    serving, submit, append = LocalEngine.session, LocalEngine.add_request, LocalEngine._append
    length_of: dict[Request, int] = {}

    def starting(engine: LocalEngine, load: Workload) -> Any:
        length_of.clear()
        return serving(engine, load)

    def counting(engine: LocalEngine, request: Request) -> None:
        length_of[request] = lengths[len(length_of)]
        submit(engine, request)

    def ending(engine: LocalEngine, request: Request, token: int, logprob: float, entropy: float) -> None:
        ends = engine.detokenizer.stop_ids
        if len(request.ids) + 1 == length_of[request]:
            token = min(ends)
        elif token in ends:
            token = max(ends) + 1
        append(engine, request, token, logprob, entropy)

    LocalEngine.session, LocalEngine.add_request, LocalEngine._append = starting, counting, ending


def fix_in_transformers(model: Any, lengths: list[int], end_id: int) -> None:
    generate = model.generate

    def ending(input_ids: Tensor, **arguments: Any) -> Any:
        last_places = torch.tensor(lengths, device=input_ids.device) + input_ids.shape[1] - 1

        def force_end(ids: Tensor, scores: Tensor) -> Tensor:
            scores[:, end_id] = torch.where(last_places == ids.shape[1], 1e9, -torch.inf)
            return scores

        return generate(input_ids=input_ids, logits_processor=[force_end], **arguments)

    model.generate = ending
