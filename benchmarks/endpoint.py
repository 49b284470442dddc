"""Measure the CPU time that an agent's call costs the trainer, with many episodes at once.

Real agents run in the worker and call the real endpoint. Only the model is replaced, by an engine that
answers once every episode waits for it. The times are CPU times, and leave out the agents' own process.
"""

import random
import resource
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from agent_environment import random_words
from harness import build_model_parser, patch, print_table

from padless.agents.endpoint import Endpoint
from padless.batch import Example, Sequence
from padless.chat.agent_transcript import AgentTranscriptFactory
from padless.chat.tokenizer import ChatTokenizer, load_chat_tokenizer
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig, EnvConfig, ModelConfig, RolloutConfig
from padless.engines.interface import Request, Workload
from padless.envs.environments import Environments
from padless.envs.run_context import RunContext
from padless.parallel.ranks import Ranks
from padless.rollout.agent_episode import AgentEpisodes
from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator

AGENT = Path(__file__).with_name("endpoint_agent.py")
MAX_LENGTH = 1 << 17
REPLY_TOKENS = 32
# Each episode's calls, and the tokens of the system prompt and of each new message.
CASES = {
    "short": {"calls": 12, "system": 1000, "message": 100},
    "many calls": {"calls": 50, "system": 1000, "message": 100},
    "long": {"calls": 12, "system": 30_000, "message": 100},
}


class InstantEngine:
    """Gives every request the same reply, as soon as all episodes have a request waiting."""

    def __init__(self, reply: list[int], episodes: int) -> None:
        self._reply, self._episodes = reply, episodes
        self._waiting: list[Request] = []
        self.prompt_tokens = 0

    def session(self, workload: Workload) -> AbstractContextManager[None]:
        return nullcontext()

    def add_request(self, request: Request) -> None:
        request.ids, request.logprobs, request.ended = list(self._reply), [0.0] * len(self._reply), True
        self.prompt_tokens += len(request.prompt)
        self._waiting.append(request)

    @property
    def has_unfinished_requests(self) -> bool:
        return len(self._waiting) == self._episodes

    def step(self) -> list[Request]:
        finished, self._waiting = self._waiting, []
        return finished


def meter(owner: Any, name: str, totals: Counter[str], count: Callable[[Any], int] = lambda _: 0) -> None:
    """Add a method's CPU seconds to `totals[name]`, and the `count` of its results to `totals["tokens"]`."""
    method = getattr(owner, name)

    def metered(*arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        result = method(*arguments, **options)
        totals.update({name: time.thread_time() - start, "tokens": count(result)})
        return result

    patch(owner, name, metered)


def server_seconds(endpoint: Endpoint) -> float:
    """Return the CPU time that the endpoint's thread has used."""

    async def read() -> float:
        return time.thread_time()

    return endpoint._loop.start(read()).result()


def measure(model: str, episodes: int, case: dict[str, int]) -> list[str]:
    chat: ChatTokenizer = load_chat_tokenizer(ModelConfig(model), DataConfig())
    [reply] = chat.encode([random_words(random.Random(0), REPLY_TOKENS - 1) + chat.end_of_turn])
    engine, ranks = InstantEngine(reply, episodes), Ranks()
    cfg = EnvConfig("agent", str(AGENT), timeout=None, concurrency=episodes)
    prompt = Sequence(np.ones(1, np.int64), ())
    examples = [Example(index, (prompt,), "", case) for index in range(episodes)]
    with (
        closing(Endpoint(model, ranks)) as endpoint,
        closing(Environments(cfg, None, RunContext(chat, tuple(case), max_length=MAX_LENGTH))) as agents,
    ):
        transcripts = TranscriptFactory(chat, DataConfig(), None, None, [])
        run_agent = AgentEpisodes(endpoint, AgentTranscriptFactory(transcripts), print).run
        env = EnvSpec(agents, transcripts, case["calls"], MAX_LENGTH, run_agent=run_agent)
        generator = RolloutGenerator(engine, ranks, chat, RolloutConfig(), {"": env})
        totals: Counter[str] = Counter()
        meter(chat, "encode", totals, lambda texts: sum(map(len, texts)))
        meter(chat, "render", totals)
        start = time.process_time()
        rollout = generator.generate(examples, (0,), samples=1)
        seconds, http = time.process_time() - start, server_seconds(endpoint)

    assert all(episode.end == "done" for episode in rollout.episodes)
    calls = episodes * case["calls"]
    rest = seconds - http - totals["encode"] - totals["render"]
    return [
        *(f"{tokens / calls:,.0f}" for tokens in (engine.prompt_tokens, totals["tokens"])),
        *(f"{1000 * part / calls:.2f}" for part in (http, rest, totals["render"], totals["encode"])),
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}",
    ]


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=1000, help="at once (default: %(default)s)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print("Each figure is the mean for one call.")
    times = [f"{part}, ms" for part in ("HTTP", "Episode", "Chat template", "Tokenizer")]
    print_table(
        ["Case", "Prompt tokens", "Tokens tokenised", *times, "Peak GiB"],
        ([name, *measure(options.model, options.episodes, CASES[name])] for name in options.cases),
    )


if __name__ == "__main__":
    main()
