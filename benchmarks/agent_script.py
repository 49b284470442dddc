"""The replies of `versus_trl.py`'s agent case. A small model would not keep to four well-formed turns.

Each side computes logits and samples as usual, and each sampled token is then replaced by the script's.
On a CPU that token is also the one fed back. A GPU's burst feeds the sampled ones, at the same cost.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from agent_environment import words
from torch import Tensor
from transformers import AutoTokenizer

TURNS = 4  # three calls and an answer
REPLY_TOKENS = 40, 72  # the fewest and the most, with the call and the end of the turn
QUERY_WORDS = 4


class Script:
    """A reply depends on the whole prompt, so the sides stay equal only while they see the same text."""

    def __init__(self, model: str, group_size: int) -> None:
        self.tokenizer, self.group_size = AutoTokenizer.from_pretrained(model), group_size
        self.seen, self.counts = Counter[str](), Counter[str]()

    def reply(self, prompt: Sequence[int]) -> list[int]:
        text = self.tokenizer.decode(prompt)
        draw = random.Random(f"{self.seen[text] % self.group_size} {text}")
        self.seen[text] += 1
        call = json.dumps({"name": "search", "arguments": {"query": words(draw, QUERY_WORDS)}})
        is_last = text.count("<tool_response>") >= TURNS - 1
        ending = self._encode("." if is_last else f".\n<tool_call>\n{call}\n</tool_call>")
        ending.append(self.tokenizer.eos_token_id)
        reply = self._encode(words(draw, draw.randint(*REPLY_TOKENS) - len(ending))) + ending
        self.counts.update(
            {
                "script/prompt_tokens": len(prompt),
                "script/reply_tokens": len(reply),
                "script/episode_tokens": is_last * (len(prompt) + len(reply)),
            }
        )
        return reply

    def take_counts(self) -> dict[str, int]:
        """Since the last call."""
        counts, self.counts = self.counts, Counter()
        return dict(counts)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def force_in_padless(script: Script) -> None:
    from padless.engines.interface import Request
    from padless.engines.local.engine import LocalEngine

    append, replies = LocalEngine._append, {}

    def forced(engine: LocalEngine, request: Request, _: int, *figures: float) -> Any:
        if not request.ids:
            replies[request] = script.reply(request.prompt.tolist())
        return append(engine, request, replies[request][len(request.ids)], *figures)

    LocalEngine._append = forced


def force_in_generate(script: Script, model: Any) -> None:
    generate = model.generate

    def forced(input_ids: Tensor, attention_mask: Tensor, **arguments: Any) -> Any:
        replies = [script.reply(ids[real.bool()].tolist()) for ids, real in zip(input_ids, attention_mask)]

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            place = ids.shape[1] - input_ids.shape[1]
            tokens = [reply[min(place, len(reply) - 1)] for reply in replies]
            return scores.scatter_(1, torch.tensor(tokens, device=ids.device)[:, None], 1e9)

        return generate(input_ids, attention_mask=attention_mask, logits_processor=[force], **arguments)

    model.generate = forced


def force_in_continuous_batching(script: Script) -> None:
    from transformers.generation.continuous_batching.requests import RequestState

    append = RequestState.update_and_check_completion

    def forced(request: Any, _: int, logprob: float | None) -> bool:
        if not request.generated_tokens:
            request.scripted = script.reply(request.initial_tokens)
        return append(request, request.scripted[len(request.generated_tokens)], logprob)

    RequestState.update_and_check_completion = forced
