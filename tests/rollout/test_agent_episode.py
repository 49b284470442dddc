"""How an agent's calls become an episode, through the real endpoint and worker but with scripted replies."""

import itertools
import random
import tracemalloc
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest

from padless.agents.endpoint import Endpoint
from padless.batch import Example
from padless.chat.agent_transcript import AgentTranscriptFactory
from padless.config import EnvConfig, RolloutConfig
from padless.data.builtin_tasks import generate_drawers
from padless.envs.environments import Environments
from padless.envs.run_context import RunContext
from padless.parallel.ranks import Ranks
from padless.rollout.agent_episode import AgentEpisodes
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator
from padless.rollout.missing_scores import apply_forfeits
from padless.rollout.turn_order import TurnText, order_turns
from tests.building import sequence
from tests.chat.episodes import transcripts_of
from tests.envs.scripted import ScriptedEngine

# `ask` makes one call, with a new user message after any `history`. The row's `script` is the agent.
AGENT = """
import http.client, json, random, time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

def run(base_url, api_key, script):
    def send(text, history=(), **options):
        connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
        body = {"model": "any", "messages": [*history, {"role": "user", "content": text}], **options}
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        return connection

    def ask(*arguments, **options):
        return json.load(send(*arguments, **options).getresponse())

    def say(*arguments, **options):
        return ask(*arguments, **options)["choices"][0]["message"]

    def hang_up(text):
        connection = send(text)
        time.sleep(0.05)
        connection.close()

    def at_once(texts):
        def late(text):
            time.sleep(random.SystemRandom().random() / 50)
            return say(text)["content"]
        return list(ThreadPoolExecutor(len(texts)).map(late, texts))

    return eval(script, locals())
"""
EXAMPLE = Path(__file__).parents[2] / "examples/openai_agent.py"
TOOLS = [{"type": "function", "function": {"name": "tide", "strict": True}}]


class SeededEngine(ScriptedEngine):
    """Replies with a request's seed, in random order. Words in the last question ask for other replies."""

    def add_request(self, request):
        question = self.chat.decode(request.prompt).rpartition("<|im_start|>user")[2]
        if "Stall" in question:
            return
        text = "<call>tide {}</call><call>tide {" if "Call" in question else f"Seed {request.seed}."
        ids = self.chat.encode([text * (99 if "Ramble" in question else 1) + "<|im_end|>"])[0]
        request.ids, request.ended = ids[: request.max_new_tokens], len(ids) <= request.max_new_tokens
        request.logprobs = [-1.0] * len(request.ids)
        self.finished.insert(random.randint(0, len(self.finished)), request)


@contextmanager
def open_generator(config, engine_type, max_length=900):
    transcripts = transcripts_of("chatml_tools", tools=False)
    with (
        closing(Environments(config, None, RunContext())) as envs,
        closing(Endpoint("m", Ranks())) as endpoint,
    ):
        agent = AgentEpisodes(endpoint, AgentTranscriptFactory(transcripts), print, needs_order=True)
        env = EnvSpec(
            envs, transcripts, config.max_turns, max_length, run_agent=agent.run if envs.is_agent else None
        )
        chat, rollout = transcripts.chat, RolloutConfig(max_new_tokens=60)
        yield RolloutGenerator(engine_type(chat), Ranks(), chat, rollout, {"": env})


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Return a function that runs one episode of each script."""
    (path := tmp_path_factory.mktemp("agent") / "agent.py").write_text(AGENT)
    config = EnvConfig("agent", str(path), max_turns=6, max_failed=1)
    with open_generator(config, partial(SeededEngine, replies=())) as generator:

        def play(*scripts):
            examples = [Example(n, (sequence([1], []),), "", {"script": s}) for n, s in enumerate(scripts)]
            return generator.generate(examples, (0,), 1).episodes

        yield play


def test_the_openai_example_plays_with_the_tokens_and_rewards_of_the_drawers_environment():
    rows, _ = generate_drawers("prompts", 12, seed=0)
    examples = [Example(n, (sequence([1], []),), row["prompt"], row) for n, row in enumerate(rows)]
    colour = next(name for name, drawer in rows[0]["drawers"].items() if drawer["city"] == rows[0]["answer"])
    engine, results = partial(ScriptedEngine, replies=[f" {colour}\n", f"In {rows[0]['answer']}"]), []
    for config in (EnvConfig("text", "builtin:drawers"), EnvConfig("agent", str(EXAMPLE))):
        with open_generator(config, engine) as generator:
            episodes = generator.generate(examples, (0,), 1).episodes
        results.append(
            [([s.tokens.tolist() for s in e.sequences], e.turn_lengths, e.turn_rewards) for e in episodes]
        )
    assert results[0] == results[1] and {(0,), (0, 0.5)} <= {rewards for *_, rewards in results[0]}


def test_overlapping_calls_give_the_same_episode_whatever_their_timing(play):
    script = "say('All: ' + ' '.join(sorted(at_once(['a', 'b', 'same', 'same'])))) and 1"
    first, *others = (play(script)[0].completion for _ in range(4))
    assert all(other.calls == first.calls for other in others)
    assert len({call["reply"]["content"] for call in first.calls}) == 5, (
        "identical calls get different samples"
    )
    assert first.messages[0]["content"].startswith("All: "), "the call that quotes the others is the last"


def test_only_replies_that_the_agent_received_are_turns(play):
    abandoned, several = play(
        "[hang_up('Stall'), say('Go')] and 1", "{'score': 2, 'reply': ask('Go', n=3, logprobs=True)}"
    )
    assert [call["messages"][0]["content"] for call in abandoned.completion.calls] == ["Go"]
    choices = several.completion.reward_extra["reply"]["choices"]
    assert sorted(len(choice["logprobs"]["content"]) for choice in choices) == sorted(several.turn_lengths)
    assert len({choice["message"]["content"] for choice in choices}) == 3 and several.turn_rewards == (
        0,
        0,
        2,
    )


def test_tool_calls_have_distinct_ids_that_are_the_same_in_every_run(play):
    script = f"{{'score': 0, 'ids': [say('Call', tools={TOOLS})['tool_calls'][0]['id'] for _ in range(2)]}}"
    first, second = play(script, script)
    assert first.completion.reward_extra == second.completion.reward_extra
    assert len(set(first.completion.reward_extra["ids"])) == 2
    assert (first.tool_calls, first.tool_errors, first.completion.tools[0]["function"]["name"]) == (
        4,
        2,
        "tide",
    )


def test_a_hand_off_with_a_shorter_prompt_follows_the_call_that_asked_for_it(play):
    result = "{'role': 'tool', 'tool_call_id': reply['tool_calls'][0]['id'], 'content': ''}"
    [episode] = play(f"[say('Go', [{result}]) for reply in [say('Call' * 50, tools={TOOLS})]] and 1")
    first, second = episode.completion.calls
    assert first["finish_reason"] == "tool_calls" and first["prompt_tokens"] > second["prompt_tokens"]


def test_a_warning_says_when_the_last_turn_is_a_guess_or_a_setting_has_no_effect(play, capsys):
    play("say('Go', [say('Go')]) and 1")
    assert not capsys.readouterr().out
    play(f"[say('Go'), say('Go on', tools={TOOLS}, verbosity='low')] and 1")
    warnings = capsys.readouterr().out
    assert all(text in warnings for text in ("cannot tell which reply", "set strict", "set verbosity"))


def test_what_each_limit_does_to_an_episode(play):
    long, huge = "'Words. ' * 300", "'a' * 10**6"
    first_turn = "[[{'role': 'user', 'content': 'Go'}, say('Go')]]"
    cases = {  # a script: its episode's end, turns and reward
        "say('Go') and -5": ("done", 1, -5),
        "say('Go') and None": ("done", 1, None),
        "ask('Ramble')['choices'][0]['finish_reason'] == 'length' and 3": ("cut_off", 1, 3),
        "ask('Ramble', max_tokens=2)['usage']['completion_tokens']": ("done", 1, 2),
        "say('Ramble') and 1 / 0": ("cut_off", 1, -5),
        "say('Go', [say('Ramble')]) and 1 / 0": ("failed", 0, None),
        # Overlapping calls may finish in either order, which must not decide between a penalty and a failure.
        "[say('Ramble'), say('Go')] and 1 / 0": ("cut_off", 2, -5),
        "[say('Go'), say('Ramble')] and 1 / 0": ("cut_off", 2, -5),
        f"[say({long}, h) for h in {first_turn}]": ("out_of_room", 1, -5),
        f"[(ask({long}, h), say('Sum up', h), 1 / 0) for h in {first_turn}]": ("failed", 0, None),
        f"ask({long})['error']['code'] == 'context_length_exceeded' and say('Go') and 4": ("done", 1, 4),
        f"say('Go') and say({huge})": ("out_of_room", 1, -5),
        f"say({long})": ("dropped", 0, None),
        "sum('error' in ask('Go') for _ in range(8))": ("out_of_turns", 6, 2),
        "[say('Go') for _ in range(8)]": ("out_of_turns", 6, -5),
        "1": ("failed", 0, None),
        "ask('Go', [{'role': 'assistant', 'tool_calls': [{'id': 'a', 'function': {'name': 'f', 'arguments': "
        "'{'}}]}]) and 1": ("failed", 0, None),
    }
    episodes = play(*cases)
    rewards = [float("nan") if e.completion.reward is None else e.completion.reward for e in episodes]
    rewards = [None if reward != reward else reward for reward in apply_forfeits(rewards, episodes)]
    assert [(e.end, len(e.turn_lengths), reward) for e, reward in zip(episodes, rewards)] == [*cases.values()]
    assert "ZeroDivisionError" in episodes[4].completion.error
    assert "without calling the model" in episodes[-2].completion.error
    assert "arguments are not valid JSON" in episodes[-1].completion.error


def test_turns_follow_those_that_they_continue_or_quote_whatever_order_they_came_in():
    summary = "The tide is high, and we have sailed from the port at noon."
    turns = {
        "main": TurnText(None, "Is it 4 or 5?", "Ask the pilot.", 90),
        "sub": TurnText(None, "You are the pilot.", "Let me see.", 10),
        "sub, again": TurnText("sub", "A chart", "High water at noon.", 20),
        "summary": TurnText("main", "Pilot: High water at noon.", f"<summary>\n{summary}\n</summary>", 99),
        "answer": TurnText(None, f"So far: {summary}", "4", 30),  # which the first prompt has by chance
    }
    for names in itertools.permutations(turns):
        assert order_turns({name: turns[name] for name in names}) == (list(turns), {"answer"})


def test_an_episodes_memory_follows_its_distinct_tokens_and_not_its_calls_times_their_length(tmp_path):
    (path := tmp_path / "agent.py").write_text(AGENT)
    calls, characters, sizes = 20, 50_000, []  # this tokenizer has a token for each character

    class MeasuringEngine(ScriptedEngine):
        def add_request(self, request):
            sizes.append(tracemalloc.get_traced_memory()[0])
            super().add_request(request)

    step = "history.extend([{'role': 'user', 'content': 'Go'}, say('Go', history)])"
    system = f"{{'role': 'system', 'content': 'a' * {characters}}}"
    script = f"[{step} for history in [[{system}]] for _ in range({calls})] and 1"
    engine = partial(MeasuringEngine, replies=["Yes."])
    with open_generator(EnvConfig("agent", str(path), max_turns=calls), engine, 2 * characters) as generator:
        tracemalloc.start()
        try:
            example = Example(0, (sequence([1], []),), "", {"script": script})
            [episode] = generator.generate([example], (0,), 1).episodes
        finally:
            tracemalloc.stop()
    assert (len(episode.sequences), len(episode.turn_lengths)) == (1, calls)
    assert (sizes[-1] - sizes[1]) / calls < characters / 2, "a call keeps no copy of the prompt's text or ids"
