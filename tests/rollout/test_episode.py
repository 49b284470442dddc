"""How episodes end, and that none waits for another's environment."""

import traceback
from dataclasses import replace

import numpy as np
import pytest

from padless.batch import Example
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig, EnvConfig
from padless.envs.environments import EnvironmentFailed, Environments
from padless.envs.run_context import RunContext
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import assign_ranks, pack_episodes, unpack_episodes
from tests.building import generator, sequence
from tests.chat.helpers import chat_with
from tests.tiny import CHAT_TEMPLATE, tiny_model

GAME = """
import asyncio

finished = asyncio.Event()

class Environment:
    def reset(self, prompt):
        self.rule, self.turns = prompt, 0
        return {"too long": "x" * 500, "": "The task."}.get(str(prompt))

    async def step(self, reply):
        self.turns += 1
        if self.rule == "waits":
            await finished.wait()
        if self.rule == "three turns" and self.turns == 3:
            finished.set()
        if self.rule == "fails":
            raise KeyError("no")
        done = self.rule == "waits" or (self.rule == "three turns" and self.turns == 3)
        return "y" * (500 if self.rule == "floods" else 1), 0.5, done
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    (path := tmp_path_factory.mktemp("game") / "game.py").write_text(GAME)
    chat, stop = chat_with(CHAT_TEMPLATE), list("abcdefghijklmnopqrstuvwxyz")
    environments = Environments(EnvConfig("text", str(path), timeout=20), None, RunContext(chat))
    rollouts = generator(tiny_model(), chat, max_new_tokens=60, stop=stop)
    env_spec = EnvSpec(environments, TranscriptFactory(chat, DataConfig(), None, None, stop), 4, 400)

    def run(*rules, **settings):
        examples = [
            rule if isinstance(rule, Example) else Example(index, (sequence([1], []),), rule)
            for index, rule in enumerate(rules)
        ]
        changed = replace(rollouts, env_specs={"": env_spec}, cfg=replace(rollouts.cfg, **settings))
        return changed.generate(examples, (0,), samples=1)

    yield run
    environments.close()


def test_an_episode_goes_on_while_another_waits_for_its_environment(run):
    """The first is answered only once the second has made its third turn."""
    rollout = run("waits", "three turns")
    assert [(len(episode.turn_lengths), episode.end) for episode in rollout.episodes] == [
        (1, "done"),
        (3, "done"),
    ]
    assert [episode.completion.reward for episode in rollout.episodes] == [0.5, 1.5]
    assert not rollout.truncated.any()


def test_an_episode_that_hits_a_turn_or_length_limit_ends_and_records_which(run):
    rollout = run("endless", "floods", "too long", forfeit=False)
    ends = [
        (len(episode.turn_lengths), episode.end, episode.completion.reward) for episode in rollout.episodes
    ]
    assert ends == [(4, "out_of_turns", 2), (1, "out_of_room", 0.5), (0, "dropped", None)]
    assert rollout.turn_rewards.tolist() == [[0.5] * 4, [0.5, 0, 0, 0], [0] * 4]
    assert rollout.truncated.all() and not rollout.loss_mask(True).any()
    assert rollout.batch.loss_mask.sum(-1).tolist() == [
        sum(episode.turn_lengths) for episode in rollout.episodes
    ]

    for sent, received in zip(
        rollout.episodes, unpack_episodes(pack_episodes(rollout.episodes), rank=0), strict=True
    ):
        assert (received.end, received.entropy, received.seconds) == (sent.end, sent.entropy, sent.seconds)
        assert np.array_equal(received.logprobs, sent.logprobs) and received.turn_rewards == sent.turn_rewards
        assert [(s.tokens.tolist(), s.spans) for s in received.sequences] == [
            (s.tokens.tolist(), s.spans) for s in sent.sequences
        ]


def test_a_reply_that_is_cut_off_never_reaches_the_environment(run):
    episodes = run(*["endless"] * 6, max_new_tokens=1, forfeit=False).episodes
    assert {episode.end for episode in episodes} == {"cut_off"}
    assert [episode.completion.reward for episode in episodes] == [
        (len(e.turn_lengths) - 1) / 2 for e in episodes
    ]


@pytest.mark.parametrize(
    ("rule", "limit", "end", "reward"),
    [("endless", 1, "cut_off", 2), ("three turns", 1, "cut_off", 1.5), ("floods", 60, "out_of_room", 2)],
)
def test_a_cut_off_episode_sends_a_placeholder_reply_for_each_remaining_turn(run, rule, limit, end, reward):
    [episode] = run(rule, max_new_tokens=limit).episodes
    assert (episode.end, episode.completion.reward) == (end, reward)
    assert (len(episode.turn_rewards), sum(episode.turn_rewards)) == (len(episode.turn_lengths), reward)
    roles = [message["role"] for message in episode.completion.messages]
    assert roles.count("assistant") == len(episode.turn_lengths) < 3, "forfeited turns are not the model's"


def test_a_completion_records_the_prompt_from_reset_and_the_number_of_prompt_messages(run):
    begun = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "It is"}]
    continued = Example(1, (sequence([1], []),), begun, dialogue={"prompt": begun, "continues": True})
    first, second = (episode.completion for episode in run("", continued).episodes)
    assert first.example.prompt == "The task."
    assert second.messages[: second.prompt_messages] == begun[:1]


def test_an_environment_error_names_its_episode_and_the_next_rollout_works(run):
    with pytest.raises(
        EnvironmentFailed, match=r"In episode 0 of example 1: step\(\) in .* KeyError"
    ) as caught:
        run("endless", "fails")
    assert 'raise KeyError("no")' in "".join(traceback.format_exception(caught.value)), "for HYDRA_FULL_ERROR"
    with pytest.raises(
        EnvironmentFailed, match=r"KeyError.*\n.*hit a token limit.*'\.\.\.'.*rollout.forfeit=false"
    ):
        run("fails", max_new_tokens=1, temperature=1e-3)
    with pytest.raises(EnvironmentFailed, match="reset returned no text"):  # so a resume takes a fixed file
        run(" ")
    assert run("three turns").episodes[0].end == "done"


@pytest.mark.parametrize(
    ("groups", "ranks", "splits", "expected"),
    [
        (3, 2, True, "000011110000"),
        (2, 4, True, "00112233"),
        (2, 3, True, "00011122"),
        (1, 6, True, "0123"),
        (2, 4, False, "00001111"),
    ],
)
def test_a_prompts_episodes_are_split_across_ranks_only_if_a_rank_would_be_idle(
    groups, ranks, splits, expected
):
    assert "".join(map(str, assign_ranks(groups, 4, ranks, splits))) == expected
