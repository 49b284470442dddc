"""Rollouts whose replies follow a script, so that they need no model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from padless.batch import Example
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig, RewardConfig, RolloutConfig
from padless.parallel.ranks import Ranks
from padless.rewards.combined import load_rewards
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator
from tests.building import sequence
from tests.chat.episodes import chat_of

MAX_LENGTH = 2000


class ScriptedEngine:
    """A generation engine that gives `replies` turn by turn, and then repeats the last one."""

    def __init__(self, chat, replies):
        self.chat, self.replies, self.finished = chat, replies, []

    def session(self, load):
        return nullcontext()

    def add_request(self, request):
        turn = self.chat.decode(request.prompt.tolist()).count("<|im_start|>assistant") - 1
        request.ids = self.chat.encode([self.replies[min(turn, len(self.replies) - 1)] + "<|im_end|>"])[0]
        request.logprobs, request.ended = [0.0] * len(request.ids), True
        self.finished.append(request)

    @property
    def has_unfinished_requests(self):
        return bool(self.finished)

    def step(self):
        finished, self.finished = self.finished, []
        return finished


def run_episodes(environments, rows, replies=("Hi",), samples=1, functions=()):
    """Return the episodes, and their scores from the named reward functions in the environment's file."""
    chat = chat_of("chatml_tools")
    config = (
        RewardConfig({"file": 1.0}, environments.cfg.path, list(functions)) if functions else RewardConfig()
    )
    rewards = load_rewards(config, environments=environments, required=False)
    with ThreadPoolExecutor(1) as scorer:
        agent = EnvSpec(
            environments,
            TranscriptFactory(chat, DataConfig(), environments.tools, None, []),
            max_turns=3,
            max_length=MAX_LENGTH,
            score_instances=rewards.reads_instances
            and (lambda completions: scorer.submit(rewards.score_instances, completions, 0)),
            scores_groups=rewards.reads_groups_of_instances,
        )
        source = RolloutGenerator(
            ScriptedEngine(chat, replies), Ranks(), chat, RolloutConfig(max_new_tokens=500), {"": agent}
        )
        examples = [Example(n, (sequence([1], []),), "Play.", row) for n, row in enumerate(rows)]
        episodes = source.generate(examples, (0,), samples).episodes
    return episodes, rewards([each.completion for each in episodes if each.end != "dropped"])
