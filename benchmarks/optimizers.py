"""Compare the optimizers, each at its default learning rate.

    python benchmarks/optimizers.py --data DATA
    python benchmarks/optimizers.py --recipe sft dpo kto reward_model distill grpo ppo

With `--data`, SFT runs on GSM8K, and the table has each optimizer's state and held-out loss. With `--recipe`,
those recipes run on the built-in task.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from harness import DATA_HELP, build_model_parser, data_folder, print_table, read_jsonl

from padless.checkpoints.load import latest_checkpoint, read_index
from padless.run import load_recipe

OPTIMIZERS = ["adamw", "adamw_8bit", "muon"]
GSM8K = ["data=file", "train.batch_size=4", "train.max_steps=50", "eval.max_examples=64"]
TEACHER = "teacher.name_or_path=HuggingFaceTB/SmolLM2-360M-Instruct"


def train(recipe: str, *overrides: str) -> tuple[dict[str, float], dict[str, float], int]:
    """Run a recipe quietly. Return its first and last metrics, and the bytes of its optimizer's state."""
    with tempfile.TemporaryDirectory() as name, redirect_stdout(io.StringIO()):
        folder = load_recipe(recipe).run([*overrides, "eval.every=0", f"hydra.run.dir='{name}'"])
        first, *_, last = read_jsonl(folder / "metrics.jsonl")
        if not (checkpoint := latest_checkpoint(folder / "checkpoints")):
            return first, last, 0
        tensors = read_index(checkpoint / "tensors").state_dict_metadata.items()
        state = (tensor for key, tensor in tensors if not key.startswith("policy/weight/"))
        return first, last, sum(t.size.numel() * t.properties.dtype.itemsize for t in state)  # type: ignore[union-attr]


def on_gsm8k(model: str, data: Path, optimizers: list[str]) -> Iterator[list[str]]:
    files = [f"data.path='{data}/gsm8k_train.jsonl'", f"data.eval_path='{data}/gsm8k_test.jsonl'"]
    for optimizer in optimizers:
        first, last, size = train("sft", model, *GSM8K, *files, f"optimizer={optimizer}")
        yield [optimizer, f"{size / 2**20:,.0f}", f"{first['eval/loss']:.4f}", f"{last['eval/loss']:.4f}"]


def on_built_in_task(model: str, recipes: list[str], optimizers: list[str]) -> Iterator[list[str]]:
    for recipe in recipes:
        metric = "eval/reward" if recipe in ("distill", "grpo", "ppo") else "eval/loss"
        for optimizer in optimizers:
            overrides = [model, f"optimizer={optimizer}", "checkpoint.every=0"]
            first, last, _ = train(recipe, *overrides, *([TEACHER] if recipe == "distill" else []))
            yield [recipe, optimizer, metric, f"{first[metric]:.3f}", f"{last[metric]:.3f}"]


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--data", type=data_folder, help=DATA_HELP)
    parser.add_argument("--recipe", nargs="+", default=[], help="recipes to run on the built-in task")
    parser.add_argument("--optimizer", nargs="+", default=OPTIMIZERS, choices=OPTIMIZERS)
    arguments = parser.parse_args()
    if not (arguments.data or arguments.recipe):
        parser.error("give --data or --recipe")
    model = f"model.name_or_path='{arguments.model}'"
    if arguments.data:
        headings = ["Optimizer", "State, MiB", "Held-out loss before", "Held-out loss after"]
        print_table(headings, on_gsm8k(model, arguments.data, arguments.optimizer))
    if arguments.recipe:
        headings = ["Recipe", "Optimizer", "Metric", "Before", "After"]
        print_table(headings, on_built_in_task(model, arguments.recipe, arguments.optimizer))


if __name__ == "__main__":
    main()
