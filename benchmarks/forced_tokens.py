"""Overrides sampled tokens, so that TRL and padless generate equal amounts of text in a benchmark.

Each library computes logits and samples as usual, and the sampled token is then replaced. A forced token
keeps the log-prob of the token that it replaces, so this is for timing only, in one process. There are two
kinds of override:

- Fixed lengths. Completion `i` of every step gets `lengths[i]` tokens, its end-of-turn token included. A
  model with random weights would never end a completion.
- Scripted replies, for the `agent` case of `versus_trl.py`. A small model would not produce four well-formed
  turns. On a CPU, the scripted token is also the next input. On a GPU, padless decodes several tokens between
  host syncs and feeds the sampled ones back, at the same cost.

Each library is imported only by the functions that patch it, so that neither adds to the other's memory.
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from agent_environment import random_words
from harness import patch
from torch import Tensor
from transformers import AutoTokenizer

TURNS = 4  # three tool calls and an answer
REPLY_TOKENS = 40, 72  # the minimum and maximum, including the tool call and the end-of-turn token
QUERY_WORDS = 4
FORCED_LOGIT = 1e9


def force_lengths_in_padless(lengths: list[int]) -> None:
    """Make padless's local engine end completion `i` of every rollout after `lengths[i]` tokens."""
    from padless.engines.interface import Request, Workload
    from padless.engines.local.engine import LocalEngine

    session, add_request, append = LocalEngine.session, LocalEngine.add_request, LocalEngine._append
    target_lengths: dict[Request, int] = {}

    def new_session(engine: LocalEngine, workload: Workload) -> Any:
        target_lengths.clear()
        return session(engine, workload)

    def add_with_length(engine: LocalEngine, request: Request) -> None:
        target_lengths[request] = lengths[len(target_lengths)]
        add_request(engine, request)

    def append_forced(engine: LocalEngine, request: Request, token: int, *statistics: float) -> None:
        stop_ids = engine.detokenizer.stop_ids
        if len(request.ids) + 1 == target_lengths[request]:
            token = min(stop_ids)
        elif token in stop_ids:
            token = max(stop_ids) + 1
        append(engine, request, token, *statistics)

    patch(LocalEngine, "session", new_session)
    patch(LocalEngine, "add_request", add_with_length)
    patch(LocalEngine, "_append", append_forced)


def force_lengths_in_generate(model: Any, lengths: list[int], eos_id: int) -> None:
    """Make transformers' `model.generate` end the completion of row `i` after `lengths[i]` tokens."""
    generate = model.generate

    def generate_forced(input_ids: Tensor, **kwargs: Any) -> Any:
        last_positions = torch.tensor(lengths, device=input_ids.device) + input_ids.shape[1] - 1

        def force_eos(ids: Tensor, scores: Tensor) -> Tensor:
            scores[:, eos_id] = torch.where(last_positions == ids.shape[1], FORCED_LOGIT, -torch.inf)
            return scores

        return generate(input_ids=input_ids, logits_processor=[force_eos], **kwargs)

    patch(model, "generate", generate_forced)


class AgentScript:
    """Writes an agent's replies: seeded random words, and a tool call in every turn but the last.

    The seed includes the entire prompt, so TRL and padless get equal replies only while their prompts agree.
    """

    def __init__(self, model: str, group_size: int) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.group_size = group_size
        self.times_seen = Counter[str]()  # by prompt, so that the episodes of a group differ
        self.token_counts = Counter[str]()  # by metric

    def reply(self, prompt: Sequence[int]) -> list[int]:
        """Return the token ids of the reply to `prompt`, and count the tokens of both."""
        text = self.tokenizer.decode(prompt)
        rng = random.Random(f"{self.times_seen[text] % self.group_size} {text}")
        self.times_seen[text] += 1
        call = json.dumps({"name": "search", "arguments": {"query": random_words(rng, QUERY_WORDS)}})
        is_last_turn = text.count("<tool_response>") >= TURNS - 1
        ending = self._encode("." if is_last_turn else f".\n<tool_call>\n{call}\n</tool_call>")
        ending.append(self.tokenizer.eos_token_id)
        reply = self._encode(random_words(rng, rng.randint(*REPLY_TOKENS) - len(ending))) + ending
        self.token_counts["script/prompt_tokens"] += len(prompt)
        self.token_counts["script/reply_tokens"] += len(reply)
        self.token_counts["script/episode_tokens"] += len(prompt) + len(reply) if is_last_turn else 0
        return reply

    def pop_token_counts(self) -> dict[str, int]:
        """Return the token counts since the last call, as metrics, and reset them."""
        counts, self.token_counts = self.token_counts, Counter()
        return dict(counts)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def force_script_in_padless(script: AgentScript) -> None:
    """Make padless's local engine return the script's replies."""
    from padless.engines.interface import Request
    from padless.engines.local.engine import LocalEngine

    append = LocalEngine._append
    replies: dict[Request, list[int]] = {}

    def append_forced(engine: LocalEngine, request: Request, _: int, *statistics: float) -> None:
        if not request.ids:
            replies[request] = script.reply(request.prompt.tolist())
        append(engine, request, replies[request][len(request.ids)], *statistics)

    patch(LocalEngine, "_append", append_forced)


def force_script_in_generate(script: AgentScript, model: Any) -> None:
    """Make transformers' `model.generate` return the script's replies."""
    generate = model.generate

    def generate_forced(input_ids: Tensor, attention_mask: Tensor, **kwargs: Any) -> Any:
        replies = [script.reply(ids[mask.bool()].tolist()) for ids, mask in zip(input_ids, attention_mask)]

        def force_token(ids: Tensor, scores: Tensor) -> Tensor:
            position = ids.shape[1] - input_ids.shape[1]
            tokens = [reply[min(position, len(reply) - 1)] for reply in replies]
            return scores.scatter_(1, torch.tensor(tokens, device=ids.device)[:, None], FORCED_LOGIT)

        return generate(input_ids, attention_mask=attention_mask, logits_processor=[force_token], **kwargs)

    patch(model, "generate", generate_forced)


def force_script_in_continuous_batching(script: AgentScript) -> None:
    """Make transformers' continuous batching return the script's replies."""
    from transformers.generation.continuous_batching.requests import RequestState

    append = RequestState.update_and_check_completion

    def append_forced(request: Any, _: int, logprob: float | None) -> bool:
        if not request.generated_tokens:
            request.scripted_reply = script.reply(request.initial_tokens)
        return append(request, request.scripted_reply[len(request.generated_tokens)], logprob)

    patch(RequestState, "update_and_check_completion", append_forced)
