"""A run that is stopped or fails saves what it can, and says how to go on."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from padless.checkpoints.load import checkpoints_by_step
from padless.envs import EnvironmentFailed
from padless.errors import Diverged, LogWriteError, NoSignal, UnsuitableDefault, UserError
from padless.parallel.failures import failed_on_all_ranks
from padless.parallel.ranks import Stopped
from padless.rollout.scoring import RewardFailed
from padless.run.loop import TrainingLoop


def train(training: TrainingLoop, recipe: Callable[[], None]) -> None:
    ranks, launch = training.ranks, training.launch
    with launch.stop_on_signals(ranks), ranks.deferring_stops(training.mid_step):
        try:
            _run_to_its_end(recipe)
            training.finish()
        except Stopped:
            training.save()
            _say_how_to_resume(training)
            raise
        except Exception as error:
            # A save is collective, and a rank that has not failed is waiting in another collective.
            can_save = training.has_begun and failed_on_all_ranks(ranks, error)
            whole, cannot_write = False, isinstance(error, LogWriteError)
            try:
                if can_save:
                    training.logger.describe(failed_in=_failed_in(error))
                    whole = _save_after_failure(training)
            except (UserError, OSError):  # a full disk must not hide the first error
                cannot_write = True
            if isinstance(error, Diverged) and can_save:
                error.args = (f"{error}\n{_how_to_go_back(training, whole)}",)
            elif isinstance(error, NoSignal):
                command = launch.resume_command("train.max_steps_without_signal=null")
                error.args = (f"{error}\nTo continue anyway:\n{command}",)
            elif cannot_write and isinstance(error, UserError):
                error.args = (f"{error}\n{_how_to_resume_with_space(training)}",)
            elif whole and not isinstance(error, UnsuitableDefault):
                _say_how_to_resume(training)
            raise


def _run_to_its_end(recipe: Callable[[], None]) -> None:
    """`sys.exit()` in the loop ends training as `break` does."""
    try:
        recipe()
    except SystemExit as request:
        if request.code:
            raise


def _failed_in(error: Exception) -> str | None:
    """The user's code that failed, which a resume then accepts edited."""
    if isinstance(error, RewardFailed):
        return "reward"
    if isinstance(error, EnvironmentFailed):
        return "env"
    return None if isinstance(error, UserError) else "recipe"


def _save_after_failure(training: TrainingLoop) -> bool:
    """Whether the weights were those of a whole step. No earlier checkpoint is removed: these may be bad."""
    keeping_all = replace(training.checkpoints, cfg=replace(training.cfg.checkpoint, keep=None))
    if training.complete_step():
        training.save(keeping_all)
        return True
    # A copy to fall back on would cost every step of every run as much as a checkpoint does.
    part_way = replace(keeping_all, folder=keeping_all.folder / f"during_step_{training.progress.step + 1}")
    training.save(part_way)
    if saved := part_way.latest():
        training.logger.console.stop()
        training.logger.console.say(
            f"Step {training.progress.step + 1} had made some of its updates, so a resume goes back to the "
            "latest checkpoint. To keep them and make that step again:\n"
            f"{training.launch.branch_command(saved)}"
        )
    return False


def _say_how_to_resume(training: TrainingLoop) -> None:
    launch, console = training.launch, training.logger.console
    console.stop()
    command = "" if launch.sweep else f" To resume:\n{launch.resume_command()}"
    console.say(f"Stopped after step {training.progress.step}.{command}")
    training.ranks.barrier()


def _how_to_resume_with_space(training: TrainingLoop) -> str:
    step = max(checkpoints_by_step(training.checkpoints.folder), default=None)
    start = f"resume after step {step}" if step else "start again, since no checkpoint was saved"
    command = "." if training.launch.sweep else f":\n{training.launch.resume_command()}"
    return f"Once there is room to write, {start}{command}"


def _how_to_go_back(training: TrainingLoop, whole: bool) -> str:
    """Weights that gave a NaN before any update would give it again, at whatever rate."""
    launch, step = training.launch, training.progress.step
    lower = f"optimizer.lr={training.cfg.optimizer.lr / 10:g}"
    saved = checkpoints_by_step(training.checkpoints.folder)
    earlier: Path | None = saved.get(max((n for n in saved if n < step + (not whole)), default=-1))
    earlier = earlier or (launch.origin.checkpoint if launch.origin.is_branch else None)
    lines = []
    if whole and step in saved:
        in_fp32 = ["train.precision=fp32"] if training.models.dtype != torch.float32 else []
        how = "in fp32" if in_fp32 else "with other settings, add them to"
        lines += [
            f"Step {step} is saved. To continue from it {how}:",
            launch.branch_command(saved[step], *in_fp32),
        ]
    start = f"go back to {earlier.name}" if earlier else "start again"
    return "\n".join([*lines, f"To {start} at a lower rate:", launch.branch_command(earlier, lower)])
