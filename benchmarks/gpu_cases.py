"""The cases of `gpu_cost.py` and `gpu_time.py`, and the command line and results table that they share.

A case is a model architecture, a batch, and what to run on it: an update, a decode step, or a whole RL step.
"""

import argparse
import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from agent_update import CALLS, Agent
from harness import DATA_HELP, SMOLLM2, build_parser, data_folder, print_table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from versus_cases import gsm8k_fewshot_prompts, gsm8k_solutions, hh_pairs
from vision_encoder import IMAGE_TOKENS, build_vision_encoder

from padless.batch import Batch, Sequence, Tokens
from padless.config import DistillLossConfig, DPOLossConfig, LoraConfig, PolicyLossConfig, RunConfig
from padless.divergence import Divergence
from padless.engines.interface import Engine, Request, Workload
from padless.engines.local.select_decoder import COMPILED, DecoderChoice
from padless.learner import Learner
from padless.losses import (
    divergence_loss,
    dpo_loss,
    pair_weights,
    policy_loss,
    sft_loss,
    token_weights,
    top_quantile,
)
from padless.parallel.ranks import Ranks
from padless.rollout.generator import assign_ranks
from padless.selftest.cost.generation import ScriptedRequest
from padless.selftest.cost.learners import H100Run
from padless.selftest.models import PreparedModel

GROUP_SIZE, PAIRS, PROMPTS = 8, 128, 32  # as in a step of the recipes with their default settings
MAX_NEW_TOKENS = 2048
DECODE_TOKENS = 256  # the most that a decode case adds to a row
NARROW = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
STOP_IDS = range(1)  # the engine looks for these, but a scripted request ends by its length


def build_config(model_type: str, vocab_size: int, *sizes: int, tied: bool = False, **others: Any) -> Any:
    """Return a transformers config. `sizes` are the values of the keys in `names` below, in order."""
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    settings = dict(zip(names.split(), sizes, strict=True)) | others
    return AutoConfig.for_model(model_type, vocab_size=vocab_size, tie_word_embeddings=tied, **settings)


QWEN3_06B = build_config("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, tied=True)
QWEN3_8B = build_config("qwen3", 151936, 4096, 12288, 36, 32, 8, 128)
OLMOE_7B = build_config("olmoe", 50304, 2048, 1024, 16, 16, 16, 128, num_experts=64, num_experts_per_tok=8)
QWEN35_08B = build_config(
    "qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, tied=True, linear_num_value_heads=16
)
GEMMA3_1B = build_config("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, tied=True, sliding_window=512)
GPT_OSS_20B = build_config("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32)
QWEN3_30B = build_config("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128)  # 8 of 128 experts of width 768


class RandomTokens:
    """A seeded source of random token ids and sequence lengths."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def tokens(self, count: Any) -> Tokens:
        return self.rng.integers(0, 50_000, int(count), dtype=np.int32)

    def lengths(self, count: int, mean: float, sigma: float, maximum: int = 4096) -> Any:
        """Return `count` lengths from a log-normal distribution with the given mean."""
        return np.clip(self.rng.lognormal(np.log(mean) - sigma**2 / 2, sigma, count), 2, maximum).astype(int)

    def group(self, prompt: Tokens, lengths: Any) -> list[Sequence]:
        """Return one sequence for each length: `prompt`, followed by a random reply of that length."""
        return [Sequence(np.append(prompt, self.tokens(length)), len(prompt)) for length in lengths]


def even_rows(_: Path | None, rows: int = 16, length: int = 1024) -> Batch:
    """Return a batch of random rows of `length` tokens each."""
    return Batch.of([Sequence(row, 1)] for row in RandomTokens().tokens(rows * length).reshape(rows, length))


def uneven_rows(_: Path | None, ranks: int = 8) -> Batch:
    """Return a batch of random rows of varied lengths, with 16 rows and 16,384 tokens for each rank."""
    random = RandomTokens()
    lengths = random.lengths(16 * ranks, 1024, 0.5)
    ends = np.round(lengths.cumsum() * ranks * 16384 / lengths.sum()).astype(int)
    return Batch.of([Sequence(row, 1)] for row in np.split(random.tokens(ends[-1]), ends[:-1]))


def rows_in_progress(_: Path | None, rows: int) -> Batch:
    """Return random rows with no common prefix, of 1,000 tokens on average, for a decode step to continue."""
    random = RandomTokens()
    return Batch.of([Sequence(random.tokens(n), 1)] for n in random.lengths(rows, 1000, 0.5, MAX_NEW_TOKENS))


def short_prompts(_: Path | None, prompts: int = 8) -> Batch:
    """Return groups with prompts of 150 tokens and replies of 1,000 tokens on average."""
    random = RandomTokens()
    return Batch.of(
        random.group(random.tokens(150), random.lengths(GROUP_SIZE, 1000, 0.5, MAX_NEW_TOKENS))
        for _ in range(prompts)
    )


def long_documents(_: Path | None) -> Batch:
    """Return 2 groups, with prompts of 20,000 tokens and replies of 500 tokens on average."""
    random = RandomTokens()
    return Batch.of(
        random.group(random.tokens(20_000), random.lengths(GROUP_SIZE, 500, 0.5)) for _ in range(2)
    )


def image_questions(_: Path | None, prompts: int, replies: int) -> Batch:
    """Return groups whose prompts are one image and 40 tokens, with replies of 200 tokens on average."""
    random = RandomTokens()
    starts = (random.tokens(IMAGE_TOKENS + 40) for _ in range(prompts))
    return Batch.of(
        (random.group(start, random.lengths(replies, 200, 0.5)) for start in starts), replies == 2
    )


def agent_calls(_: Path | None, agent: Agent) -> Batch:
    """Return 4 groups of the episodes that `agent_update.py` describes."""
    return agent.batch(groups=4)


def preference_pairs(data: Path | None) -> Batch:
    """Return a batch of HH-RLHF pairs or, without `data`, random pairs of similar lengths."""
    if data:
        rows = islice(hh_pairs(data), PAIRS)
        return Batch.of(
            tokenise_groups((row["prompt"], [row["chosen"], row["rejected"]]) for row in rows), paired=True
        )
    random = RandomTokens()
    header, prompts = random.tokens(24), random.lengths(PAIRS, 125, 0.9)
    starts = (np.append(header, random.tokens(length)) for length in prompts)
    return Batch.of((random.group(start, random.lengths(2, 46, 0.85)) for start in starts), paired=True)


def fewshot_groups(data: Path | None, prompts: int = PROMPTS) -> Batch:
    """Return groups whose prompts are three solved GSM8K problems and a question.

    Solutions of other problems stand in for the completions. Without `data`, the tokens are random and the
    lengths are similar.
    """
    if data:
        solutions = (row["completion"] for row in gsm8k_solutions(data))
        rows = islice(gsm8k_fewshot_prompts(data), prompts)
        return Batch.of(tokenise_groups((row["prompt"], list(islice(solutions, GROUP_SIZE))) for row in rows))
    random = RandomTokens()
    examples, questions = random.tokens(606), random.lengths(prompts, 72, 0.35)
    starts = (np.append(examples, random.tokens(length)) for length in questions)
    return Batch.of(random.group(start, random.lengths(GROUP_SIZE, 128, 0.42)) for start in starts)


def tokenise_groups(groups: Any) -> list[list[Sequence]]:
    """Tokenise each `(messages, replies)` into a group of sequences, with SmolLM2's tokenizer."""
    tokenizer, sequences = AutoTokenizer.from_pretrained(SMOLLM2), []
    for messages, replies in groups:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = ([*prompt, *tokenizer.encode(reply), tokenizer.eos_token_id] for reply in replies)
        sequences.append([Sequence(np.array(tokens, dtype=np.int32), len(prompt)) for tokens in ids])
    return sequences


# A function that builds any further models, and returns the update to count or time.
PrepareUpdate = Callable[[H100Run, Learner, Batch], Callable[[], object]]


def sft(_: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """Return a function that runs one SFT update."""
    return partial(policy.update, batch, sft_loss, weights=token_weights(batch.loss_mask))


def dpo(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """Return a function that scores the batch with a reference model and runs one DPO update."""
    reference, loss = run.frozen(), partial(dpo_loss, cfg=DPOLossConfig())
    columns: dict[str, Any] = {"weights": pair_weights(len(batch)), "mask": batch.loss_mask}
    return lambda: policy.update(batch, loss, reference=reference.score(batch).sum(-1), **columns)


def grpo(run: H100Run, policy: Learner, batch: Batch) -> Callable[..., object]:
    """Return a function that runs one policy-gradient update, without a reference model."""
    columns: dict[str, Any] = {
        "weights": token_weights(batch.loss_mask),
        "advantages": torch.ones(len(batch)),
    }
    loss = partial(policy_loss, cfg=getattr(run.cfg, "loss", PolicyLossConfig()))
    return partial(policy.update, batch, loss, **columns)


def grpo_with_entropy(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """Return a function that runs one policy-gradient update with an entropy bonus."""
    return partial(
        grpo(run, policy, batch), with_entropy=True, entropy_weights=token_weights(batch.loss_mask)
    )


def grpo_on_top_entropy(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """Return a function that scores the entropy, and updates on the tokens with the highest."""
    update, mask = grpo(run, policy, batch), batch.loss_mask
    return lambda: update(
        advantages=top_quantile(policy.score(batch, with_entropy=True)[1], mask, 0.2).float()
    )


@dataclass
class WithReference(RunConfig):
    """A run with a KL penalty, whose memory estimate therefore includes a reference model."""

    loss: PolicyLossConfig = field(default_factory=lambda: PolicyLossConfig(beta=0.04))


def grpo_with_reference(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """Return a function that scores the batch with a reference model and runs one policy-gradient update."""
    reference, update = run.frozen(), grpo(run, policy, batch)
    return lambda: update(reference=reference.score(batch))


def distill(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
    """Return a function that runs one reverse-KL update, including the pass of a Qwen3-8B-sized teacher."""
    against = Divergence.of(run.frozen(QWEN3_8B), DistillLossConfig("reverse_kl"))
    return partial(
        policy.update, batch, divergence_loss, against=against, weights=token_weights(batch.loss_mask)
    )


def with_images(prepare_update: PrepareUpdate, models: int) -> PrepareUpdate:
    """Return `prepare_update` with a frozen vision encoder's work on each prompt's image added.

    padless encodes an image once. The peer encodes it for each sequence, in each of the update's `models`.
    """

    def prepare(run: H100Run, policy: Learner, batch: Batch) -> Callable[[], object]:
        encode, update = build_vision_encoder(run.ranks.device), prepare_update(run, policy, batch)

        def encode_and_update() -> object:
            is_peer = policy.layout.name == "packed"
            for _ in range(models * len(batch) if is_peer else len(set(batch.groups))):
                encode()
            return update()

        return encode_and_update

    return prepare


@dataclass(frozen=True)
class Case:
    """One benchmark case: a model architecture, a batch, an update and a number of ranks."""

    model_config: Any
    build_batch: Callable[[Path | None], Batch]  # takes the `--data` folder, if there is one
    prepare_update: PrepareUpdate = sft
    ranks: int = 1
    has_peer: bool = False  # whether to also run padding=packed, which differs only if prefixes are shared
    cfg: RunConfig = field(default_factory=RunConfig)
    # "decode" is one decode step that continues the batch's rows. "step" generates the batch, then updates.
    kind: Literal["update", "decode", "step"] = "update"


def select_decoder(config: Any, ranks: Ranks, compiles: bool) -> DecoderChoice:
    """Return the decoder that the start-up checks choose for a model on the device of `ranks`.

    The checks need real values. They run on a tiny model with the same attention layers, in seconds.
    """
    config = copy.deepcopy(config)
    config.update({name: size for name, size in NARROW.items() if hasattr(config, name)})
    torch.manual_seed(0)
    decoder = PreparedModel(AutoModelForCausalLM.from_config(config).eval(), ranks, torch.bfloat16).decoder
    return decoder.using(COMPILED, compiled=True) if compiles else decoder


def scripted_requests(batch: Batch, rank: int = 0, ranks: int = 1) -> list[Request]:
    """Return one rank's requests for generating `batch`. Each reply ends at the length that it has there."""
    owners = assign_ranks(len(batch) // GROUP_SIZE, GROUP_SIZE, ranks, splits_groups=True)
    rows = zip(batch.sequences, batch.response_lengths.tolist(), owners)
    return [
        ScriptedRequest(row.tokens[:-length], seed, MAX_NEW_TOKENS, 1.0, length=length)
        for seed, (row, length, owner) in enumerate(rows)
        if owner == rank
    ]


@contextmanager
def decoding(engine: Engine, batch: Batch) -> Iterator[Callable[[], range]]:
    """Prefill the rows of `batch`, and provide a function that continues them by one burst of decode steps.

    The function returns the positions, in the completions, of the tokens that it sampled.
    """
    requests = [
        ScriptedRequest(row.tokens, seed, DECODE_TOKENS, 1.0, length=DECODE_TOKENS)
        for seed, row in enumerate(batch.sequences)
    ]

    def run_burst() -> range:
        first = len(requests[0].ids)
        engine.step()
        ends = {len(request.ids) for request in requests}
        if len(ends) > 1 or first in ends:
            raise RuntimeError("Not all rows decoded. The KV cache is too small, or they have all finished.")
        return range(first, ends.pop())

    with engine.session(Workload(len(requests), batch.longest + DECODE_TOKENS)):
        for request in requests:
            engine.add_request(request)
        run_burst()
        yield run_burst


def decode_step(model_config: Any, build_batch: Callable[..., Batch], **sizes: int) -> Case:
    """Return the case of one decode step, with a KV cache that holds every row."""
    return Case(model_config, partial(build_batch, **sizes), kind="decode")


def whole_step(model_config: Any, ranks: int) -> Case:
    """Return the case of a GRPO step with a reference model, on 64 prompts with 8 replies each."""
    batch = partial(short_prompts, prompts=64)
    return Case(model_config, batch, grpo_with_reference, ranks, ranks == 1, WithReference(), "step")


WITH_LORA = RunConfig(lora=LoraConfig(rank=16))
CASES = {
    "sft_0.6b": Case(QWEN3_06B, even_rows),
    "sft_8b": Case(QWEN3_8B, uneven_rows, ranks=8),
    "dpo_0.6b": Case(QWEN3_06B, preference_pairs, dpo, has_peer=True),
    "fewshot_0.6b": Case(QWEN3_06B, fewshot_groups, grpo, has_peer=True),
    "short_prompts_0.6b": Case(QWEN3_06B, short_prompts, grpo, has_peer=True),
    "entropy_0.6b": Case(QWEN3_06B, short_prompts, grpo_with_entropy),
    "top_entropy_0.6b": Case(QWEN3_06B, short_prompts, grpo_on_top_entropy),
    "distill_0.6b": Case(QWEN3_06B, even_rows, distill),
    "lora_8b": Case(QWEN3_8B, partial(uneven_rows, ranks=1), cfg=WITH_LORA),
    "hybrid_0.8b": Case(QWEN35_08B, partial(fewshot_groups, prompts=8), grpo, has_peer=True),
    "experts_7b": Case(OLMOE_7B, uneven_rows, ranks=8),
    "documents_1b": Case(GEMMA3_1B, long_documents, grpo, has_peer=True),
    "agent_0.6b": Case(QWEN3_06B, partial(agent_calls, agent=Agent()), grpo, has_peer=True),
    "agent_joined_0.6b": Case(
        QWEN3_06B, partial(agent_calls, agent=Agent(delegates_after=0)), grpo, has_peer=True
    ),
    "agent_same_calls_0.6b": Case(
        QWEN3_06B, partial(agent_calls, agent=Agent(CALLS, reasoning=100)), grpo, has_peer=True
    ),
    "grpo_vision_8b": Case(
        QWEN3_8B,
        partial(image_questions, prompts=4, replies=GROUP_SIZE),
        with_images(grpo, models=1),
        has_peer=True,
        cfg=WITH_LORA,
    ),
    "dpo_vision_8b": Case(
        QWEN3_8B,
        partial(image_questions, prompts=16, replies=2),
        with_images(dpo, models=2),
        has_peer=True,
        cfg=WITH_LORA,
    ),
    "decode_0.6b": decode_step(QWEN3_06B, even_rows, rows=512, length=600),
    "decode_windows_1b": decode_step(GEMMA3_1B, rows_in_progress, rows=512),
    "decode_sinks_20b": decode_step(GPT_OSS_20B, rows_in_progress, rows=256),
    "decode_experts_30b": decode_step(QWEN3_30B, rows_in_progress, rows=64),
    "grpo_0.6b": whole_step(QWEN3_06B, ranks=1),
    "grpo_8b": whole_step(QWEN3_8B, ranks=8),
}


Result = dict[str, Any]  # one case's entry in the JSON output


def build_case_parser(description: str | None, cases: list[str]) -> argparse.ArgumentParser:
    """Return a parser with the options that `gpu_cost.py` and `gpu_time.py` share."""
    parser = build_parser(description)
    parser.add_argument("--json", type=Path, help="the file to write the results to")
    parser.add_argument("--data", type=data_folder, help=DATA_HELP)
    parser.add_argument("--case", choices=cases, nargs="+", default=cases, help="run only these cases")
    parser.add_argument("--profile", action="store_true", help="print each case's slowest kernels")
    return parser


def format_cell(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if isinstance(value, int) or value >= 100 else 1}f}"


def run_cases(
    arguments: argparse.Namespace, measure: Callable[[Case], Result], columns: dict[str, str]
) -> None:
    """Measure each selected case, print its table row, and write the JSON file if one was requested.

    `columns` maps each table heading to a key of the result.
    """
    results = {}

    def run_case(name: str) -> list[str]:
        results[name] = result = measure(CASES[name])
        if arguments.json:  # after each case, so that a failure loses no earlier result
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
        packed = result.get("peer_milliseconds")
        cells = [format_cell(result.get(key)) for key in columns.values()]
        return [name, *cells, f"{packed / result['milliseconds']:.2f}x" if packed else ""]

    print_table(["Case", *columns, "Speed-up over packed"], map(run_case, arguments.case))
