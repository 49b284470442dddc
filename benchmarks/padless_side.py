"""Runs a recipe that pauses after each step, so that `alternate.py` can time it against other processes.

    python benchmarks/padless_side.py PATCHES recipes/sft.py OVERRIDES

PATCHES is a JSON object with up to three keys. `off` lists switches from `switches.py`, `lengths` has the
forced length of each completion, and `script` has the arguments of an `AgentScript`.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from typing import Any

from alternate import end_turn
from forced_tokens import AgentScript, force_lengths_in_padless, force_script_in_padless
from harness import patch
from switches import SWITCHES

from padless.run import Run, Step
from padless.run.run import CachedScores


def pause_between_steps(script: AgentScript | None) -> None:
    """Make `run.steps` end this process's turn before the first step and after every step."""
    steps = Run.steps

    def steps_with_pauses(run: Run, *args: Any, **kwargs: Any) -> Iterator[Step]:
        for step in steps(run, *args, **kwargs):
            if step.number == 1:
                end_turn()
            yield step
            if script:
                step.log(script.pop_token_counts())
            end_turn()

    patch(Run, "steps", steps_with_pauses)


def disable_score_cache() -> None:
    """Make DPO's reference model score every row in every step.

    On a GPU the timed rows are also the warm-up, so their scores would otherwise come from the cache.
    """
    score = CachedScores.__call__

    def score_uncached(cached: CachedScores, examples: Any) -> Any:
        cached.logprobs.clear()
        return score(cached, examples)

    patch(CachedScores, "__call__", score_uncached)


if __name__ == "__main__":
    patches = json.loads(sys.argv[1])
    script = AgentScript(**patches["script"]) if patches.get("script") else None
    if script:
        force_script_in_padless(script)
    elif patches.get("lengths"):
        force_lengths_in_padless(patches["lengths"])
    for name in patches.get("off", ()):
        SWITCHES[name]()
    disable_score_cache()
    pause_between_steps(script)
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
