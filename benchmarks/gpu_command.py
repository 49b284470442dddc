"""The command line and the table that `gpu_cost.py` and `gpu_time.py` share."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_cases import CASES, Case
from harness import print_table

Figures = dict[str, Any]


def data_folder(name: str) -> Path:
    for file in ("gsm8k_train.jsonl", "hh_harmless_test.jsonl.gz"):
        if not Path(name, file).is_file():
            raise argparse.ArgumentTypeError(f"{name} has no {file}.")
    return Path(name)


def case_parser(description: str | None, cases: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--data", type=data_folder, help="the folder with the two data files")
    parser.add_argument("--case", choices=cases, nargs="+", default=cases, help="run only these")
    parser.add_argument("--profile", action="store_true", help="print each case's slowest kernels")
    return parser


def run_cases(
    arguments: argparse.Namespace, figures_of: Callable[[Case], Figures], columns: dict[str, str]
) -> None:
    """Prints a row for each case. `columns` maps a heading to the key of its figure."""
    results = {}

    def row(name: str) -> list[str]:
        results[name] = figures = figures_of(CASES[name])
        if arguments.json:  # after each case, so that a failure loses none before it
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
        peer = figures.get("peer_milliseconds")
        cells = [f"{figures[key]:,.0f}" if key in figures else "" for key in columns.values()]
        return [name, *cells, f"{peer / figures['milliseconds']:.2f}x" if peer else ""]

    print_table(["Case", *columns, "Against the peer"], map(row, arguments.case))
