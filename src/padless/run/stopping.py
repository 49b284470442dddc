"""A run that is stopped or fails saves what it can, and says how to go on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from padless.errors import Diverged, NoSignal, UserError
from padless.parallel.ranks import Stopped
from padless.run.faults import failed_on_all_ranks, noting_signals
from padless.run.judge import RewardFailed
from padless.run.run import Run


def train(run: Run, recipe: Callable[[Run], None]) -> None:
    ranks, launch = run.ranks, run.launch
    with noting_signals(ranks):
        try:
            recipe(run)
            run.finish()
        except Stopped:
            run.save()
            _say_how_to_resume(run)
            raise
        except Exception as error:
            # A save is collective, and a rank that has not failed is waiting in another collective.
            if not (run.has_begun and failed_on_all_ranks(ranks, error)):
                raise
            mine = (
                "reward"
                if isinstance(error, RewardFailed)
                else None
                if isinstance(error, UserError)
                else "recipe"
            )
            run.logger.describe(failed_in=mine)
            whole = False
            with suppress(UserError, OSError):  # a full disk must not hide the first error
                whole = _save_after_failure(run)
            if isinstance(error, Diverged):
                error.args = (f"{error}\n{_how_to_go_back(run, whole)}",)
            elif isinstance(error, NoSignal):
                command = launch.resume_command("train.max_steps_without_signal=null")
                error.args = (f"{error}\nTo go on all the same:\n{command}",)
            elif whole:
                _say_how_to_resume(run)
            raise


def _save_after_failure(run: Run) -> bool:
    """Whether the weights were those of a whole step. No earlier checkpoint is removed: these may be bad."""
    keeping_all = replace(run.checkpoints, cfg=replace(run.cfg.checkpoint, keep=None))
    if run.complete_step():
        run.save(keeping_all)
        return True
    # A copy to fall back on would cost every step of every run as much as a checkpoint does.
    part_way = replace(keeping_all, folder=keeping_all.folder / f"during_step_{run.progress.step + 1}")
    run.save(part_way)
    if saved := part_way.latest():
        run.logger.console.stop()
        run.logger.console.say(
            f"Step {run.progress.step + 1} had made some of its updates, so a resume goes back to the latest "
            f"checkpoint. To keep them and make that step again:\n{run.launch.branch_command(saved)}"
        )
    return False


def _say_how_to_resume(run: Run) -> None:
    launch, console = run.launch, run.logger.console
    console.stop()
    command = "" if launch.sweep else f" To carry on:\n{launch.resume_command()}"
    console.say(f"Stopped after step {run.progress.step}.{command}")
    run.ranks.barrier()


def _how_to_go_back(run: Run, whole: bool) -> str:
    """Weights that gave a NaN before any update would give it again, at whatever rate."""
    launch, step = run.launch, run.progress.step
    lower = f"optimizer.lr={run.cfg.optimizer.lr / 10:g}"
    saved = {
        int(path.name.removeprefix("step_")): path for path in run.checkpoints.folder.glob("step_[0-9]*[0-9]")
    }
    earlier: Path | None = saved.get(max((n for n in saved if n < step + (not whole)), default=-1))
    earlier = earlier or (launch.origin.checkpoint if launch.origin.is_branch else None)
    lines = []
    if whole and step in saved:
        in_fp32 = ["train.precision=fp32"] if run.models.dtype != torch.float32 else []
        how = "in fp32" if in_fp32 else "with other settings, add them to"
        lines += [
            f"Step {step} is saved. To go on from it {how}:",
            launch.branch_command(saved[step], *in_fp32),
        ]
    start = f"go back to {earlier.name}" if earlier else "start again"
    return "\n".join([*lines, f"To {start} at a lower rate:", launch.branch_command(earlier, lower)])
