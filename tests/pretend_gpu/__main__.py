"""Runs a script on the pretend GPU, and prints what the card was asked as a last line of JSON.

python tests/pretend_gpu recipes/grpo.py sampler=bucketed
./launch.sh --nproc 2 tests/pretend_gpu/__main__.py --gib 15 --no-bf16 recipes/sft.py
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--no-bf16", action="store_true", help="a card like the T4")
    parser.add_argument("--gib", type=float, help="count memory, and run out of it past so much")
    parser.add_argument(
        "--taken-gib", default="0", help="by another process; one number, or one for each rank"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def pass_on_to_ranks(flags):
    """Give the pretend GPU to any ranks that the script launches, as `padless selftest` does."""

    class Popen(subprocess.Popen):
        def __init__(self, command, *args, **options):
            if command[1:4] == ["-m", "padless", "launch"]:
                command = [*command[:5], __file__, *flags, *command[5:]]
            super().__init__(command, *args, **options)

    subprocess.Popen = Popen


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from padless.kernels.kernel_checks import PROBE_LENGTH
    from tests.pretend_gpu import pretend_gpu

    # A real GPU's check must span its kernels' tiles, and these have none. test_attention.py runs it in full.
    PROBE_LENGTH["cuda"] = PROBE_LENGTH["cpu"]
    arguments = parse_arguments()
    pass_on_to_ranks(sys.argv[1 : -len(arguments.command)])
    rank, taken = int(os.environ.get("RANK", 0)), arguments.taken_gib.split(",")
    settings = {
        "bf16": not arguments.no_bf16,
        "gib": arguments.gib,
        "taken_gib": float(taken[rank % len(taken)]),
    }
    sys.argv = arguments.command
    with pretend_gpu(**settings) as card:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            counts = {"syncs": card.syncs.total(), "cudnn plans": len(card.cudnn_plans), "peak": card.peak}
            print(json.dumps({"rank": rank} | card.calls | counts), flush=True)
    if "RANK" in os.environ:  # gloo's threads hold on to the card, and abort if Python goes before they do
        os._exit(0)
