"""Compiles a run's models, if `train.compile` says so, and goes back to eager mode where that fails."""

from collections.abc import Callable

from padless.kernels.compile import Compiler
from padless.kernels.compile_check import check_compiled
from padless.kernels.select_kernels import FastPathChecks
from padless.learner import Learner
from padless.model.heads import Scorer
from padless.run.job import Job

COMPILED = "compiled blocks"


class Compiling:
    def __init__(self, job: Job, checks: FastPathChecks, on_gpu: bool, say: Callable[[str], None]) -> None:
        self._job, self._checks, self._say = job, checks, say
        self.is_on = job.compiles(on_gpu, checks.ranks.size)  # until the policy fails its check
        self.is_too_short = on_gpu and job.steps > 0 and job.cfg.train.compile == "auto" and not self.is_on

    def prepare(self, module: Scorer) -> None:
        """Call it before sharding copies the module, so that the trial of memory runs compiled too."""
        module.compiler = Compiler(module) if self.is_on else None

    def check(self, learner: Learner, role: str) -> None:
        """This is where the compiler runs. Call it once the model has all its adapters and hooks."""
        module = learner.weights.module
        if not module.is_compiled:
            return
        self._say(f"Compiling the {role}. The first time can take a minute; later runs use the cache.")
        path = COMPILED if role == "policy" else f"{COMPILED} in the {role}"
        arguments = learner.weights, learner.layout, learner.planner.max_tokens, self._job.max_length
        with learner.scoring():
            module.compiler.enabled = self._checks.passes(path, check_compiled, *arguments)
        if role == "policy":
            self.is_on = module.is_compiled
