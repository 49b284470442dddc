"""The `padless` command."""

import argparse
import ast
import os
import re
import runpy
import sys
import time
from pathlib import Path

from padless.errors import UserError
from padless.launch.torchrun import add_launch_arguments, launch
from padless.paths import bundled, recipe_file
from padless.terminal import guard_stdout, printable

EXAMPLES = """\
A recipe takes Hydra overrides, and -m to sweep.

examples:
  padless grpo sampler=bucketed sampler.seed=42
  padless sft data=file data.path=rows.jsonl dry_run=true
  padless sft -m sampler=sequential,bucketed padding=global,auto
  padless launch --nproc 2 dpo lora=default
  padless serve grpo lora=default
  padless launch --vllm-gpus 2 grpo
  padless export <run>/model --push my-model
  padless selftest
  padless grpo --help      (every key, with its value)

groups, chosen as group=option:
"""


def main() -> None:
    recipes = sorted(file.stem for file in bundled("recipes").glob("*.py"))
    try:
        if sys.argv[1:2] and sys.argv[1] in recipes:
            # Hydra reads the rest of the line itself.
            script = recipe_file(sys.argv[1])
            sys.argv = [str(script), *sys.argv[2:]]
            runpy.run_path(str(script), run_name="__main__")
        else:
            words, vllm_flags = sys.argv[1:] or ["--help"], list[str]()
            if "--" in words and (words[0] == "serve" or any(word.startswith("--vllm") for word in words)):
                words, vllm_flags = words[: words.index("--")], words[words.index("--") + 1 :]
            with guard_stdout():
                _run(_parser(recipes).parse_args(words), vllm_flags)
    except UserError as error:
        sys.exit(f"Error: {printable(str(error))}")


def _parser(recipes: list[str]) -> argparse.ArgumentParser:
    groups = sorted(path for path in bundled("conf").iterdir() if path.is_dir() and path.name != "hydra")
    listing = [f"  {g.name}: {', '.join(sorted(file.stem for file in g.glob('*.yaml')))}" for g in groups]
    parser = argparse.ArgumentParser(
        "padless",
        description="Post-train language models without computing padding.",
        epilog=EXAMPLES + "\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name in recipes:
        commands.add_parser(name, help=_summary(name))
    add_launch_arguments(commands.add_parser("launch", help="run a recipe on several devices or machines"))

    serve = commands.add_parser(
        "serve",
        help="start vLLM with the flags that a run needs",
        usage="padless serve [options] recipe [overrides] [-- more of vLLM's flags]",
        epilog="example: padless serve grpo lora=default -- --gpu-memory-utilization 0.8",
    )
    serve.add_argument("--host", help="default: loopback, since the weight routes have no authentication")
    serve.add_argument("--vllm", metavar="PROGRAM", help="default: the vllm on PATH")
    serve.add_argument("--print", action="store_true", help="only print the command")
    serve.add_argument("recipe", help="grpo, ppo, or the path of a recipe")
    serve.add_argument("overrides", nargs=argparse.REMAINDER, help="the run's; engine.url gives the port")

    export = commands.add_parser("export", help="make a checkpoint a from_pretrained folder, or push one")
    export.add_argument(
        "checkpoint",
        type=Path,
        help="a checkpoint, a run's folder for its latest, or a model's folder to push",
    )
    export.add_argument("to", type=Path, nargs="?", help="default: model_step_N in the run's folder")
    export.add_argument("--base", help="under LoRA, where the starting model is now, if it has moved")
    export.add_argument("--trust-remote-code", action="store_true", help="let the model's own code run")
    export.add_argument("--push", metavar="REPOSITORY", help="upload it to the Hugging Face Hub")
    export.add_argument("--public", action="store_true", help="default: the repository is private")
    export.add_argument("--replace", action="store_true", help="push to a repository that already has files")

    report = commands.add_parser("report", help="compare runs in a table and a page")
    report.add_argument("folders", type=Path, nargs="+")
    report.add_argument("--out", type=Path, help="default: report.html, in the folder if there is just one")

    selftest = commands.add_parser("selftest", help="hold this machine's device to the oracle, and time it")
    selftest.add_argument("--out", type=Path, help="the report; default: selftest_<time>.json")
    selftest.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    selftest.add_argument(
        "--only", nargs="+", help="some of: kernels layouts compiled recipes speed sharding"
    )

    dashboard = commands.add_parser("dashboard", help="create the W&B workspace")
    dashboard.add_argument("--entity")
    dashboard.add_argument("--project", default="padless")
    return parser


def _summary(recipe: str) -> str:
    """The first sentence of its docstring, without the citation. Importing it would take seconds."""
    docstring = ast.get_docstring(ast.parse(recipe_file(recipe).read_bytes())) or recipe
    opening = re.sub(r" \(.*?\)", "", " ".join(docstring.split("\n\n")[0].split()))
    sentence = re.split(r"\.(?: |$)", opening)[0].replace("%", "%%")
    return f"train: {sentence[0].lower() + sentence[1:] if sentence[1:2].islower() else sentence}"


def _run(arguments: argparse.Namespace, vllm_flags: list[str]) -> None:
    """Each command imports only what it needs: torch alone takes seconds."""
    match arguments.command:
        case "launch" if arguments.vllm_gpus is None:
            if vllm_flags or arguments.vllm or arguments.vllm_flags or arguments.vllm_log:
                raise UserError("Options and flags for vLLM need --vllm-gpus.")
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

            place = arguments.folders[0] if len(arguments.folders) == 1 else Path()
            write_report(arguments.folders, arguments.out or place / "report.html")
        case "selftest":
            os.environ["HF_HUB_OFFLINE"] = "1"
            from padless.selftest.command import selftest

            out = arguments.out or Path(time.strftime("selftest_%Y-%m-%d_%H-%M-%S.json"))
            if not selftest(arguments.only, arguments.precision, out):
                sys.exit(1)
        case "dashboard":
            from padless.report.dashboard import create_dashboard

            print(create_dashboard(arguments.entity, arguments.project))
