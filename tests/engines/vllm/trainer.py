"""A `VllmEngine` around a tiny policy, in the test's own process."""

from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import EngineConfig, LoraConfig, ModelConfig, RolloutConfig, RunConfig
from padless.engines.vllm.checks import ServerRequirements
from padless.engines.vllm.engine import VllmEngine
from padless.layout.inputs import Layout
from padless.learner import Learner
from padless.model.heads import Policy
from padless.model.identity import identify_model
from padless.model.lora.apply import add_lora
from padless.rollout.generator import RolloutGenerator
from padless.run.rollouts import probe_logprobs
from padless.selftest import oracle
from tests.building import examples_of, learner_of, ranks

HEAT = 0.7
EXAMPLES = examples_of([[1, 40, 41, 42], [1, 50, 51], [1, 60, 61, 62, 63]])


@dataclass
class Client:
    policy: Learner
    generator: RolloutGenerator = None
    steps: int = 0

    @property
    def engine(self):
        return self.generator.engine

    def train(self):
        """Change the weights, as a training step would."""
        noise = torch.Generator().manual_seed(self.steps)
        for master in self.policy.weights.masters.values():
            master.data += 0.02 * torch.randn(master.shape, generator=noise)
        self.policy.weights.refresh()
        self.steps += 1

    def generate(self, **options):
        return self.generator.generate(EXAMPLES, (0,), **options)

    def assert_on_policy(self, rollout):
        """Compare with the unmodified model, one sequence at a time."""
        module = self.policy.weights.module
        module.model.set_attn_implementation("eager")
        for episode in rollout.episodes:
            expected = oracle.logprobs(module.model, episode.sequences[0], HEAT).detach()
            np.testing.assert_allclose(episode.logprobs, expected, atol=1e-3)
            assert episode.versions == (self.steps,)


@contextmanager
def connected(url, model_folder, scratch, rank=0, stop=(), said=None, **settings):
    cfg = RunConfig(
        model=ModelConfig(str(model_folder)),
        lora=LoraConfig(rank),
        rollout=RolloutConfig(group_size=2, temperature=HEAT, max_new_tokens=4, stop=list(stop)),
        engine=EngineConfig("vllm", url, **{"timeout": 60} | settings),
    )
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    if rank:
        add_lora(model, cfg.lora, seed=0)
    chat = load_chat_tokenizer(cfg.model, cfg.data)
    client = Client(learner_of(Policy(model, None, HEAT), Layout("per_microbatch", 0)))
    expected = ServerRequirements.from_model(
        identify_model(cfg.model), 40, chat, cfg.rollout.stop, model.config.vocab_size
    )
    engine = VllmEngine(
        cfg,
        client.policy.weights,
        expected,
        lambda: probe_logprobs(client.policy, expected.probe),
        lambda: client.steps,
        scratch / "copies",
    )
    with closing(engine):
        engine.connect(True, said or print)
        client.generator = RolloutGenerator(engine, ranks(), chat, cfg.rollout)
        yield client


def replies(rollout):
    return [episode.completion.ids for episode in rollout.episodes]
