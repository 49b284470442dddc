"""The cases of `versus_trl.py`: their rows, their sizes, and TRL's settings for each."""

import gzip
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from agent_environment import Environment, words
from harness import DEVICE, SMOLLM2, read_jsonl
from transformers import AutoTokenizer

Row = dict[str, Any]

ON_GPU = DEVICE == "cuda"
BATCH_SCALE = 4 if ON_GPU else 1
SYSTEM_TOKENS = 600  # of the agent's system turn, with the tool's schema
DOCUMENT_TOKENS = 1500
# On a GPU transformers would fetch kernels from the Hub. TRL gets Liger's, which need no network.
MODEL_SETTINGS = {"dtype": "float32", "use_kernels": False}
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def user_turn(text: str) -> list[Row]:
    return [{"role": "user", "content": text}]


def gsm8k_solutions(data: Path) -> Iterator[Row]:
    for problem in read_jsonl(data / "gsm8k_train.jsonl"):
        yield {"prompt": user_turn(problem["question"]), "completion": problem["answer"]}


def gsm8k_prompts(data: Path) -> Iterator[Row]:
    for row in gsm8k_solutions(data):
        yield {"prompt": row["prompt"]}


def gsm8k_fewshot_prompts(data: Path) -> Iterator[Row]:
    problems = read_jsonl(data / "gsm8k_train.jsonl")
    worked = "".join(f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in problems[-3:])
    for problem in problems[:-3]:
        yield {"prompt": user_turn(f"{worked}Question: {problem['question']}\nAnswer:")}


def gsm8k_documents(data: Path) -> Iterator[Row]:
    """Worked problems end to end, none of them in two documents."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    ids: list[int] = []
    for problem in read_jsonl(data / "gsm8k_train.jsonl"):
        ids += tokenizer.encode(f"{problem['question']}\n{problem['answer']}\n\n")
        if len(ids) >= DOCUMENT_TOKENS:
            document, ids = tokenizer.decode(ids[:DOCUMENT_TOKENS]), []
            yield {"prompt": user_turn(f"{document}\n\nWrite a long summary of the problems above.")}


def tool_template() -> Path:
    """Qwen2.5's, since SmolLM2's has no tools. Both models mark their turns in the same way."""
    return Path(str(distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")))


def agent_tasks(data: Path) -> Iterator[Row]:
    bare = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(
        [{"role": "system", "content": "Rules:"}],
        tools=[Environment().search],
        chat_template=tool_template().read_text(encoding="utf-8"),
    )
    rules = f"Rules: {words(random.Random(0), SYSTEM_TOKENS - len(bare['input_ids']))}"
    for row in gsm8k_prompts(data):
        yield {"prompt": [{"role": "system", "content": rules}, *row["prompt"]]}


def dialogue_turns(dialogue: str) -> list[Row]:
    _, *parts = re.split(r"\n\n(Human|Assistant):", dialogue)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[name], "content": text.strip()} for name, text in zip(parts[::2], parts[1::2])]


def hh_pairs(data: Path) -> Iterator[Row]:
    with gzip.open(data / "hh_harmless_test.jsonl.gz", "rt", encoding="utf-8") as lines:
        for pair in map(json.loads, lines):
            *history, chosen = dialogue_turns(pair["chosen"])
            *rejected_history, rejected = dialogue_turns(pair["rejected"])
            if history == rejected_history and chosen["content"] and rejected["content"]:
                yield {"prompt": history, "chosen": chosen["content"], "rejected": rejected["content"]}


def microbatch(size: int, **settings: Any) -> Row:
    return {"per_device_train_batch_size": size, **settings}


@dataclass(frozen=True)
class Case:
    recipe: str
    read_rows: Callable[[Path], Iterator[Row]]
    batch_size: int  # rows, pairs or prompts a step
    trl_on_cpu: list[Row]  # the fastest settings found, then the runners-up
    trl_on_gpu: list[Row]  # likewise on an H100 for SFT and DPO, and otherwise the largest that should fit
    goal: float | None = None  # times TRL's speed, in fp32 on a CPU, with no more memory
    steps: int = 3  # timed ones, unless `--steps` says otherwise
    max_new_tokens: int = 256 if ON_GPU else 48
    overrides: tuple[str, ...] = ()  # padless's
    is_agent: bool = False
    is_hybrid: bool = False
    teacher: str | None = None

    @property
    def trl_candidates(self) -> list[Row]:
        return self.trl_on_gpu if ON_GPU else self.trl_on_cpu


# Can prefill a common start once. In bf16 it casts the trained weights too, so compare it in fp32 only.
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 128},
}
PADDING_FREE = {
    "padding_free": True,
    "model_init_kwargs": MODEL_SETTINGS | {"attn_implementation": "flex_attention"},
}
PAGED_AGENT = CONTINUOUS_BATCHING | {
    "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 768, "max_batch_tokens": 128}
}
CASES = {
    "sft": Case(
        "sft",
        gsm8k_solutions,
        16 * BATCH_SCALE,
        trl_on_cpu=[microbatch(2, padding_free=True), microbatch(2), microbatch(4)],
        trl_on_gpu=[microbatch(64, **PADDING_FREE), microbatch(64), microbatch(32)],
        goal=1.2,
    ),
    "dpo": Case(
        "dpo",
        hh_pairs,
        8 * BATCH_SCALE,
        trl_on_cpu=[microbatch(1), microbatch(2)],
        trl_on_gpu=[microbatch(32), microbatch(16), microbatch(8)],
        goal=2.4,
    ),
    "grpo": Case(
        "grpo",
        gsm8k_prompts,
        2 * BATCH_SCALE,
        trl_on_cpu=[microbatch(4), microbatch(4, cache_implementation="static"), microbatch(8)],
        trl_on_gpu=[microbatch(32), microbatch(64), microbatch(16)],
        goal=2.8,
    ),
    "grpo_fewshot": Case(
        "grpo",
        gsm8k_fewshot_prompts,
        2 * BATCH_SCALE,
        trl_on_cpu=[microbatch(2), microbatch(2, **CONTINUOUS_BATCHING), microbatch(1), microbatch(4)],
        trl_on_gpu=[microbatch(16), microbatch(32), microbatch(8)],
        goal=10,
    ),
    "grpo_document": Case(
        "grpo",
        gsm8k_documents,
        BATCH_SCALE,
        trl_on_cpu=[microbatch(1), microbatch(1, **CONTINUOUS_BATCHING), microbatch(2)],
        trl_on_gpu=[microbatch(8), microbatch(16), microbatch(4)],
        goal=6,
        steps=2,
        max_new_tokens=32,
        overrides=("microbatch.max_tokens=512",),
    ),
    "dpo_hybrid": Case(
        "dpo",
        hh_pairs,
        8 * BATCH_SCALE,
        trl_on_cpu=[microbatch(1), microbatch(2)],
        trl_on_gpu=[microbatch(8), microbatch(16), microbatch(4)],
        goal=2.5,
        is_hybrid=True,
    ),
    "grpo_hybrid": Case(
        "grpo",
        gsm8k_fewshot_prompts,
        2 * BATCH_SCALE,
        trl_on_cpu=[microbatch(2), microbatch(1), microbatch(4)],
        trl_on_gpu=[microbatch(16), microbatch(32), microbatch(8)],
        goal=7,
        steps=2,
        is_hybrid=True,
    ),
    "reward_model": Case(
        "reward_model",
        hh_pairs,
        8 * BATCH_SCALE,
        trl_on_cpu=[microbatch(1), microbatch(2), microbatch(4)],
        trl_on_gpu=[microbatch(16), microbatch(8)],
        goal=2,
        steps=5,
    ),
    "distill": Case(
        "distill",
        gsm8k_fewshot_prompts,
        8 * BATCH_SCALE,
        trl_on_cpu=[
            microbatch(1),  # all are alike in time, and this takes the least memory
            microbatch(2),
            microbatch(4),
            microbatch(2, cache_implementation="static"),
            microbatch(2, generation_kwargs={"prefill_chunk_size": 128}),
        ],
        trl_on_gpu=[microbatch(16), microbatch(32), microbatch(8)],
        goal=3.5,
        steps=2,
        overrides=("microbatch.max_tokens=1024",),  # as fast as the default, which takes more memory than TRL
        teacher=TEACHER,
    ),
    "agent": Case(
        "grpo",
        agent_tasks,
        2 * BATCH_SCALE,
        trl_on_cpu=[
            microbatch(1),
            microbatch(1, **PAGED_AGENT),
            microbatch(1, cache_implementation="static"),
            microbatch(2),
        ],
        trl_on_gpu=[microbatch(8), microbatch(16), microbatch(4)],
        is_agent=True,
    ),
}
