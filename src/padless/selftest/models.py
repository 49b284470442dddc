"""Small models with random weights, and helpers that train them and generate from them outside a run."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from padless.batch import Sequence, Tokens
from padless.config import OptimizerConfig, RolloutConfig
from padless.engines.interface import Engine, Request, Workload, derive_seed
from padless.engines.local.engine import LocalEngine
from padless.engines.local.select_decoder import DecoderChoice, accelerate_decoder
from padless.layout.plan import Planner
from padless.learner import Learner
from padless.model.compile import Compiler, check_compiled
from padless.model.fsdp import ParallelModel, ReplicatedModel
from padless.model.heads import Policy
from padless.model.memory_estimate import MAX_TOKEN_BUDGET
from padless.model.select_kernels import FastPathChecks
from padless.model.vision.self_check import ImageRun
from padless.optim import Optimizer
from padless.parallel.ranks import Ranks
from padless.run.startup_checks import select_fast_paths

MAX_POSITIONS = 2048
SMALL = {
    "vocab_size": 264,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,  # large enough that a wrong attention mask changes the output
}


def random_tokens(rng: np.random.Generator, count: Any) -> Tokens:
    return rng.integers(1, 256, int(count))


def random_model(model_type: str, **settings: Any) -> Any:
    """Return a transformers model of the type, with the same random weights on every call."""
    tokens = {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, max_position_embeddings=MAX_POSITIONS, **tokens, **settings)
    capped = getattr(config, "attn_logit_softcapping", None)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager" if capped else None).eval()


@dataclass(frozen=True)
class _NullDetokenizer:
    """A detokenizer for a model without a tokenizer. It holds the stop ids, and decodes everything to ""."""

    stop_ids: frozenset[int]

    def decode(self, ids: list[int]) -> str:
        return ""


class PreparedModel:
    """A copy of a model on the device, set up for training and generation as a real run would set it up."""

    def __init__(self, model: Any, ranks: Ranks, dtype: torch.dtype, images: ImageRun | None = None) -> None:
        self.checks, policy = FastPathChecks(ranks), Policy(copy.deepcopy(model), None)
        paths = select_fast_paths(
            policy, self.checks, dtype, MAX_POSITIONS, decodes=True, keep_logits=True, images=images
        )
        assert paths.decoder
        self.layout, self.weights = paths.layout, ReplicatedModel(policy, ranks, dtype)
        self._select_decoder = partial(
            accelerate_decoder, paths.decoder, paths.probe, self.checks, self.weights
        )
        self.decoder = self._select_decoder()
        self.optimizer = Optimizer(self.weights, OptimizerConfig(lr=0.0, beta1=0.0), max_grad_norm=None)

    def compile(self) -> None:
        """Compile the model. If its results then differ from eager mode's, revert and raise `Unsupported`."""
        module = self.weights.module
        module.compiler = Compiler(module)
        try:
            check_compiled(self.weights, self.layout, MAX_TOKEN_BUDGET, MAX_POSITIONS)
        except BaseException:
            module.compiler = None
            raise
        self.decoder = self._select_decoder()

    def learner(self, planner: Planner) -> Learner:
        """Wrap the model in a `Learner` (which scores and trains it) whose updates change no weight.

        The optimizer's learning rate and beta1 are 0, so after an update Adam's first moment is the gradient.
        """
        return Learner(self.weights, planner, replace(self.layout, name=planner.layout), self.optimizer)

    def engine(self, decoder: DecoderChoice, stop_ids: range, **settings: Any) -> LocalEngine:
        return build_engine(self.weights, decoder, stop_ids, **settings)


def build_engine(
    weights: ParallelModel[Policy], decoder: DecoderChoice, stop_ids: range, **settings: Any
) -> LocalEngine:
    """Return a local engine for a model without a tokenizer. `settings` are keys of `rollout`."""
    return LocalEngine(weights, decoder, _NullDetokenizer(frozenset(stop_ids)), RolloutConfig(**settings))


def build_requests(
    prompts: Iterable[Tokens | list[int]], samples: int, max_new_tokens: int, temperature: float = 1.0
) -> list[Request]:
    """Return `samples` generation requests for each prompt, each with a seed of its own."""
    return [
        Request(np.array(prompt, dtype=np.int64), derive_seed(0, index, sample), max_new_tokens, temperature)
        for index, prompt in enumerate(prompts)
        for sample in range(samples)
    ]


def run_requests(engine: Engine, requests: list[Request]) -> list[Request]:
    """Generate until all requests have finished, and return them."""
    with engine.session(Workload(len(requests), max(len(r.prompt) + r.max_new_tokens for r in requests))):
        for request in requests:
            engine.add_request(request)
        while engine.has_unfinished_requests:
            engine.step()
    return requests


def request_to_sequence(request: Request) -> Sequence:
    """Return a finished request's prompt and completion as one sequence."""
    return Sequence(np.concatenate([request.prompt, request.ids], dtype=np.int64), len(request.prompt))
