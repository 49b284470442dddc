"""Checks every model family in the installed transformers, and prints docs/reference/models.md's counts.

python -m tests.families.sweep [--jobs 2] [--keep FOLDER] [FAMILY ...]
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

import transformers

from tests.families.checking import FAILED, NOT_BUILT, PASSED, REFUSED, STAGES, check_family
from tests.families.shrinking import FAMILIES
from tests.recipes.forked import context


def outcomes(families, folder, jobs=1, stages=STAGES):
    """Each family is checked in a process of its own, under `folder`."""
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        yield from pool.map(partial(_check_quietly, folder, stages), families)


def _check_quietly(folder, stages, family):
    os.environ["PADLESS_CACHE"] = str(folder / "cache")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return check_family(family, folder / family, stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="model types; by default all")
    parser.add_argument("--jobs", type=int, default=1, help="how many families to check at once")
    parser.add_argument("--keep", type=Path, help="an empty folder to leave the checkpoints and runs in")
    given = parser.parse_args()
    if unknown := set(given.families) - set(FAMILIES):
        parser.error(f"transformers {transformers.__version__} has no family {min(unknown)}")

    counts = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(given.keep or temporary).resolve()
        for family, verdict, detail in outcomes(given.families or FAMILIES, folder, given.jobs):
            counts[verdict] += 1
            print(f"{family:28} {verdict}: {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}: {counts.total()} families")
    print(f"{counts.total() - counts[NOT_BUILT]:5} built")
    for verdict in (PASSED, REFUSED, FAILED, NOT_BUILT):
        print(f"{counts[verdict]:5} {verdict}")
    sys.exit(bool(counts[FAILED]))


if __name__ == "__main__":
    main()
