"""Runs one episode, from its first prompt to its last turn, as a coroutine."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from padless.batch import EARLY_ENDS, Completion, End, Episode, Example, Tokens, Turn, merge_turns
from padless.chat.held_images import take_images
from padless.chat.transcript import TranscriptFactory
from padless.config import RolloutConfig
from padless.engines.interface import Detokenizer, Request, SamplingFilter, derive_seed
from padless.envs.environments import Environments, EnvResult, EpisodeFailed
from padless.images.identity import without_markers
from padless.rollout.missing_scores import forfeit


class BackgroundRequest(NamedTuple):
    """A request that is sampled while its episode goes on. `on_finish` is called on the episode's thread."""

    request: Request
    on_finish: Callable[[], None]


# A generator that runs one episode. It yields what it waits for (a request to sample, or a future from the
# environment), and `concurrency.py` sends the result back in. After a `BackgroundRequest` it resumes at once.
EpisodeCoroutine = Generator[Request | BackgroundRequest | Future[Any], Any, Episode]


@dataclass(frozen=True)
class EnvSpec:
    """One dataset's environment, with the limits and callbacks that its episodes need."""

    environments: Environments
    transcripts: TranscriptFactory
    max_turns: int
    max_length: int  # tokens of a turn's prompt and reply
    # Starts the reward functions that inspect the episodes' environment objects. None if there are none.
    score_instances: Callable[[list[Completion]], Future[None]] | None = None
    scores_groups: bool = False  # whether one of those rewards takes a group's instances together
    check_example: Callable[[Example], None] = lambda _: None  # raises if no episode can start from it
    max_prompt_length: int | None = None  # a longer first prompt is dropped; None means `max_length - 1`
    # Takes the place of `run_episode`, with the same arguments, if an agent owns the episode's loop.
    run_agent: Callable[..., EpisodeCoroutine] | None = None


@dataclass(frozen=True)
class SamplingSettings:
    """The sampling settings that all episodes of one batch share."""

    detokenizer: Detokenizer
    cfg: RolloutConfig
    temperature: float
    sampling_filter: SamplingFilter

    def build_request(self, prompt: Tokens, seed: int, max_new_tokens: int) -> Request:
        return Request(prompt, seed, max_new_tokens, self.temperature, self.sampling_filter)


def run_episode(
    example: Example, env: EnvSpec | None, settings: SamplingSettings, seed: int, env_seed: int
) -> EpisodeCoroutine:
    """Run one episode: a single completion or, with an environment, chat turns until the episode ends.

    `seed` decides the sampled tokens. `env_seed` goes to the environment's `reset`, and is the same for all
    episodes of a prompt. Wrap the coroutine with `manage_instances`, which closes the environment.
    """
    cfg = settings.cfg
    if not env:
        request = yield settings.build_request(example.sequences[0].tokens, seed, cfg.max_new_tokens)
        return build_episode(example, [request], "done" if request.ended else "cut_off", settings)

    handle, reset = env.environments.reset(example, env_seed)
    results: list[EnvResult] = [(yield reset)]
    transcript = env.transcripts.start(example, results[0].opening)
    example = replace(example, prompt=example.prompt or results[0].opening or "")  # data=env has no prompt
    max_prompt_length = env.max_prompt_length or env.max_length - 1
    fits = not results[0].is_too_long and len(transcript.prompt()) <= max_prompt_length

    requests: list[Request] = []
    end: End = "dropped"
    if fits:
        end = "out_of_turns"
        for turn in range(env.max_turns):
            prompt = transcript.prompt()
            limit = min(cfg.max_new_tokens, env.max_length - len(prompt))
            if limit < 1 or results[-1].is_too_long:
                end = "out_of_room"
                break
            request = yield settings.build_request(prompt, derive_seed(seed, turn) if turn else seed, limit)
            requests.append(request)
            reply = transcript.add_reply(request.ids, request.ended)
            if not request.ended:
                end = "cut_off" if limit == cfg.max_new_tokens else "out_of_room"
                break
            try:
                result = yield env.environments.step(handle, reply)
            except EpisodeFailed as error:
                error.messages = transcript.messages  # so that the log shows the reply that caused it
                error.images = take_images(*(result.images for result in results))
                raise
            results.append(result)
            if result.messages:
                transcript.add_observation(result.messages)
            if result.done:
                end = "done"
                break
        if end in EARLY_ENDS and cfg.forfeit:
            turns_left = env.max_turns - len(results[1:])  # the first result is that of `reset`
            results += yield from forfeit(env.environments, handle, turns_left)
        results.append((yield env.environments.finish(handle)))

    episode = build_episode(
        example,
        requests,
        end,
        settings,
        messages=transcript.messages,
        prompt_messages=transcript.prompt_messages,
        environment=handle,
        reward=_environment_reward(results, env.environments) if fits else None,
    )
    return replace(
        episode,
        tool_calls=sum(result.tool_calls for result in results),
        tool_errors=sum(result.tool_errors for result in results),
        seconds=sum(result.seconds for result in results),
        turn_rewards=_turn_rewards(results, len(requests)),
        images=take_images(*(result.images for result in results)),
    )


def decode_completion(ids: list[int], detokenizer: Detokenizer, stop_strings: list[str]) -> str:
    """Return a completion's text, without its stop token and cut before its first stop string."""
    if ids and ids[-1] in detokenizer.stop_ids:
        ids = ids[:-1]
    text = without_markers(detokenizer.decode(ids))
    return text[: min((text.index(stop) for stop in stop_strings if stop in text), default=len(text))]


def build_episode(
    example: Example, requests: list[Request], end: End, settings: SamplingSettings, **completion_fields: Any
) -> Episode:
    sequences = merge_turns(Turn(request.prompt, request.ids) for request in requests)
    # Each turn's prompt is a view of the merged sequence, so that the history is stored only once.
    prompts = [sequence.tokens[: span.start] for sequence in sequences for span in sequence.spans]
    turns = tuple(Turn(prompt, request.ids) for prompt, request in zip(prompts, requests))
    ids, stop = (requests[-1].ids, requests[-1].stop) if requests else ([], ())
    text = decode_completion(ids, settings.detokenizer, [*settings.cfg.stop, *stop])
    return Episode(
        sequences,
        np.concatenate([[], *(request.logprobs for request in requests)], dtype=np.float32),
        end,
        entropy=sum(request.entropy for request in requests),
        versions=tuple(request.weight_version for request in requests if request.weight_version is not None),
        completion=Completion(example, text, ids, end != "done", turns, **completion_fields),
    )


def _turn_rewards(results: list[EnvResult], turns: int) -> tuple[float, ...]:
    """Return each turn's reward. The last turn's includes those of forfeited turns and of `get_reward`."""
    rewards = [result.reward or 0.0 for result in results[1:]]  # the first result is that of `reset`
    return (*rewards[: turns - 1], sum(rewards[turns - 1 :])) if turns else ()


def _environment_reward(results: list[EnvResult], environments: Environments) -> float | None:
    """Return the sum of the rewards from `step` and `get_reward`, or None if the episode was not scored."""
    rewards = [result.reward for result in results if result.reward is not None]
    # The last result holds what `get_reward` returned. If that is None, the episode is unscored unless `step`
    # gave a nonzero reward: `step` must always return a number, so its zeros mean nothing.
    unscored = environments.has_get_reward and results[-1].reward is None and not any(rewards)
    return sum(rewards, 0.0) if environments.gives_reward and not unscored else None
