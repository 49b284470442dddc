"""Measure a transfer of the full weights to vLLM through shared memory and through the run's folder.

    padless serve grpo train.precision=fp32 data.max_length=256
    python benchmarks/weight_transfer.py --url http://127.0.0.1:8000

A transfer lasts until the server has loaded the weights and passed their check. It needs Linux, which counts
the bytes that a process writes to files on a disk, whether or not they have left the page cache.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import cast

import psutil
from harness import build_model_parser, print_table

from padless.engines.vllm.engine import VllmEngine
from padless.run import build_run, load_recipe

# The value of `WeightFolders.why_not_shared` that selects each place.
PLACES = {"Shared memory": "", "The run's folder": "the benchmark asks for it"}


def measure(arguments: argparse.Namespace) -> dict[str, list[tuple[float, int]]]:
    """Return each transfer's seconds and bytes written to disk, from one run that alternates the places."""
    overrides = f"""
        engine=vllm engine.url={arguments.url} data.max_length=256 train.precision={arguments.precision}
        eval.max_examples=0
    """.split()
    results: dict[str, list[tuple[float, int]]] = {place: [] for place in PLACES}
    process = psutil.Process()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        overrides += [f"model.name_or_path='{arguments.model}'", f"hydra.run.dir='{folder}'"]
        with build_run(*load_recipe("grpo").configure(overrides)) as run:
            folders = cast(VllmEngine, run.generator.engine)._folders
            if folders.why_not_shared:
                raise SystemExit(f"Shared memory is not in use, because {folders.why_not_shared}.")
            for place in list(PLACES) * arguments.transfers:
                folders.why_not_shared = PLACES[place]
                run.policy.weights.refresh()  # as a training step does
                started, before = time.perf_counter(), process.io_counters().write_bytes
                run.generator.generate([], (0,))
                written = process.io_counters().write_bytes - before
                results[place].append((time.perf_counter() - started, written))
    return results


def main() -> None:
    parser = build_model_parser(__doc__)
    parser.add_argument("--url", required=True, help="the address of a vLLM server on this machine")
    parser.add_argument("--precision", default="fp32", help="train.precision")
    parser.add_argument("--folder", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--transfers", type=int, default=10, help="timed transfers through each place")
    results = measure(parser.parse_args())
    on_disk, rows = median(seconds for seconds, _ in results["The run's folder"]), []
    for place, pairs in results.items():
        seconds, written = zip(*pairs)
        spread = f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        rows.append([place, f"{median(written) / 1e6:,.0f}", spread, f"{median(seconds) / on_disk:.2f}"])
    print_table(["Weights go through", "MB written to disk", "Seconds (range)", "Relative time"], rows)


if __name__ == "__main__":
    main()
