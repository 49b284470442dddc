"""Time whole training steps of padless's recipes and of TRL's trainers, in two processes that take turns.

    python benchmarks/versus_trl.py --data FOLDER --json OUT

FOLDER holds `gsm8k_train.jsonl` (GSM8K) and `hh_harmless_test.jsonl.gz` (HH-RLHF). Both sides get the same
model, examples, threads, matrix library and allocator settings, fp32 master weights, fused AdamW and
clipping. The speed-up is the median of the ratios of the same step on the two sides.

The hybrid cases run on a model of Qwen3.5's shape with random weights. On a GPU the others run on one of
Qwen3-0.6B's shape, the batches are larger, and completions are cut to the lengths of GSM8K's own solutions.
There TRL needs `liger-kernel`, and one side runs after the other.
`distill` keeps SmolLM2 and its teacher there, and has such lengths on a CPU too.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import islice
from math import isclose
from pathlib import Path
from statistics import fmean

import torch
from agent_script import REPLY_TOKENS, TURNS
from alternate import Ratio, Side, alternate
from harness import (
    ALLOCATOR,
    LENGTH_REWARD,
    PADLESS_SIDE,
    RECIPES,
    SMOLLM2,
    Run,
    describe_hardware,
    measure_matmul_flops,
    resolve_precision,
    write_jsonl,
)
from random_models import save_hybrid, save_qwen3
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from versus_cases import CASES, MODEL_SETTINGS, ON_GPU, Case, Row, gsm8k_solutions, tool_template

GROUP_SIZE = 8
AGENT_ENVIRONMENT = Path(__file__).with_name("agent_environment.py")
TRL_SIDE = Path(__file__).with_name("trl_side.py")
AGENT_COMPLETION_TOKENS = 768  # TRL's limit is on all turns and tool results together. None reaches it
LEARNING_RATE = 1e-6
MAX_GRAD_NORM = 1.0
MAX_LENGTH = 4096  # above every example, so neither side cuts or drops one
# In forward passes: a backward costs two, and DPO's reference and generation one each.
PASSES = {"sft": 3, "dpo": 4, "grpo": 4, "reward_model": 3, "distill": 4}


@dataclass(frozen=True)
class Workload:
    """What both sides must do."""

    recipe: str
    model: str
    precision: str
    batch_size: int
    rows: list[Row]
    warmup_steps: int
    is_agent: bool
    max_new_tokens: int
    teacher: str | None
    onednn: bool  # padless's own fp32 products on AMD cores, which TRL cannot have
    lengths: list[int] | None = None  # of a step's completions, if the model does not decide them

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size

    @property
    def warmup_rows(self) -> int:
        return self.warmup_steps * self.batch_size

    @property
    def generates(self) -> bool:
        return self.recipe in ("grpo", "distill")

    @property
    def group_size(self) -> int:
        """TRL's distillation has no setting for more than one sample of a prompt."""
        return GROUP_SIZE if self.recipe == "grpo" else 1

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.group_size

    @property
    def script(self) -> Row | None:
        return {"model": self.model, "group_size": GROUP_SIZE} if self.is_agent else None


def padless_overrides(work: Workload) -> list[str]:
    overrides = [
        "data=file",
        f"data.max_length={MAX_LENGTH}",
        "sampler=sequential",
        f"train.batch_size={work.batch_size}",
        f"train.max_steps={work.steps}",
        f"train.precision={work.precision}",
        f"train.max_grad_norm={MAX_GRAD_NORM}",
        "scheduler=constant",
        "scheduler.warmup_ratio=0",
        f"optimizer.lr={LEARNING_RATE}",
        f"train.compile={ON_GPU}",  # as `auto` chooses in a run of real length
        "checkpoint.every=0",
    ]
    if work.generates:
        overrides += [
            f"rollout.group_size={work.group_size}",
            f"rollout.max_new_tokens={REPLY_TOKENS[1] if work.is_agent else work.max_new_tokens}",
            "rollout.temperature=1.0",
            "train.minibatches=1",
            "train.update_epochs=1",
        ]
    if work.teacher:
        overrides += ["loss=reverse_kl", f"teacher.name_or_path='{work.teacher}'"]
    if work.recipe == "grpo":
        overrides += [
            "loss.beta=0",
            *(["env=tools", f"env.max_turns={TURNS}", "reward=none"] if work.is_agent else ["reward=file"]),
        ]
    return overrides


def padless_side(work: Workload, overrides: list[str], folder: Path) -> Side:
    rows = write_jsonl(folder.with_suffix(".jsonl"), work.rows)
    paths = [f"model.name_or_path='{work.model}'", f"data.path='{rows}'", f"hydra.run.dir='{folder}'"]
    if work.is_agent:
        paths += [f"env.path='{AGENT_ENVIRONMENT}'", f"data.chat_template='{tool_template()}'"]
    elif work.recipe == "grpo":
        paths.append(f"reward.path='{LENGTH_REWARD}'")
    changes = json.dumps(
        {"lengths": work.lengths, "script": work.script, "off": [] if work.onednn else ["onednn"]}
    )
    recipe = str(RECIPES / f"{work.recipe}.py")
    return Side(PADLESS_SIDE, [changes, recipe, *overrides, *paths], folder, ALLOCATOR)


def trl_settings(work: Workload, candidate: Row) -> Row:
    settings = {
        "max_steps": work.steps,
        "gradient_accumulation_steps": work.samples_per_step // candidate["per_device_train_batch_size"],
        "model_init_kwargs": MODEL_SETTINGS,
        "bf16": work.precision == "bf16",
        "use_cpu": not ON_GPU,
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_GRAD_NORM,
        "gradient_checkpointing": False,
        # The default pads to 128, so that cuDNN's attention meets fewer shapes. A CPU only pays for that.
        "pad_to_multiple_of": "auto" if ON_GPU and not work.generates else None,
        "use_liger_kernel": ON_GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if work.generates:
        settings |= {
            "shuffle_dataset": False,
            "max_completion_length": work.max_new_tokens,
            "temperature": 1.0,
        }
    else:
        settings |= {"train_sampling_strategy": "sequential", "max_length": None}
    if work.recipe == "grpo":
        settings |= {"num_generations": work.group_size, "beta": 0.0}
    if work.teacher:  # here a beta of 1 is the reverse KL
        settings |= {"teacher_model_init_kwargs": MODEL_SETTINGS, "beta": 1.0}
    if work.is_agent:
        settings |= {
            "max_completion_length": AGENT_COMPLETION_TOKENS,
            "max_tool_calling_iterations": TURNS - 1,
        }
    return settings | candidate


def trl_sorts(work: Workload, settings: Row) -> bool:
    """Sorting moves rows between steps, and saves no padding in microbatches of one."""
    return not work.generates and settings["per_device_train_batch_size"] > 1


def trl_side(work: Workload, settings: Row, folder: Path) -> Side:
    job = {
        "recipe": work.recipe,
        "model": work.model,
        "teacher": work.teacher,
        "rows": work.rows,
        "generates": work.generates,
        "sorted": trl_sorts(work, settings),
        "warmup_rows": work.warmup_rows,
        "lengths": work.lengths,
        "script": work.script,
        "settings": settings,
    }
    folder.mkdir()
    (job_path := folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
    return Side(TRL_SIDE, [str(job_path)], folder, ALLOCATOR)


def model_for(case: Case, folder: str) -> tuple[str, str]:
    """Its name or folder, and what to call it in the results."""
    if case.is_hybrid:
        return save_hybrid(folder), "Qwen3.5-9B's shape at an eighth of the width, random weights"
    if ON_GPU and not case.teacher:
        return save_qwen3(folder), "Qwen3-0.6B's shape, random weights"
    return SMOLLM2, SMOLLM2


def with_real_lengths(work: Workload, data: Path) -> Workload:
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    solutions = islice(gsm8k_solutions(data), work.samples_per_step)
    lengths = [len(tokenizer.encode(row["completion"], add_special_tokens=False)) + 1 for row in solutions]
    return replace(work, lengths=[min(length, work.max_new_tokens) for length in lengths])


def reply_tokens_per_step(work: Workload) -> float:
    """Of the data's own replies in the timed steps, each with its end-of-turn token."""
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    timed_rows = work.rows[work.warmup_rows :]
    replies = [text for row in timed_rows for column, text in row.items() if column != "prompt"]
    tokens = sum(len(tokenizer.encode(reply, add_special_tokens=False)) + 1 for reply in replies)
    return tokens / (work.steps - work.warmup_steps)


def forward_flops(name: str, body_tokens: float, head_tokens: float) -> float:
    """Of the products with weight matrices. Attention's own products are left out."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    body = model.base_model.num_parameters(exclude_embeddings=True)
    head = model.get_output_embeddings().weight.numel()
    return 2 * (body * body_tokens + head * head_tokens)


def linear_flops(work: Workload, body_tokens: float, head_tokens: float) -> float:
    of_teacher = forward_flops(work.teacher, body_tokens, head_tokens) if work.teacher else 0
    return PASSES[work.recipe] * forward_flops(work.model, body_tokens, head_tokens) + of_teacher


def summarise(
    work: Workload, run: Run, step_seconds: list[float], body_tokens_metric: str, matmul_flops: float
) -> Row:
    """`matmul_share` credits `body_tokens_metric` in the layers, and replies alone in the head."""
    seconds = fmean(step_seconds)
    real_tokens = run.mean("padding/real_tokens", work.warmup_steps)
    summary: Row = {
        "seconds_per_step": seconds,
        "step_seconds": step_seconds,
        "peak_memory_gib": run.peak_memory_gib,
        "real_tokens_per_step": real_tokens,
        "real_tokens_per_s": real_tokens / seconds,
    }
    if work.generates:
        reply_tokens = run.mean("rollout/length", work.warmup_steps) * work.samples_per_step
        summary["generated_tokens_per_step"] = reply_tokens
    elif work.recipe == "reward_model":  # its head is one row
        reply_tokens = 0
    else:
        reply_tokens = reply_tokens_per_step(work)
    flops = linear_flops(work, run.mean(body_tokens_metric, work.warmup_steps), reply_tokens)
    return summary | {"matmul_share": flops / seconds / matmul_flops}


def check_same_episodes(trl: Run, padless: Run) -> None:
    """By the script's counts, and by what each side reports itself."""
    counts = "script/prompt_tokens", "script/reply_tokens", "padding/real_tokens"
    for metric in (*counts, "rollout/length", "reward/mean"):
        theirs, ours = ([row[metric] for row in run.rows] for run in (trl, padless))
        if not all(map(partial(isclose, rel_tol=1e-5), theirs, ours)):
            raise SystemExit(f"The sides did unlike work: {metric} is {theirs} in TRL and {ours} in padless.")


def check_same_tokens(work: Workload, trl: Run, padless: Run) -> None:
    """In the mean of the timed steps. padless counts a reward model's score as a token of each dialogue."""
    theirs, ours = (run.mean("padding/real_tokens", work.warmup_steps) for run in (trl, padless))
    ours -= 2 * work.batch_size if work.recipe == "reward_model" else 0
    if not isclose(theirs, ours):
        raise SystemExit(f"The sides did unlike work: {theirs} tokens a step in TRL and {ours} in padless.")


def compare(work: Workload, names: list[str], trl_candidate: Row, case_overrides: Sequence[str]) -> Row:
    matmul_flops = measure_matmul_flops(work.precision)
    settings, overrides = trl_settings(work, trl_candidate), [*padless_overrides(work), *case_overrides]
    with tempfile.TemporaryDirectory() as folder:
        sides = {
            "trl": trl_side(work, settings, Path(folder, "trl")),
            "padless": padless_side(work, overrides, Path(folder, "padless")),
        }
        all_seconds, runs = {}, {}
        # On a GPU each side needs all of the memory, so one runs after the other.
        for together in [[name] for name in names] if ON_GPU else [names]:
            their_seconds, their_runs = alternate({name: sides[name] for name in together}, work.steps)
            all_seconds, runs = all_seconds | their_seconds, runs | their_runs
    seconds = {name: each[work.warmup_steps :] for name, each in all_seconds.items()}
    if work.is_agent and len(names) == 2:
        check_same_episodes(runs["trl"], runs["padless"])
    if work.recipe in ("reward_model", "distill") and len(names) == 2:
        check_same_tokens(work, runs["trl"], runs["padless"])

    result: Row = {
        "speedup": None,
        "precision": work.precision,
        "onednn": work.onednn,
        "matmul_gflops": matmul_flops / 1e9,
    }
    if "trl" in names:
        # Real tokens, because the padding that TRL computes is not useful work.
        summary = summarise(work, runs["trl"], seconds["trl"], "padding/real_tokens", matmul_flops)
        result["trl"] = summary | {
            "version": version("trl"),
            "settings": settings,
            "sorted_by_length": trl_sorts(work, settings),
        }
    if "padless" in names:
        # Computed tokens, because a shared prefix is no work the second time.
        summary = summarise(
            work, runs["padless"], seconds["padless"], "padding/computed_tokens", matmul_flops
        )
        metrics = runs["padless"].rows[work.warmup_steps :]  # their `time/step` includes the other's turn
        result["padless"] = summary | {"overrides": overrides, "metrics": metrics}
    if len(names) == 2:
        result["speedup"] = asdict(Ratio.of(seconds["trl"], seconds["padless"]))
    return result


def print_result(name: str, result: Row) -> None:
    for side in ("trl", "padless"):
        if figures := result.get(side):
            print(
                f"{name:<15}{side:<8}{figures['seconds_per_step']:8.2f} s/step"
                f"{figures['real_tokens_per_s']:9.0f} tokens/s{figures['peak_memory_gib']:7.2f} GiB"
                f"{figures['matmul_share']:6.0%} of torch.mm's rate",
                flush=True,
            )
    if result["speedup"]:
        print(f"{name:<15}speedup {Ratio(**result['speedup'])}", flush=True)
    if result["speedup"] and (goal := result["goal"]):
        fast = result["speedup"]["median"] >= goal
        small = result["padless"]["peak_memory_gib"] <= result["trl"]["peak_memory_gib"]
        speed, memory = ("met" if met else "MISSED" for met in (fast, small))
        print(f"{name:<15}goals   {goal}x: {speed}; at most TRL's memory: {memory}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the two data files")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--case", choices=CASES, nargs="+", default=list(CASES), help="run only these")
    parser.add_argument("--steps", type=int, help="timed steps, after the warm-up: 2 to 5, by the case")
    parser.add_argument("--warmup", type=int, choices=[0, 1], default=1, help="untimed steps, on a CPU")
    parser.add_argument(
        "--sides",
        choices=["trl,padless", "trl", "padless"],
        default="trl,padless",
        metavar="SIDES",
        help="trl, padless, or trl,padless",
    )
    parser.add_argument("--model", help="another model's name or folder")
    parser.add_argument("--teacher", help="another teacher for `distill`, with the model's vocabulary")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument(
        "--trl-candidate", type=int, default=0, help="0: TRL's best settings; 1...: runners-up"
    )
    parser.add_argument("--onednn", action="store_true", help="give padless its faster products on AMD cores")
    arguments = parser.parse_args()
    for name in arguments.case:
        if not 0 <= arguments.trl_candidate < (count := len(CASES[name].trl_candidates)):
            parser.error(f"--trl-candidate must be from 0 to {count - 1} for {name}.")
    if arguments.teacher and not any(CASES[name].teacher for name in arguments.case):
        parser.error("--teacher needs --case distill.")
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be at least 1.")
    for file in ("gsm8k_train.jsonl", "hh_harmless_test.jsonl.gz"):
        if not (arguments.data / file).is_file():
            parser.error(f"{arguments.data} has no {file}.")
    return arguments


def run_case(name: str, arguments: argparse.Namespace) -> Row:
    case, precision = CASES[name], resolve_precision(arguments.precision)
    steps = arguments.steps or case.steps
    wanted = (steps if ON_GPU else arguments.warmup + steps) * case.batch_size
    rows = list(islice(case.read_rows(arguments.data), wanted))
    if len(rows) < wanted:
        raise SystemExit(f"{name} needs {wanted} rows, and the data has {len(rows)}.")
    candidate = case.trl_candidates[arguments.trl_candidate]
    with tempfile.TemporaryDirectory() as folder:
        model, described = (arguments.model, arguments.model) if arguments.model else model_for(case, folder)
        work = Workload(
            case.recipe,
            model,
            precision,
            case.batch_size,
            # On a GPU each new shape costs TRL a plan or a compilation, so the timed rows also warm up.
            rows * 2 if ON_GPU else rows,
            steps if ON_GPU else arguments.warmup,
            case.is_agent,
            case.max_new_tokens,
            case.teacher and (arguments.teacher or case.teacher),
            arguments.onednn,
        )
        if work.teacher or (ON_GPU and not arguments.model and work.generates and not case.is_agent):
            work = with_real_lengths(work, arguments.data)
        result = compare(work, arguments.sides.split(","), candidate, case.overrides)
    has_own_models = not arguments.model and work.teacher == case.teacher
    goal = case.goal if precision == "fp32" and not ON_GPU and has_own_models else None
    return result | {
        "goal": goal,
        "model": described,
        "teacher": work.teacher,
        "hardware": describe_hardware(),
    }


def main() -> None:
    arguments = parse_arguments()
    results = {}
    for name in arguments.case:
        results[name] = run_case(name, arguments)
        print_result(name, results[name])
        if arguments.json:  # after each case, so that a failure loses none before it
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
