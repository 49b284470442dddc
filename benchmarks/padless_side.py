"""Runs a recipe that takes turns with other processes. `alternate.py` starts it.

    python benchmarks/padless_side.py CHANGES recipes/sft.py OVERRIDES

CHANGES is JSON: fast paths to turn `off`, completions' `lengths`, or the `script` of the agent case.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from typing import Any

from agent_script import Script, force_in_padless
from alternate import end_turn
from fixed_lengths import fix_in_padless
from switches import SWITCHES

from padless.run import Run, Step
from padless.run.run import CachedScores


def take_turns(script: Script | None) -> None:
    steps = Run.steps

    def steps_in_turn(run: Run, *arguments: Any, **named: Any) -> Iterator[Step]:
        for step in steps(run, *arguments, **named):
            if step.number == 1:
                end_turn()
            yield step
            if script:
                step.log(script.take_counts())
            end_turn()

    Run.steps = steps_in_turn


def score_every_row_anew() -> None:
    """A GPU warms up on the rows that it then times, and DPO would remember the reference's scores."""
    scores = CachedScores.__call__

    def forgetting(cached: CachedScores, examples: Any) -> Any:
        cached.totals.clear()
        return scores(cached, examples)

    CachedScores.__call__ = forgetting


if __name__ == "__main__":
    changes = json.loads(sys.argv[1])
    script = Script(**changes["script"]) if changes.get("script") else None
    if script:
        force_in_padless(script)
    elif changes.get("lengths"):
        fix_in_padless(changes["lengths"])
    for name in changes.get("off", ()):
        SWITCHES[name]()
    score_every_row_anew()
    take_turns(script)
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
