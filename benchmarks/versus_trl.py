"""Time entire training steps of padless's recipes against TRL's trainers.

    python benchmarks/versus_trl.py --data FOLDER --json OUT

FOLDER holds `gsm8k_train.jsonl` (GSM8K) and `hh_harmless_test.jsonl.gz` (HH-RLHF). Each library is one
"side" and runs in its own process. Both sides get the same model, examples, threads, matmul library, malloc
settings, fp32 master weights, fused AdamW and gradient clipping. The speed-up is the median, over the steps,
of TRL's time divided by padless's time for the same step.

On a CPU, the sides take turns, one step each, on SmolLM2. On a GPU, one side runs after the other, and TRL
needs `liger-kernel`. The model then has Qwen3-0.6B's architecture and random weights, the batches are
larger, and completions are forced to the lengths of GSM8K's solutions.

On both devices, the hybrid cases use a small model with Qwen3.5's architecture and random weights, and
`distill` uses SmolLM2, its larger teacher and forced completion lengths. The vision cases use SmolVLM-256M
with its vision tower frozen, and one tile for each image.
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
from alternate import Ratio, Side, alternate
from forced_tokens import REPLY_TOKENS, TURNS
from harness import (
    DATA_HELP,
    LENGTH_REWARD,
    MALLOC_SETTINGS,
    PADLESS_SIDE,
    RECIPES,
    SMOLLM2,
    RunMetrics,
    build_parser,
    data_folder,
    describe_hardware,
    measure_matmul_flops,
    resolve_precision,
    write_jsonl,
)
from random_models import save_hybrid, save_qwen3
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from versus_cases import CASES, MODEL_SETTINGS, ON_GPU, SMOLVLM, Case, Row, gsm8k_solutions, tool_template

GROUP_SIZE = 8
AGENT_ENVIRONMENT = Path(__file__).with_name("agent_environment.py")
TRL_SIDE = Path(__file__).with_name("trl_side.py")
# TRL's completion limit covers all turns and tool results together. No episode reaches this one.
AGENT_COMPLETION_TOKENS = 768
LEARNING_RATE = 1e-6
MAX_GRAD_NORM = 1.0
MAX_LENGTH = 4096  # longer than every example, so that neither side truncates or drops one
# A step's cost in forward passes. A backward pass counts as two; DPO's reference and generation as one each.
FORWARD_PASSES = {"sft": 3, "dpo": 4, "grpo": 4, "reward_model": 3, "distill": 4}


@dataclass(frozen=True)
class Workload:
    """The training job that both sides must run."""

    recipe: str
    model: str
    precision: str
    batch_size: int
    rows: list[Row]
    warmup_steps: int
    is_agent: bool
    max_new_tokens: int
    teacher: str | None
    onednn: bool  # whether padless may use oneDNN for fp32 matmuls on AMD cores, which TRL cannot
    lengths: list[int] | None = None  # the forced length of each completion in a step

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size

    @property
    def warmup_rows(self) -> int:
        return self.warmup_steps * self.batch_size

    @property
    def has_images(self) -> bool:
        return "image" in self.rows[0]

    @property
    def generates(self) -> bool:
        return self.recipe in ("grpo", "distill")

    @property
    def group_size(self) -> int:
        """The number of completions per prompt. TRL's distillation trainer can sample only one."""
        return GROUP_SIZE if self.recipe == "grpo" else 1

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.group_size

    @property
    def script(self) -> Row | None:
        """The arguments of the `AgentScript`, or None if this is not the agent case."""
        return {"model": self.model, "group_size": GROUP_SIZE} if self.is_agent else None


def padless_overrides(work: Workload) -> list[str]:
    """Return the config overrides that make a padless recipe run the workload, apart from file paths."""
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
        f"train.compile={ON_GPU}",  # what `auto` chooses in a run of realistic length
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
    if work.has_images:
        overrides.append("+data.image_kwargs.do_image_splitting=false")
    if work.teacher:
        overrides += ["loss=reverse_kl", f"teacher.name_or_path='{work.teacher}'"]
    if work.recipe == "grpo":
        overrides.append("loss.beta=0")
        if work.is_agent:
            overrides += ["env=tools", f"env.max_turns={TURNS}", "reward=none"]
        else:
            overrides.append("reward=file")
    return overrides


def padless_side(work: Workload, overrides: list[str], folder: Path) -> Side:
    """Write the workload's rows to a file, and return the padless process that trains on them."""
    rows = write_jsonl(folder.with_suffix(".jsonl"), work.rows)
    paths = [f"model.name_or_path='{work.model}'", f"data.path='{rows}'", f"hydra.run.dir='{folder}'"]
    if work.is_agent:
        paths += [f"env.path='{AGENT_ENVIRONMENT}'", f"data.chat_template='{tool_template()}'"]
    elif work.recipe == "grpo":
        paths.append(f"reward.path='{LENGTH_REWARD}'")
    patches = json.dumps(
        {"lengths": work.lengths, "script": work.script, "off": [] if work.onednn else ["onednn"]}
    )
    recipe = str(RECIPES / f"{work.recipe}.py")
    return Side(PADLESS_SIDE, [patches, recipe, *overrides, *paths], folder, MALLOC_SETTINGS)


def trl_settings(work: Workload, candidate: Row) -> Row:
    """Return the keyword arguments of TRL's config class. Those of `candidate` take precedence."""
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
        # TRL's default pads to a multiple of 128, so that cuDNN attention sees fewer shapes. On a CPU, that
        # padding has no benefit.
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
    if work.teacher:  # in TRL's distillation, beta=1 is the reverse KL
        settings |= {"teacher_model_init_kwargs": MODEL_SETTINGS, "beta": 1.0}
    if work.is_agent:
        settings |= {
            "max_completion_length": AGENT_COMPLETION_TOKENS,
            "max_tool_calling_iterations": TURNS - 1,
        }
    return settings | candidate


def trl_sorts(work: Workload, settings: Row) -> bool:
    """Return whether to sort TRL's rows by length.

    Sorting moves rows between steps, so it is done only where it saves padding.
    """
    return not (work.generates or work.has_images) and settings["per_device_train_batch_size"] > 1


def trl_side(work: Workload, settings: Row, folder: Path) -> Side:
    """Write the workload to a job file, and return the TRL process that runs it."""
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
    job_path = folder / "job.json"
    job_path.write_text(json.dumps(job), encoding="utf-8")
    return Side(TRL_SIDE, [str(job_path)], folder, MALLOC_SETTINGS)


def prepare_model(case: Case, folder: str) -> tuple[str, str]:
    """Return the name or folder of a case's model, and its description. A random model goes in `folder`."""
    if case.has_images:
        return SMOLVLM, SMOLVLM
    if case.is_hybrid:
        return save_hybrid(folder), "Qwen3.5-9B's shape at an eighth of the width, random weights"
    if ON_GPU and not case.teacher:
        return save_qwen3(folder), "Qwen3-0.6B's shape, random weights"
    return SMOLLM2, SMOLLM2


def force_gsm8k_lengths(work: Workload, data: Path) -> Workload:
    """Return the workload with its completions forced to the lengths of GSM8K's first solutions."""
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    solutions = islice(gsm8k_solutions(data), work.samples_per_step)
    lengths = [len(tokenizer.encode(row["completion"], add_special_tokens=False)) + 1 for row in solutions]
    return replace(work, lengths=[min(length, work.max_new_tokens) for length in lengths])


def reply_tokens_per_step(work: Workload) -> float:
    """Return the mean number of the data's reply tokens in a timed step, including end-of-turn tokens."""
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    timed_rows = work.rows[work.warmup_rows :]
    replies = [text for row in timed_rows for column, text in row.items() if column != "prompt"]
    tokens = sum(len(tokenizer.encode(reply, add_special_tokens=False)) + 1 for reply in replies)
    return tokens / (work.steps - work.warmup_steps)


def forward_flops(name: str, body_tokens: float, head_tokens: float) -> float:
    """Return the FLOPs of a model's forward pass, counting only the matmuls with weight matrices.

    `body_tokens` pass through the transformer layers, and `head_tokens` through the LM head.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    body = model.base_model.num_parameters(exclude_embeddings=True)
    head = model.get_output_embeddings().weight.numel()
    return 2 * (body * body_tokens + head * head_tokens)


def linear_flops(work: Workload, body_tokens: float, head_tokens: float) -> float:
    """Return the FLOPs of one step's matmuls with weight matrices, including those of a teacher."""
    teacher_flops = forward_flops(work.teacher, body_tokens, head_tokens) if work.teacher else 0
    return FORWARD_PASSES[work.recipe] * forward_flops(work.model, body_tokens, head_tokens) + teacher_flops


def summarise(
    work: Workload, run: RunMetrics, step_seconds: list[float], body_tokens_metric: str, matmul_flops: float
) -> Row:
    """Return one side's time, memory and throughput.

    `matmul_share` is the side's useful FLOP/s divided by `matmul_flops`. Useful work is that of
    `body_tokens_metric` tokens in the layers, and of only the reply tokens in the LM head.
    """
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
    elif work.recipe == "reward_model":  # its head has one output, whose cost is negligible
        reply_tokens = 0
    else:
        reply_tokens = reply_tokens_per_step(work)
    if work.has_images:  # the tower's FLOPs are not counted
        return summary
    flops = linear_flops(work, run.mean(body_tokens_metric, work.warmup_steps), reply_tokens)
    return summary | {"matmul_share": flops / seconds / matmul_flops}


def check_same_episodes(trl: RunMetrics, padless: RunMetrics) -> None:
    """Exit unless both sides of the agent case had the same token counts and rewards in every step."""
    counts = "script/prompt_tokens", "script/reply_tokens", "padding/real_tokens"
    for metric in (*counts, "rollout/length", "reward/mean"):
        theirs, ours = ([row[metric] for row in run.rows] for run in (trl, padless))
        if not all(map(partial(isclose, rel_tol=1e-5), theirs, ours)):
            raise SystemExit(f"The workloads differ: {metric} is {theirs} in TRL and {ours} in padless.")


def check_same_tokens(work: Workload, trl: RunMetrics, padless: RunMetrics) -> None:
    """Exit unless both sides trained on the same mean number of tokens in the timed steps."""
    theirs, ours = (run.mean("padding/real_tokens", work.warmup_steps) for run in (trl, padless))
    if work.recipe == "reward_model":  # padless counts the score as one more token of each dialogue
        ours -= 2 * work.batch_size
    if work.has_images:  # TRL also trains on the newline after each reply's end-of-turn token
        ours += 2 * work.batch_size
    if not isclose(theirs, ours):
        raise SystemExit(f"The workloads differ: {theirs} tokens per step in TRL and {ours} in padless.")


def compare(work: Workload, names: list[str], trl_candidate: Row, case_overrides: Sequence[str]) -> Row:
    """Run the workload on the sides in `names`, and return their summaries and the speed-up."""
    matmul_flops = measure_matmul_flops(work.precision)
    settings, overrides = trl_settings(work, trl_candidate), [*padless_overrides(work), *case_overrides]
    with tempfile.TemporaryDirectory() as folder:
        sides = {
            "trl": trl_side(work, settings, Path(folder, "trl")),
            "padless": padless_side(work, overrides, Path(folder, "padless")),
        }
        all_seconds: dict[str, list[float]] = {}
        runs: dict[str, RunMetrics] = {}
        # On a GPU each side needs all of the memory, so one runs after the other.
        groups = [[name] for name in names] if ON_GPU else [names]
        for group in groups:
            group_seconds, group_runs = alternate({name: sides[name] for name in group}, work.steps)
            all_seconds |= group_seconds
            runs |= group_runs
    seconds = {name: times[work.warmup_steps :] for name, times in all_seconds.items()}
    if len(names) == 2:
        if work.is_agent:
            check_same_episodes(runs["trl"], runs["padless"])
        if work.recipe in ("reward_model", "distill") or (work.has_images and not work.generates):
            check_same_tokens(work, runs["trl"], runs["padless"])

    result: Row = {
        "speedup": None,
        "precision": work.precision,
        "onednn": work.onednn,
        "matmul_gflops": matmul_flops / 1e9,
    }
    if "trl" in names:
        # Count real tokens, because the padding that TRL computes is not useful work.
        summary = summarise(work, runs["trl"], seconds["trl"], "padding/real_tokens", matmul_flops)
        result["trl"] = summary | {
            "version": version("trl"),
            "settings": settings,
            "sorted_by_length": trl_sorts(work, settings),
        }
    if "padless" in names:
        # Count computed tokens, because padless computes a shared prefix only once.
        summary = summarise(
            work, runs["padless"], seconds["padless"], "padding/computed_tokens", matmul_flops
        )
        metrics = runs["padless"].rows[work.warmup_steps :]  # `time/step` here includes TRL's turn
        result["padless"] = summary | {"overrides": overrides, "metrics": metrics}
    if len(names) == 2:
        result["speedup"] = asdict(Ratio.from_seconds(seconds["trl"], seconds["padless"]))
    return result


def print_result(name: str, result: Row) -> None:
    for side in ("trl", "padless"):
        if summary := result.get(side):
            share = summary.get("matmul_share")
            print(
                f"{name:<18}{side:<8}{summary['seconds_per_step']:8.2f} s/step"
                f"{summary['real_tokens_per_s']:9.0f} tokens/s{summary['peak_memory_gib']:7.2f} GiB"
                + (f"{share:6.0%} of torch.mm's rate" if share else ""),
                flush=True,
            )
    if result["speedup"]:
        print(f"{name:<18}speedup {Ratio(**result['speedup'])}", flush=True)
    if result["speedup"] and (goal := result["goal"]):
        fast = result["speedup"]["median"] >= goal
        small = result["padless"]["peak_memory_gib"] <= result["trl"]["peak_memory_gib"]
        speed, memory = ("met" if met else "MISSED" for met in (fast, small))
        print(f"{name:<18}targets {goal}x speed-up: {speed}; at most TRL's memory: {memory}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = build_parser(__doc__)
    parser.add_argument("--data", type=data_folder, required=True, help=DATA_HELP)
    parser.add_argument("--json", type=Path, help="the file to write the results to")
    parser.add_argument("--case", choices=CASES, nargs="+", default=list(CASES), help="run only these cases")
    parser.add_argument("--steps", type=int, help="timed steps (default: 2 to 5, depending on the case)")
    parser.add_argument(
        "--warmup", type=int, choices=[0, 1], default=1, help="untimed warm-up steps, on a CPU"
    )
    parser.add_argument(
        "--sides",
        choices=["trl,padless", "trl", "padless"],
        default="trl,padless",
        metavar="SIDES",
        help="the libraries to run: trl, padless or trl,padless",
    )
    parser.add_argument("--model", help="a Hub name or a folder, in place of each case's model")
    parser.add_argument(
        "--teacher", help="another teacher for `distill`. It must have the model's vocabulary"
    )
    parser.add_argument(
        "--precision", choices=["auto", "fp32", "bf16"], default="auto", help="for both sides"
    )
    parser.add_argument(
        "--trl-candidate",
        type=int,
        default=0,
        help="which TRL settings to use: 0 is the fastest found, and higher numbers are the runners-up",
    )
    parser.add_argument(
        "--onednn", action="store_true", help="let padless use oneDNN for fp32 matmuls on AMD cores"
    )
    arguments = parser.parse_args()
    for name in arguments.case:
        if not 0 <= arguments.trl_candidate < (count := len(CASES[name].trl_candidates)):
            parser.error(f"--trl-candidate must be from 0 to {count - 1} for {name}.")
    if arguments.teacher and not any(CASES[name].teacher for name in arguments.case):
        parser.error("--teacher needs --case distill.")
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be at least 1.")
    return arguments


def run_case(name: str, arguments: argparse.Namespace) -> Row:
    """Build a case's workload, run the comparison, and return the case's entry in the JSON output."""
    case, precision = CASES[name], resolve_precision(arguments.precision)
    steps = arguments.steps or case.steps
    num_rows = (steps if ON_GPU else arguments.warmup + steps) * case.batch_size
    rows = list(islice(case.read_rows(arguments.data), num_rows))
    if len(rows) < num_rows:
        raise SystemExit(f"{name} needs {num_rows} rows, and the data has {len(rows)}.")
    candidate = case.trl_candidates[arguments.trl_candidate]
    with tempfile.TemporaryDirectory() as folder:
        model, description = (
            (arguments.model, arguments.model) if arguments.model else prepare_model(case, folder)
        )
        work = Workload(
            recipe=case.recipe,
            model=model,
            precision=precision,
            batch_size=case.batch_size,
            # On a GPU, each new shape costs TRL a cuDNN plan or a compilation, so the timed rows run twice
            # and their first run is the warm-up.
            rows=rows * 2 if ON_GPU else rows,
            warmup_steps=steps if ON_GPU else arguments.warmup,
            is_agent=case.is_agent,
            max_new_tokens=case.max_new_tokens,
            teacher=case.teacher and (arguments.teacher or case.teacher),
            onednn=arguments.onednn,
        )
        if work.teacher or (
            ON_GPU and not arguments.model and work.generates and not (case.is_agent or case.has_images)
        ):
            work = force_gsm8k_lengths(work, arguments.data)
        result = compare(work, arguments.sides.split(","), candidate, case.overrides)
    uses_default_models = not arguments.model and work.teacher == case.teacher
    goal = case.goal if precision == "fp32" and not ON_GPU and uses_default_models else None
    return result | {
        "goal": goal,
        "model": description,
        "teacher": work.teacher,
        "hardware": describe_hardware(),
    }


def main() -> None:
    arguments = parse_arguments()
    results = {}
    for name in arguments.case:
        results[name] = run_case(name, arguments)
        print_result(name, results[name])
        if arguments.json:  # after each case, so that a failure loses no earlier result
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
