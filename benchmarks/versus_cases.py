"""The cases of `versus_trl.py`: the data readers, batch sizes and TRL settings of each."""

import base64
import gzip
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from agent_environment import Environment, random_words
from harness import DEVICE, SMOLLM2, read_jsonl
from transformers import AutoTokenizer

from padless.data.shapes import Shape, choose_shapes, draw_picture

Row = dict[str, Any]

ON_GPU = DEVICE == "cuda"
BATCH_SCALE = 4 if ON_GPU else 1
SYSTEM_TOKENS = 600  # the length of the agent's system turn, including the tool's schema
DOCUMENT_TOKENS = 1500
# On a GPU, transformers would download kernels from the Hub. TRL uses Liger's, which need no network.
MODEL_SETTINGS = {"dtype": "float32", "use_kernels": False}
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def user_turn(text: str) -> list[Row]:
    return [{"role": "user", "content": text}]


def gsm8k_solutions(data: Path) -> Iterator[Row]:
    """Yield GSM8K's training problems as rows with a prompt and a completion."""
    for problem in read_jsonl(data / "gsm8k_train.jsonl"):
        yield {"prompt": user_turn(problem["question"]), "completion": problem["answer"]}


def gsm8k_prompts(data: Path) -> Iterator[Row]:
    for row in gsm8k_solutions(data):
        yield {"prompt": row["prompt"]}


def gsm8k_fewshot_prompts(data: Path) -> Iterator[Row]:
    """Yield GSM8K prompts that all start with the same three solved problems."""
    problems = read_jsonl(data / "gsm8k_train.jsonl")
    examples = "".join(
        f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in problems[-3:]
    )
    for problem in problems[:-3]:
        yield {"prompt": user_turn(f"{examples}Question: {problem['question']}\nAnswer:")}


def gsm8k_documents(data: Path) -> Iterator[Row]:
    """Yield prompts that ask for a summary of a long document of solved GSM8K problems.

    No problem appears in two documents.
    """
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    ids: list[int] = []
    for problem in read_jsonl(data / "gsm8k_train.jsonl"):
        ids += tokenizer.encode(f"{problem['question']}\n{problem['answer']}\n\n")
        if len(ids) >= DOCUMENT_TOKENS:
            document, ids = tokenizer.decode(ids[:DOCUMENT_TOKENS]), []
            yield {"prompt": user_turn(f"{document}\n\nWrite a long summary of the problems above.")}


def tool_template() -> Path:
    """Return the path of Qwen2.5's chat template, which TRL ships.

    SmolLM2's own template does not support tools, and both models use the same turn markers.
    """
    return Path(str(distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")))


def agent_tasks(data: Path) -> Iterator[Row]:
    """Yield GSM8K prompts whose system turn is filled to `SYSTEM_TOKENS` tokens with random words."""
    system_turn = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(
        [{"role": "system", "content": "Rules:"}],
        tools=[Environment().search],
        chat_template=tool_template().read_text(encoding="utf-8"),
    )
    rules = f"Rules: {random_words(random.Random(0), SYSTEM_TOKENS - len(system_turn['input_ids']))}"
    for row in gsm8k_prompts(data):
        yield {"prompt": [{"role": "system", "content": rules}, *row["prompt"]]}


def parse_hh_dialogue(dialogue: str) -> list[Row]:
    """Split an HH-RLHF transcript into chat messages."""
    _, *parts = re.split(r"\n\n(Human|Assistant):", dialogue)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[name], "content": text.strip()} for name, text in zip(parts[::2], parts[1::2])]


def hh_pairs(data: Path) -> Iterator[Row]:
    """Yield the HH-RLHF pairs whose two sides share their history and have non-empty last replies."""
    with gzip.open(data / "hh_harmless_test.jsonl.gz", "rt", encoding="utf-8") as lines:
        for pair in map(json.loads, lines):
            *history, chosen = parse_hh_dialogue(pair["chosen"])
            *rejected_history, rejected = parse_hh_dialogue(pair["rejected"])
            if history == rejected_history and chosen["content"] and rejected["content"]:
                yield {"prompt": history, "chosen": chosen["content"], "rejected": rejected["content"]}


def picture_pairs(_: Path) -> Iterator[Row]:
    """Yield pictures of shapes as data URLs, each with its own description and that of another picture."""

    def describe(shapes: list[Shape]) -> str:
        return "".join(f" There is a {shape.colour} {shape.kind} at the {shape.quarter}." for shape in shapes)

    rng, prompt = random.Random(0), user_turn("Describe every shape in this picture in detail.")
    while True:
        shapes, others = choose_shapes(rng), choose_shapes(rng)
        image = f"data:image/gif;base64,{base64.b64encode(draw_picture(shapes)).decode()}"
        yield {"image": image, "prompt": prompt, "chosen": describe(shapes), "rejected": describe(others)}


def picture_prompts(data: Path) -> Iterator[Row]:
    for row in picture_pairs(data):
        yield {"image": row["image"], "prompt": row["prompt"]}


def microbatch(size: int, **settings: Any) -> Row:
    """Return TRL settings with the given microbatch size."""
    return {"per_device_train_batch_size": size, **settings}


@dataclass(frozen=True)
class Case:
    """One workload of the comparison, with the TRL settings that can be tried on it."""

    recipe: str
    read_rows: Callable[[Path], Iterator[Row]]
    batch_size: int  # rows, pairs or prompts per step
    trl_on_cpu: list[Row]  # TRL's settings: the fastest found, then the runners-up
    trl_on_gpu: list[Row]  # tuned on an H100 for SFT and DPO; otherwise the largest that should fit
    goal: float | None = None  # the target speed-up over TRL, in fp32 on a CPU, with no more memory
    steps: int = 3  # timed steps, unless `--steps` is given
    max_new_tokens: int = 256 if ON_GPU else 48
    overrides: tuple[str, ...] = ()  # further overrides for padless
    is_agent: bool = False
    is_hybrid: bool = False
    has_images: bool = False  # one tile each, on SmolVLM with its vision tower frozen
    teacher: str | None = None

    @property
    def trl_candidates(self) -> list[Row]:
        return self.trl_on_gpu if ON_GPU else self.trl_on_cpu


# Continuous batching can prefill a shared prefix once. In bf16 it also casts the trained weights, so it is
# comparable in fp32 only.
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
GRPO_VISION = Case(
    "grpo",
    picture_prompts,
    2 * BATCH_SCALE,
    trl_on_cpu=[microbatch(4), microbatch(2), microbatch(8)],
    trl_on_gpu=[microbatch(32), microbatch(64), microbatch(16)],
    goal=8,
    steps=2,
    has_images=True,
)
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
            microbatch(1),  # all candidates are equally fast, and this one takes the least memory
            microbatch(2),
            microbatch(4),
            microbatch(2, cache_implementation="static"),
            microbatch(2, generation_kwargs={"prefill_chunk_size": 128}),
        ],
        trl_on_gpu=[microbatch(16), microbatch(32), microbatch(8)],
        goal=3.5,
        steps=2,
        # As fast as the default token budget, which takes more memory than TRL does.
        overrides=("microbatch.max_tokens=1024",),
        teacher=TEACHER,
    ),
    "grpo_vision": GRPO_VISION,
    "grpo_vision_short": replace(GRPO_VISION, goal=None, max_new_tokens=8),
    "dpo_vision": Case(
        "dpo",
        picture_pairs,
        4 * BATCH_SCALE,
        trl_on_cpu=[microbatch(1), microbatch(2), microbatch(4)],
        trl_on_gpu=[microbatch(16), microbatch(8)],
        goal=2.5,
        has_images=True,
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
