"""The `padless` command: its subcommands, their help, and running a bundled recipe by name."""

import argparse
import ast
import os
import re
import runpy
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.paths import bundled, recipe_file
from padless.terminal import guard_stdout, printable

EXAMPLES = """\
A recipe takes Hydra overrides (key=value), and -m to sweep over lists of values.

examples:
  padless grpo sampler=bucketed sampler.seed=42
  padless sft data=file data.path=rows.jsonl dry_run=true
  padless sft -m sampler=sequential,bucketed padding=global,auto
  padless generate data=file data.path=prompts.jsonl output=replies.jsonl
  padless launch --nproc 2 dpo lora=default
  padless serve grpo lora=default
  padless launch --vllm-gpus 2 grpo
  padless export <run>/model --push my-model
  padless selftest
  padless grpo --help      (every config key, with its meaning and value)

config groups, chosen as group=option:
"""
RECIPE_HELP = "a bundled recipe's name, such as grpo, or the path of a recipe's file"
VLLM_HELP = "the vllm program to start (default: the one on PATH)"


def main() -> None:
    recipes = sorted(file.stem for file in bundled("recipes").glob("*.py"))
    try:
        if sys.argv[1:2] and sys.argv[1] in recipes:
            # A recipe's arguments bypass argparse, because Hydra parses them.
            script = recipe_file(sys.argv[1])
            command_line = CommandLine.parse(str(script), sys.argv[2:])
            if command_line.wants_help:  # answered without importing the recipe, and with it torch
                from padless.launch.help import print_help
                from padless.launch.recipe_schema import read_bundled_schema

                with guard_stdout():
                    return print_help(read_bundled_schema(script.stem), command_line)
            sys.argv = [str(script), *sys.argv[2:]]
            runpy.run_path(str(script), run_name="__main__")
        else:
            words, vllm_flags = sys.argv[1:] or ["--help"], list[str]()
            if "--" in words and (words[0] == "serve" or any(word.startswith("--vllm") for word in words)):
                words, vllm_flags = words[: words.index("--")], words[words.index("--") + 1 :]
            with guard_stdout():
                _run(_build_parser(recipes).parse_args(words), vllm_flags)
    except UserError as error:
        sys.exit(f"Error: {printable(str(error))}")


def _build_parser(recipes: list[str]) -> argparse.ArgumentParser:
    groups = sorted(path for path in bundled("conf").iterdir() if path.is_dir() and path.name != "hydra")
    options = [f"  {g.name}: {', '.join(sorted(file.stem for file in g.glob('*.yaml')))}" for g in groups]
    parser = argparse.ArgumentParser(
        "padless",
        description="Post-train language models without computing padding.",
        epilog=EXAMPLES + "\n".join(options),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def add_command(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, **options)

    for name in recipes:
        commands.add_parser(name, help=_summarise_recipe(name))
    _add_launch_arguments(
        add_command(
            "launch",
            "run a recipe on several GPUs or machines, under torchrun",
            epilog="example: padless launch --nproc 2 grpo -m sampler=shuffled,bucketed",
        )
    )
    _add_serve_arguments(
        add_command(
            "serve",
            "start a vLLM server with the flags that a run needs",
            usage="padless serve [options] recipe [overrides] [-- more of vLLM's flags]",
            epilog="example: padless serve grpo lora=default -- --gpu-memory-utilization 0.8",
        )
    )
    _add_export_arguments(
        add_command("export", "convert a checkpoint to a Hugging Face model folder, or push one to the Hub")
    )

    report = add_command("report", "compare runs in a table and an HTML page")
    report.add_argument("folders", type=Path, nargs="+", help="runs' folders, or folders that contain runs")
    report.add_argument(
        "--out", type=Path, help="the page to write (default: report.html, inside the folder if one is given)"
    )

    selftest = add_command(
        "selftest", "check this GPU's losses and gradients against plain transformers, and time it"
    )
    selftest.add_argument("--out", type=Path, help="the report to write (default: selftest_<time>.json)")
    selftest.add_argument(
        "--precision", choices=["auto", "fp32", "bf16"], default="auto", help="as train.precision"
    )
    selftest.add_argument(
        "--only",
        nargs="+",
        metavar="SECTION",
        help="run only some of these sections: kernels layouts compiled images recipes speed sharding",
    )

    dashboard = add_command("dashboard", "create a W&B workspace with charts of padless's metrics")
    dashboard.add_argument("--entity", help="the W&B user or team (default: yours)")
    dashboard.add_argument("--project", default="padless", help="the W&B project (default: padless)")
    return parser


def _add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help=RECIPE_HELP)
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="the recipe's arguments, -m included")
    parser.add_argument("--nproc", type=int, help="processes on each machine (default: one for each GPU)")

    nodes = parser.add_argument_group("several machines (under Slurm, the defaults come from the job)")
    environment = os.environ
    nodes.add_argument(
        "--nnodes", type=int, default=environment.get("SLURM_STEP_NUM_NODES", "1"), help="number of machines"
    )
    nodes.add_argument(
        "--node-rank", type=int, default=environment.get("SLURM_NODEID"), help="this machine's index, from 0"
    )
    nodes.add_argument("--master-addr", default=environment.get("MASTER_ADDR"), help="machine 0's address")
    nodes.add_argument(
        "--master-port",
        type=int,
        default=environment.get("MASTER_PORT", "29500"),
        help="a free port on machine 0 (default: %(default)s)",
    )

    server = parser.add_argument_group("generating with vLLM on this machine")
    server.add_argument("--vllm-gpus", type=int, metavar="N", help="start vLLM on the last N GPUs")
    server.add_argument("--vllm", metavar="PROGRAM", help=VLLM_HELP)
    server.add_argument(
        "--vllm-flags",
        type=shlex.split,
        action="extend",
        default=[],
        metavar="FLAGS",
        help="more flags for vLLM, as in --vllm-flags='--gpu-memory-utilization 0.8'",
    )
    server.add_argument(
        "--vllm-log", type=Path, metavar="FILE", help="vLLM's log (default: a new file in outputs/vllm/)"
    )


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help=RECIPE_HELP)
    parser.add_argument(
        "overrides", nargs=argparse.REMAINDER, help="the run's overrides; engine.url sets the servers' ports"
    )
    parser.add_argument(
        "--host",
        help="the address to listen on (default: loopback, because weight updates have no authentication)",
    )
    parser.add_argument("--vllm", metavar="PROGRAM", help=VLLM_HELP)
    parser.add_argument("--print", action="store_true", help="print vLLM's command without starting it")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="a checkpoint, a run's folder (for its latest checkpoint), or a model folder to push",
    )
    parser.add_argument(
        "to", type=Path, nargs="?", help="the folder to write (default: model_step_N in the run's folder)"
    )
    parser.add_argument("--base", help="for a LoRA run, the base model's location if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model's own code run")
    parser.add_argument("--push", metavar="REPOSITORY", help="upload the model to the Hugging Face Hub")
    parser.add_argument("--public", action="store_true", help="make the repository public (default: private)")
    parser.add_argument("--replace", action="store_true", help="push even if the repository has files")


def _summarise_recipe(name: str) -> str:
    """Return the first sentence of a recipe's docstring, read without the slow import of its file."""
    docstring = ast.get_docstring(ast.parse(recipe_file(name).read_bytes())) or name
    opening = re.sub(r" \(.*?\)", "", " ".join(docstring.split("\n\n")[0].split()))
    sentence = re.split(r"\.(?: |$)", opening)[0].replace("%", "%%")
    return sentence[0].lower() + sentence[1:] if name == "generate" else f"train: {sentence}"


def _run(arguments: argparse.Namespace, vllm_flags: list[str]) -> None:
    """Run a subcommand. Each imports only what it needs, so that the others start quickly."""
    match arguments.command:
        case "launch" if arguments.vllm_gpus is None:
            if vllm_flags or arguments.vllm or arguments.vllm_flags or arguments.vllm_log:
                raise UserError("--vllm, --vllm-flags, --vllm-log and flags after `--` need --vllm-gpus.")
            from padless.launch.torchrun import launch

            launch(arguments)
        case "launch":
            from padless.launch.process import prepare_process
            from padless.launch.vllm import launch_with_server

            prepare_process()
            launch_with_server(arguments, vllm_flags)
        case "serve":
            from padless.launch.process import prepare_process
            from padless.launch.vllm import serve

            prepare_process()
            serve(arguments, vllm_flags)
        case "export":
            from padless.checkpoints.export_command import export
            from padless.launch.process import prepare_process

            prepare_process()
            export(arguments)
        case "report":
            from padless.report.page import write_report

            folder = arguments.folders[0] if len(arguments.folders) == 1 else Path()
            write_report(arguments.folders, arguments.out or folder / "report.html")
        case "selftest":
            os.environ["HF_HUB_OFFLINE"] = "1"
            from padless.selftest.command import selftest

            out = arguments.out or Path(time.strftime("selftest_%Y-%m-%d_%H-%M-%S.json"))
            if not selftest(arguments.only, arguments.precision, out):
                sys.exit(1)
        case "dashboard":
            from padless.report.dashboard import create_dashboard

            print(create_dashboard(arguments.entity, arguments.project))
