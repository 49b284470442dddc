"""Each layout against `global` in all four recipes, and how time and memory grow with the step.

python benchmarks/layouts.py --data FOLDER [--layers N]
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import LENGTH_REWARD, data_parser, print_table, run_recipe
from model_slice import seconds_to_update, sliced_learner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

from padless.batch import Batch, Sequence
from padless.launch.process import prepare_process
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner

EXAMPLES = {"sft": 8, "dpo": 4, "grpo": 2, "ppo": 2}  # a step
LONG = 8192


def overrides(recipe: str, data: Path, model: str, steps: int) -> list[str]:
    file = data / ("hh_harmless_test.jsonl.gz" if recipe == "dpo" else "gsm8k_train.jsonl")
    common = [f"model.name_or_path='{model}'", "data=file", f"data.path='{file}'", "sampler=sequential"]
    common += [
        f"train.max_steps={1 + steps}",
        "optimizer.lr=1e-6",
        "checkpoint.every=0",
        "rollout.max_new_tokens=16",
    ]
    rl = ["reward=file", f"reward.path='{LENGTH_REWARD}'", "rollout.group_size=4"]
    rl += ["loss.critic_warmup_steps=0"] * (recipe == "ppo")
    return common + (rl if recipe in ("grpo", "ppo") else [])


def against_global(settings: Callable[[str], list[str]]) -> Iterator[list[str]]:
    for recipe, size in EXAMPLES.items():
        runs = [
            run_recipe(recipe, [*settings(recipe), f"train.batch_size={size}", f"padding={name}"])
            for name in LAYOUTS
        ]
        seconds = [run.mean("time/step") for run in runs]
        positions = [run.mean("padding/computed_tokens") for run in runs]
        yield [
            recipe,
            f"{seconds[0]:.1f} s",
            *(f"{seconds[0] / s:.2f}x ({positions[0] / p:.2f}x)" for s, p in zip(seconds[1:], positions[1:])),
        ]


def growth(settings: Callable[[str], list[str]]) -> Iterator[list[str]]:
    for recipe, size in (("sft", 3), ("grpo", 1)):
        small, large = (
            run_recipe(recipe, [*settings(recipe), f"train.batch_size={n}"]) for n in (size, 10 * size)
        )
        ratios = [large.mean(metric) / small.mean(metric) for metric in ("padding/real_tokens", "time/step")]
        yield [
            recipe,
            *(f"{ratio:.1f}x" for ratio in ratios),
            f"{large.peak_memory_gib / small.peak_memory_gib:.2f}x",
        ]


class LargestTensor(TorchDispatchMode):
    shape = torch.Size()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        shapes = [leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.shape = max([self.shape, *shapes], key=torch.Size.numel)
        return result


def largest_tensor(model: str) -> str:
    """Two long sequences that share their first half, in one microbatch."""
    learner = sliced_learner(model, Planner("shared_prefix", 2 * LONG), whole_vocabulary=True)
    tokens = np.random.default_rng(0).integers(0, 1000, (2, LONG), dtype=np.int32)
    tokens[1, : LONG // 2] = tokens[0, : LONG // 2]
    with LargestTensor() as largest:
        seconds_to_update(learner, Batch.of([[Sequence(row, LONG // 2) for row in tokens]]))
    size, vocabulary = largest.shape.numel(), learner.weights.module.model.config.vocab_size
    return (
        f"At {LONG:,} tokens a sequence the largest tensor is {list(largest.shape)}: "
        f"{size / LONG / vocabulary:.0%} of [tokens, vocabulary], {size / LONG**2:.0%} of [tokens, tokens]."
    )


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--layers", type=int, help="keep only the model's first layers, to finish sooner")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    arguments = parser.parse_args()
    prepare_process()
    with tempfile.TemporaryDirectory() as model:
        depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
        AutoModelForCausalLM.from_pretrained(arguments.model, **depth).save_pretrained(model)
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(model)

        def settings(recipe: str) -> list[str]:
            return overrides(recipe, arguments.data, model, arguments.steps)

        print("Times faster than global (times fewer positions)")
        print_table(["recipe", *LAYOUTS], against_global(settings))
        print_table(["ten times the examples", "tokens", "time", "peak memory"], growth(settings))
    print(f"\n{largest_tensor(arguments.model)}")


if __name__ == "__main__":
    main()
