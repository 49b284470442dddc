"""Runs one episode of `env=agent`: the agent calls the model as it likes, and each reply is a turn.

Calls may overlap and arrive in any order. So a turn's id is a digest of its call's prompt and limits, and of
how many identical calls came before. The turn's seed and its tool calls' ids derive from that id alone.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from padless.agents.calls import CallRefused, ChatCall, ChatChoice, ChatReply, ContextTooLong, Exchange
from padless.agents.endpoint import Endpoint
from padless.batch import End, Episode, Example, Messages, last_conversation
from padless.chat.agent_transcript import (
    AgentPrompt,
    AgentTranscript,
    AgentTranscriptFactory,
    ReplyTree,
    digest,
)
from padless.chat.held_images import HeldImages, take_images
from padless.chat.transcript import restore_dialogue
from padless.engines.interface import Request, derive_seed
from padless.envs.environments import MAX_CHARACTERS_PER_TOKEN, EnvResult, EpisodeFailed
from padless.errors import UserError
from padless.images.identity import without_markers
from padless.rollout.episode import (
    BackgroundRequest,
    EnvSpec,
    EpisodeCoroutine,
    SamplingSettings,
    build_episode,
)
from padless.rollout.turn_order import TurnText, order_turns
from padless.worker.client import CallFailed, CallTimedOut

TYPICAL_CHARACTERS_PER_TOKEN = 4
ORDER_WARNING = (
    "Some of the agent's calls neither continue nor quote each other, so padless cannot tell which reply is "
    "an episode's last. A reward= function may then score another reply, and PPO and loss.turn_discount may "
    "take the turns in another order. Keep earlier replies in later calls, or use GRPO with a reward from "
    "run()."
)


@dataclass(frozen=True)
class AgentEpisodes:
    """What the episodes of one dataset's agent share. `warn_once` prints a message unless it has before."""

    endpoint: Endpoint
    transcripts: AgentTranscriptFactory
    warn_once: Callable[[str], None]
    needs_order: bool = False  # whether the loss or a reward function depends on which turn is the last

    def run(
        self, example: Example, env: EnvSpec, settings: SamplingSettings, seed: int, env_seed: int
    ) -> EpisodeCoroutine:
        """Run one episode, as `run_episode` does. Its API key works only until the agent's `run` returns."""
        endpoint, calls = self.endpoint, _EpisodeCalls(self, env, settings, seed)
        task = _with_prompt_template(example) if env.transcripts.data.prompt_template else example

        def receive(exchange: Exchange) -> None:
            env.environments.pause_clock(key, until=exchange.reply)
            calls.receive(exchange)

        key = endpoint.open(receive)
        try:
            agent = env.environments.run_agent(task, env_seed, endpoint.base_url, key, endpoint.model)
            yield from calls.serve(agent)
        finally:
            revoked = endpoint.revoke(key)
        yield revoked
        return calls.to_episode(example, agent)


def _with_prompt_template(example: Example) -> Example:
    """Return the example with its prompt as `data.prompt_template` has formatted it."""
    messages = restore_dialogue(example).prompt
    return replace(example, prompt=messages[-1]["content"] if isinstance(example.prompt, str) else messages)


@dataclass(eq=False)
class _Call:
    """A call of the agent that was accepted. It has one turn, or `n` if the agent asked for `n` replies."""

    exchange: Exchange
    prompt: AgentPrompt
    prompt_tokens: int
    turns: list["_Turn"] = field(default_factory=list)


@dataclass(eq=False)
class _Turn:
    """One sampled reply. `transcript` ends with the reply, once the call has been answered."""

    id: str
    call: _Call
    request: Request
    transcript: AgentTranscript
    is_sampled: bool = False
    choice: ChatChoice | None = None
    malformed_calls: int = 0


class _EpisodeCalls:
    """Answers the calls of one episode. Only `receive` may be called from another thread."""

    def __init__(self, runner: AgentEpisodes, env: EnvSpec, settings: SamplingSettings, seed: int) -> None:
        self._runner, self._env, self._settings, self._seed = runner, env, settings, seed
        self._replies = ReplyTree(runner.transcripts)
        self._arrived: deque[Exchange] = deque()
        self._wake_up: Future[None] = Future()
        self._turns: dict[str, _Turn] = {}
        self._num_samples: Counter[str] = Counter()  # by the digest that identical calls share
        self._unanswered: dict[str, deque[_Call]] = {}  # by that digest, oldest first
        self._is_out_of_turns = False
        self._too_long: set[str | None] = set()  # the parents of the calls that were refused as too long
        self._latest_refusal = ""
        self._images: HeldImages = {}

    def receive(self, exchange: Exchange) -> None:
        self._images.update(take_images(exchange.call.images))
        self._arrived.append(exchange)
        self._wake()

    def serve(self, agent: Future[EnvResult]) -> Generator[BackgroundRequest | Future[None], Any, None]:
        """Answer calls until `agent` is done."""
        agent.add_done_callback(lambda _: self._wake())
        while True:
            self._wake_up = Future()  # before looking for work, so that no wake-up is missed
            if agent.done():
                break
            while self._arrived:
                exchange = self._arrived.popleft()
                try:
                    yield from self._accept(exchange)
                except CallRefused as refusal:
                    self._latest_refusal = str(refusal)
                    exchange.reply.set_exception(refusal.with_traceback(None))
            yield self._wake_up
        for turn in self._turns.values():
            if not turn.is_sampled:  # nobody waits for it, so let the engine end it with its next token
                turn.request.max_new_tokens = len(turn.request.ids) + 1

    def _wake(self) -> None:
        with suppress(InvalidStateError):  # it is awake already
            self._wake_up.set_result(None)

    def _accept(self, exchange: Exchange) -> list[BackgroundRequest]:
        """Return the requests that sample a call's replies, or raise `CallRefused`."""
        env, asked = self._env, exchange.call
        if asked.why_blind:
            raise UserError(f"The agent sent an image. {asked.why_blind}")
        if len(self._turns) + asked.n > env.max_turns:
            self._is_out_of_turns = True
            setting = f"{env.environments.cfg.key('max_turns')}={env.max_turns}"
            raise CallRefused(f"An episode may have at most {setting} replies.", code="max_turns_exceeded")
        limit = min(filter(None, (self._settings.cfg.max_new_tokens, asked.max_tokens)))
        prompt = self._build_prompt(asked, env.max_length - limit)
        ids = prompt.transcript.prompt()

        key, call = digest(ids.tobytes(), asked.stop, limit), _Call(exchange, prompt, len(ids))
        for _ in range(asked.n):
            turn_id = digest(key, self._num_samples[key])
            self._num_samples[key] += 1
            request = self._settings.build_request(ids, derive_seed(self._seed, turn_id), limit)
            request.stop = asked.stop
            self._turns[turn_id] = _Turn(turn_id, call, request, prompt.transcript)
            call.turns.append(self._turns[turn_id])
        self._unanswered.setdefault(key, deque()).append(call)
        return [BackgroundRequest(turn.request, partial(self._on_sampled, key, turn)) for turn in call.turns]

    def _build_prompt(self, call: ChatCall, max_tokens: int) -> AgentPrompt:
        """Return a call's prompt, or raise `CallRefused` if it cannot be rendered in `max_tokens` tokens."""
        transcripts = self._runner.transcripts
        variables = transcripts.usable_variables(call.template_kwargs)
        ignored = call.template_kwargs.keys() - variables.keys()
        if any(tool["function"].get("strict") for tool in call.tools or ()):  # some SDKs always set it
            ignored.add("strict")
        for name in ignored:
            self._runner.warn_once(f"The agent's calls set {name}, which has no effect in this run.")
        try:
            prompt = self._replies.find(call.messages, call.tools, variables)
            new = [call.tools, call.messages[prompt.first_new :]]
            characters = len(json.dumps(new, ensure_ascii=False))
            if characters > MAX_CHARACTERS_PER_TOKEN * self._env.max_length:  # not worth tokenising
                num_tokens = characters // TYPICAL_CHARACTERS_PER_TOKEN
            else:
                num_tokens = len(prompt.transcript.prompt())
        except UserError as error:
            message = self._env.transcripts.encoder.escaper.unescape(str(error))
            raise CallRefused(message, "messages") from None
        except RecursionError:
            raise CallRefused("A tool's schema or a tool call's arguments are nested too deeply.") from None
        if num_tokens > max_tokens:
            self._too_long.add(prompt.parent)
            raise ContextTooLong(num_tokens, max_tokens)
        if not num_tokens:
            raise CallRefused("The messages are empty.", "messages")
        return prompt

    def _on_sampled(self, key: str, turn: _Turn) -> None:
        # Drop the prompt's ids, or an episode's memory would grow with its calls times their length.
        turn.request = replace(turn.request, prompt=np.zeros(0, np.int64))
        # Identical calls are answered in order. Two of them may get the same text with different ids or
        # reasoning, and which of those stands for the text in later prompts must not depend on timing.
        turn.is_sampled, calls = True, self._unanswered[key]
        while calls and all(turn.is_sampled for turn in calls[0].turns):
            call = calls.popleft()
            choices = tuple(map(self._parse, call.turns))
            call.exchange.reply.set_result(ChatReply(choices, call.prompt_tokens))
        if not calls:
            del self._unanswered[key]
        self._wake()

    def _parse(self, turn: _Turn) -> ChatChoice:
        """Return a turn's reply as the agent gets it, and remember it in case the agent sends it back."""
        request, asked = turn.request, turn.call.exchange.call
        turn.transcript, reply = turn.transcript.with_reply(
            request.ids, request.ended, request.stop, not asked.parallel_tool_calls, turn.id
        )
        self._replies.add(turn.call.prompt.context, turn.id, reply, turn.transcript)
        turn.malformed_calls = reply.malformed_calls
        texts = [self._settings.detokenizer.decode([token]) for token in request.ids if asked.logprobs]
        turn.choice = ChatChoice(
            reply.content,
            "length" if not request.ended else "tool_calls" if reply.calls else "stop",
            len(request.ids),
            tuple(reply.calls),
            reply.reasoning,
            reply.reasoning_tokens,
            tuple(zip(texts, request.logprobs)),
        )
        return turn.choice

    def _is_cut_off(self, turn: _Turn) -> bool:
        """Return whether a reply hit the run's limit on tokens, as opposed to a lower one of the agent's."""
        return not turn.request.ended and turn.request.max_new_tokens == self._settings.cfg.max_new_tokens

    def to_episode(self, example: Example, agent: Future[EnvResult]) -> Episode:
        """Build the episode from the replies that the agent received, or raise `EpisodeFailed`."""
        received = {name: turn for name, turn in self._turns.items() if turn.call.exchange.delivered}
        order = order_turns({name: _describe(turn, received) for name, turn in received.items()})
        turns = [received[name] for name in order.turns]
        try:
            end, result, error = self._judge_outcome(agent, turns, order.ends)
        except EpisodeFailed as failure:
            failure.images = self._images
            raise
        if len(order.ends) > 1 and self._runner.needs_order:
            self._runner.warn_once(ORDER_WARNING)

        records = _log_records(turns)
        first = records[last_conversation(records)[0]] if turns else {"messages": []}
        episode = build_episode(
            replace(example, prompt=example.prompt or _first_user_text(turns)),  # data=env has no prompt
            [replace(turn.request, prompt=turn.call.prompt.transcript.prompt()) for turn in turns],
            end,
            self._settings,
            messages=turns[-1].transcript.messages if turns else [],
            prompt_messages=len(first["messages"]),
            tools=first.get("tools"),
            calls=records,
            reward=result.reward,
            reward_extra=result.extra,
            error=error,
        )
        return replace(
            episode,
            tool_calls=sum(
                len(turn.choice.tool_calls) + turn.malformed_calls for turn in turns if turn.choice
            ),
            tool_errors=sum(turn.malformed_calls for turn in turns),
            seconds=result.seconds,
            turn_rewards=(*[0.0] * (len(turns) - 1), result.reward or 0.0) if turns else (),
            forfeits=error is not None,
            images=take_images(self._images),
        )

    def _find_limit(self, ends: set[str]) -> End | None:
        """Return a limit that the agent did not get past. `ends` are the turns that no other depends on.

        This must not ask which answer came last, since that depends on timing where calls overlap.
        """
        if self._is_out_of_turns:
            return "out_of_turns"
        if self._too_long & {None, *ends}:
            return "out_of_room"
        return "cut_off" if any(self._is_cut_off(self._turns[name]) for name in ends) else None

    def _judge_outcome(
        self, agent: Future[EnvResult], turns: list[_Turn], ends: set[str]
    ) -> tuple[End, EnvResult, str | None]:
        """Return why the episode ended, the agent's result, and its error if it raised at a limit."""
        if not turns and self._too_long:
            return "dropped", EnvResult(), None
        try:
            result = agent.result()
        except EpisodeFailed as error:
            cause = error.__cause__
            has_raised = isinstance(cause, CallFailed) and not isinstance(cause, CallTimedOut)
            if not (turns and has_raised and (limit := self._find_limit(ends))):
                error.messages = turns[-1].transcript.messages if turns else None
                raise
            # The model ran into a limit. Leaving the episode out would let it escape a bad reward that way.
            error_type = ": ".join(str(error).split(": ")[:2])  # as in "run() in a.py failed: KeyError"
            self._runner.warn_once(
                f"An episode is penalised, not left out, since its agent raised after the model hit a "
                f"limit ({limit}): {error_type}. samples.jsonl has the message under `error`."
            )
            return limit, EnvResult(reward=0.0), str(error)
        if not turns and self._latest_refusal:
            raise EpisodeFailed(f"The agent got no reply, since its call was refused: {self._latest_refusal}")
        if not turns:
            raise self._env.environments.no_call_error()
        if self._is_out_of_turns:
            return "out_of_turns", result, None
        return "cut_off" if any(map(self._is_cut_off, turns)) else "done", result, None


def _new_messages(turn: _Turn, has_parent: bool) -> Messages:
    """Return the messages of a turn's prompt that follow its parent's reply, or all without a parent."""
    return turn.transcript.messages[turn.call.prompt.first_new if has_parent else 0 : -1]


def _describe(turn: _Turn, received: dict[str, _Turn]) -> TurnText:
    parent = turn.call.prompt.parent if turn.call.prompt.parent in received else None
    assert turn.choice
    # A tool call's id counts as its text, so that a hand-off follows the call that asked for it.
    new = [f"{m.get('tool_call_id', '')}\n{m['content']}" for m in _new_messages(turn, bool(parent))]
    reply = turn.choice.tool_calls[0].id if turn.choice.tool_calls else turn.choice.content
    return TurnText(parent, "\n".join(new), reply, turn.call.prompt_tokens)


def _first_user_text(turns: list[_Turn]) -> str:
    messages = turns[0].transcript.messages if turns else []
    return next((message["content"] for message in messages if message["role"] == "user"), "")


def _log_records(turns: list[_Turn]) -> tuple[dict[str, Any], ...]:
    """Return `Completion.calls`, which holds each message of a conversation only once."""
    indices: dict[str | None, int] = {turn.id: index for index, turn in enumerate(turns)}
    records = []
    for turn in turns:
        parent, tools = indices.get(turn.call.prompt.parent), turn.call.exchange.call.tools
        record = {
            "parent": parent,
            "messages": _new_messages(turn, parent is not None),
            "reply": turn.transcript.messages[-1],
            "prompt_tokens": turn.call.prompt_tokens,
            "sampled_tokens": len(turn.request.ids),
            "finish_reason": turn.choice and turn.choice.finish_reason,
        }
        records.append(record | ({"tools": without_markers(tools)} if tools and parent is None else {}))
    return tuple(records)
