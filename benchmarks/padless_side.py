"""Runs a recipe that takes turns with other processes. `alternate.py` starts it.

python benchmarks/padless_side.py '{"off": ["lean blocks"]}' recipes/sft.py OVERRIDES
"""

import json
import runpy
import sys
from collections.abc import Iterator
from typing import Any

from alternate import end_turn
from fixed_lengths import fix_in_padless
from switches import SWITCHES

from padless.run import Run, Step


def take_turns() -> None:
    steps = Run.steps

    def steps_in_turn(run: Run, *arguments: Any, **named: Any) -> Iterator[Step]:
        for step in steps(run, *arguments, **named):
            yield step
            end_turn()

    Run.steps = steps_in_turn
    Run.finish = lambda _: None  # nobody reads the trained model


if __name__ == "__main__":
    changes = json.loads(sys.argv[1])
    if changes.get("lengths"):
        fix_in_padless(changes["lengths"])
    for name in changes.get("off", ()):
        SWITCHES[name]()
    take_turns()
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
