"""Measure what `loss.turn_discount` gains or loses in GRPO, on the game in `letter_game.py`.

    python benchmarks/turn_credit.py

For each seed, SFT first teaches a tiny random model to reply with a random digit, so that every GRPO run of
that seed starts from a model that knows the format and plays at chance.
"""

import io
import random
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import torch
from harness import build_parser, print_table, read_metrics, write_jsonl
from letter_game import ANSWERS, TURNS
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from padless.run import load_recipe

GAME = Path(__file__).with_name("letter_game.py")
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '' if m.role == 'user' else '</s>' }}{% endfor %}"
COMMON = ["data=file", "train.precision=fp32", "checkpoint.every=0", "eval.every=0", "logger=local"]
SFT = ["train.batch_size=32", "train.max_steps=80", "optimizer.lr=3e-3", "eval.max_examples=0"]
GRPO = ["env=text", f"env.path='{GAME}'", f"env.max_turns={TURNS}", "data.max_length=64", "loss.beta=0"]
GRPO += ["train.batch_size=4", "rollout.group_size=8", "rollout.max_new_tokens=2", "optimizer.lr=1e-3"]
GRPO += ["eval.max_examples=64", "eval.temperature=1"]


def train(recipe: str, folder: Path, *overrides: str) -> Path:
    """Run a recipe quietly in this process, and return its folder."""
    with redirect_stdout(io.StringIO()):
        return load_recipe(recipe).run([*COMMON, *overrides, f"hydra.run.dir='{folder}'"])


def starting_model(folder: Path, seed: int) -> Path:
    """Return the folder of a two-layer Llama that answers any letter with a random digit."""
    vocabulary = {
        token: number for number, token in enumerate(["</s>", "?", "\n", *ANSWERS, *ANSWERS.values()])
    }
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>", chat_template=TEMPLATE)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(seed)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(vocabulary), **shape, bos_token_id=None, eos_token_id=0)
    )
    # With the usual small embeddings, SFT on random replies would erase the differences between the letters.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    rng, turns = random.Random(seed), [("user", [*ANSWERS]), ("assistant", [*ANSWERS.values()])] * TURNS
    rows = [
        {"messages": [{"role": r, "content": rng.choice(texts)} for r, texts in turns]} for _ in range(2560)
    ]
    data = write_jsonl(folder / "random_replies.jsonl", rows)
    settings = [f"model.name_or_path='{folder}'", f"data.path='{data}'", f"seed={seed}"]
    return train("sft", folder / "sft", *SFT, *settings) / "model"


def compare(
    folder: Path, starts: list[Path], delay: int, discounts: list[str], steps: int
) -> Iterator[list[str]]:
    """Train with each discount from each starting model, and yield one table row for each discount."""
    settings = [*GRPO, f"train.max_steps={steps}"]
    for key, seeds in (("path", range(64, 1064)), ("eval_path", range(64))):
        rows = [{"prompt": "?", "seed": seed, "delay": delay} for seed in seeds]
        settings.append(f"data.{key}='{write_jsonl(folder / f'{key}.jsonl', rows)}'")
    for discount in discounts:
        runs = []
        for seed, start in enumerate(starts):
            own = [f"model.name_or_path='{start}'", f"seed={seed}", f"loss.turn_discount={discount}"]
            runs.append(read_metrics(train("grpo", folder / f"{delay}_{discount}_{seed}", *settings, *own)))
        after = [run.rows[-1]["eval/reward"] for run in runs]
        during = [run.mean("reward/mean", warmup_steps=0) for run in runs]
        yield [
            discount,
            *(f"{', '.join(f'{x:.2f}' for x in xs)} ({fmean(xs):.2f})" for xs in (after, during)),
        ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs with each setting")
    parser.add_argument("--steps", type=int, default=100, help="the GRPO steps of each run")
    parser.add_argument("--discounts", nargs="+", default=["null", "1", "0.5", "0"])
    parser.add_argument(
        "--delays", nargs="+", type=int, default=[0, 1], help="the turns until a reward is paid"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        starts = [starting_model(Path(name, f"start_{seed}"), seed) for seed in range(arguments.seeds)]
        for delay in arguments.delays:
            headings = [f"Delay {delay}: discount", "Final held-out reward", "Mean training reward"]
            print_table(headings, compare(Path(name), starts, delay, arguments.discounts, arguments.steps))


if __name__ == "__main__":
    main()
