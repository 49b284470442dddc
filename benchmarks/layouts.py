"""Compare each padding layout with `padding=global` in SFT, DPO, GRPO and PPO.

    python benchmarks/layouts.py --data FOLDER [--layers N]

It also prints how time and peak memory grow with the batch size, and the largest tensor in an update on
two long sequences.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import LENGTH_REWARD, build_data_parser, print_table, run_recipe
from model_slice import build_one_layer_learner, time_update
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

from padless.batch import Batch, Sequence
from padless.launch.process import prepare_process
from padless.layout.microbatch import LAYOUTS
from padless.layout.plan import Planner

BATCH_SIZES = {"sft": 8, "dpo": 4, "grpo": 2, "ppo": 2}
LONG_LENGTH = 8192


def build_overrides(recipe: str, data: Path, model: str, steps: int) -> list[str]:
    file = data / ("hh_harmless_test.jsonl.gz" if recipe == "dpo" else "gsm8k_train.jsonl")
    overrides = [f"model.name_or_path='{model}'", "data=file", f"data.path='{file}'", "sampler=sequential"]
    overrides += [
        f"train.max_steps={1 + steps}",
        "optimizer.lr=1e-6",
        "checkpoint.every=0",
        "rollout.max_new_tokens=16",
    ]
    if recipe in ("grpo", "ppo"):
        overrides += ["reward=file", f"reward.path='{LENGTH_REWARD}'", "rollout.group_size=4"]
    if recipe == "ppo":
        overrides.append("loss.critic_warmup_steps=0")
    return overrides


def compare_layouts(recipe_overrides: Callable[[str], list[str]]) -> Iterator[list[str]]:
    """Run each recipe with each layout, and yield a table row for each recipe. `global` comes first."""
    for recipe, size in BATCH_SIZES.items():
        runs = [
            run_recipe(recipe, [*recipe_overrides(recipe), f"train.batch_size={size}", f"padding={name}"])
            for name in LAYOUTS
        ]
        seconds = [run.mean("time/step") for run in runs]
        tokens = [run.mean("padding/computed_tokens") for run in runs]
        gains = [
            f"{seconds[0] / seconds[i]:.2f}x ({tokens[0] / tokens[i]:.2f}x)" for i in range(1, len(runs))
        ]
        yield [recipe, f"{seconds[0]:.1f} s", *gains]


def measure_growth(recipe_overrides: Callable[[str], list[str]]) -> Iterator[list[str]]:
    """Run SFT and GRPO at two batch sizes, ten times apart, and yield a table row of ratios for each."""
    for recipe, size in (("sft", 3), ("grpo", 1)):
        small, large = (
            run_recipe(recipe, [*recipe_overrides(recipe), f"train.batch_size={n}"])
            for n in (size, 10 * size)
        )
        ratios = [large.mean(metric) / small.mean(metric) for metric in ("padding/real_tokens", "time/step")]
        yield [
            recipe,
            *(f"{ratio:.1f}x" for ratio in ratios),
            f"{large.peak_memory_gib / small.peak_memory_gib:.2f}x",
        ]


class LargestTensorRecorder(TorchDispatchMode):
    """A dispatch mode that records the shape of the largest tensor that any operator returns."""

    shape = torch.Size()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        shapes = [leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.shape = max([self.shape, *shapes], key=torch.Size.numel)
        return result


def describe_largest_tensor(model: str) -> str:
    """Describe the largest tensor in an update on one microbatch of two long sequences.

    The sequences share their first half.
    """
    learner = build_one_layer_learner(model, Planner("shared_prefix", 2 * LONG_LENGTH), full_vocabulary=True)
    tokens = np.random.default_rng(0).integers(0, 1000, (2, LONG_LENGTH), dtype=np.int32)
    tokens[1, : LONG_LENGTH // 2] = tokens[0, : LONG_LENGTH // 2]
    with LargestTensorRecorder() as largest:
        time_update(learner, Batch.of([[Sequence(row, LONG_LENGTH // 2) for row in tokens]]))
    size, vocabulary = largest.shape.numel(), learner.weights.module.model.config.vocab_size
    return (
        f"At {LONG_LENGTH:,} tokens per sequence, the largest tensor is {list(largest.shape)}: "
        f"{size / LONG_LENGTH / vocabulary:.0%} of [tokens, vocabulary], "
        f"{size / LONG_LENGTH**2:.0%} of [tokens, tokens]."
    )


def main() -> None:
    parser = build_data_parser(__doc__)
    parser.add_argument("--layers", type=int, help="keep only the model's first layers, to finish sooner")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one warm-up step")
    arguments = parser.parse_args()
    prepare_process()
    with tempfile.TemporaryDirectory() as model:
        depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
        AutoModelForCausalLM.from_pretrained(arguments.model, **depth).save_pretrained(model)
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(model)

        def recipe_overrides(recipe: str) -> list[str]:
            return build_overrides(recipe, arguments.data, model, arguments.steps)

        print("Speed-up over padding=global (and the reduction in computed tokens, in brackets)")
        print_table(["Recipe", *LAYOUTS], compare_layouts(recipe_overrides))
        headings = ["Ten times the batch size", "Growth in tokens", "Growth in time", "Growth in peak memory"]
        print_table(headings, measure_growth(recipe_overrides))
    print(f"\n{describe_largest_tensor(arguments.model)}")


if __name__ == "__main__":
    main()
