"""One episode, from its first prompt to its end."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padless.batch import Completion, End, Episode, Example, Tokens, Turn, merge_turns
from padless.chat import TranscriptFactory
from padless.config import RolloutConfig
from padless.engines.interface import NO_FILTER, Detokenizer, Request, SamplingFilter, derive_seed
from padless.envs import Environments, EnvResult
from padless.rollout.missing_scores import EARLY_ENDS, forfeit

# Yields what it waits for. It is sent the finished request, or the future's result.
EpisodeCoroutine = Generator[Request | Future[Any], Any, Episode]


@dataclass(frozen=True)
class EnvSpec:
    """What it takes to play more than one turn."""

    environments: Environments
    transcripts: TranscriptFactory
    max_turns: int
    max_length: int  # of a turn's prompt and reply
    # Starts the rewards that read instances, if there are any, and whether one of them takes whole groups.
    score_instances: Callable[[list[Completion]], Future[None]] | None = None
    scores_groups: bool = False
    check: Callable[[Example], None] = lambda _: None
    max_prompt_length: int | None = None  # a task with a longer first prompt is dropped; None: if it is full


@dataclass(frozen=True)
class Player:
    vocabulary: Detokenizer
    cfg: RolloutConfig
    temperature: float
    agent: EnvSpec | None
    truncation: SamplingFilter = NO_FILTER

    def play(self, example: Example, key: int, seed: int) -> EpisodeCoroutine:
        """`key` decides the episode's draws. `seed` is its group's, for the environment.

        `cohorts.py` makes room for its instance beforehand, and closes that afterwards.
        """
        if not (agent := self.agent):
            request = yield self._request(example.sequences[0].tokens, key, self.cfg.max_new_tokens)
            return self._episode(example, [request], "done" if request.ended else "cut_off")

        handle, reset = agent.environments.reset(example, seed)
        outcomes: list[EnvResult] = [(yield reset)]
        transcript = agent.transcripts.start(example, outcomes[0].opening)
        example = replace(example, prompt=example.prompt or outcomes[0].opening or "")  # data=env has none
        requests: list[Request] = []
        longest = agent.max_prompt_length or agent.max_length - 1
        fits = not outcomes[0].is_too_long and len(transcript.prompt()) <= longest
        end: End = "out_of_turns" if fits else "dropped"
        for turn in range(agent.max_turns if fits else 0):
            prompt = transcript.prompt()
            limit = min(self.cfg.max_new_tokens, agent.max_length - len(prompt))
            if limit < 1 or outcomes[-1].is_too_long:
                end = "out_of_room"
                break
            request = yield self._request(prompt, derive_seed(key, turn) if turn else key, limit)
            requests.append(request)
            reply = transcript.add_reply(request.ids, request.ended)
            if not request.ended:
                end = "cut_off" if limit == self.cfg.max_new_tokens else "out_of_room"
                break
            outcome = yield agent.environments.step(handle, reply)
            outcomes.append(outcome)
            if outcome.messages:
                transcript.add_observation(outcome.messages)
            if outcome.done:
                end = "done"
                break
        if end in EARLY_ENDS and self.cfg.forfeit:
            turns_left = agent.max_turns - len(outcomes[1:])  # the first outcome is the reset's
            outcomes += yield from forfeit(agent.environments, handle, turns_left)
        if fits:
            outcomes.append((yield agent.environments.finish(handle)))

        episode = self._episode(
            example,
            requests,
            end,
            messages=transcript.messages,
            prompt_messages=transcript.prompt_messages,
            environment=handle,
            reward=_reward(outcomes, agent.environments) if fits else None,
        )
        return replace(
            episode,
            tool_calls=sum(outcome.tool_calls for outcome in outcomes),
            tool_errors=sum(outcome.tool_errors for outcome in outcomes),
            seconds=sum(outcome.seconds for outcome in outcomes),
        )

    def _request(self, prompt: Tokens, key: int, limit: int) -> Request:
        return Request(prompt, key, limit, self.temperature, self.truncation)

    def _episode(self, example: Example, requests: list[Request], end: End, **rest: Any) -> Episode:
        sequences = merge_turns(Turn(request.prompt, request.ids) for request in requests)
        # As views, or an episode would hold its history once for each turn.
        prompts: list[Tokens] = [each.tokens[: span.start] for each in sequences for span in each.spans]
        turns = tuple(Turn(prompt, request.ids) for prompt, request in zip(prompts, requests))
        ids = requests[-1].ids if requests else []
        text = decode_completion(ids, self.vocabulary, self.cfg.stop)
        return Episode(
            sequences,
            np.concatenate([[], *(request.logprobs for request in requests)], dtype=np.float32),
            end,
            entropy=sum(request.entropy for request in requests),
            versions=tuple(request.version for request in requests if request.version is not None),
            completion=Completion(example, text, ids, end != "done", turns, **rest),
        )


def _reward(outcomes: list[EnvResult], environments: Environments) -> float | None:
    """The sum of the steps' rewards and of `get_reward`'s, which is in the last outcome."""
    rewards = [outcome.reward for outcome in outcomes if outcome.reward is not None]
    # `step` must return a number, so an environment that grades only at the end returns zeros until then.
    ungraded = environments.has_get_reward and outcomes[-1].reward is None and not any(rewards)
    return sum(rewards, 0.0) if environments.gives_reward and not ungraded else None


def decode_completion(ids: list[int], vocabulary: Detokenizer, stops: list[str]) -> str:
    """A reply without its terminator, and up to its first stop string."""
    text = vocabulary.decode(ids[:-1] if ids and ids[-1] in vocabulary.stop_ids else ids)
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
