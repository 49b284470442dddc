"""Saves a checkpoint when training is stopped or fails, and prints the command that resumes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from padless.checkpoints.load import checkpoints_by_step
from padless.envs.environments import EnvironmentFailed
from padless.errors import Diverged, InvalidRunState, LogWriteError, NoSignal, UnsuitableDefault, UserError
from padless.parallel.failures import failed_on_all_ranks
from padless.parallel.ranks import Stopped
from padless.rollout.scoring import RewardFailed
from padless.run.loop import TrainingLoop


@contextmanager
def save_on_failure(loop: TrainingLoop) -> Iterator[None]:
    """Wrap a recipe's training: finish the run if the block ends well, and save a checkpoint if not."""
    ranks = loop.ranks
    with loop.invocation.stop_on_signals(ranks), ranks.deferring_stops(loop.is_mid_step):
        try:
            try:
                yield
            except SystemExit as request:  # `sys.exit()` in a recipe ends training as `break` does
                if request.code:
                    raise
            loop.finish()
        except Stopped:
            loop.save()
            _print_resume_command(loop)
            raise
        except Exception as error:
            _handle_failure(loop, error)
            raise


def _handle_failure(loop: TrainingLoop, error: Exception) -> None:
    """Save a checkpoint if every rank has failed, and tell the user how to continue the run."""
    # Saving needs all ranks. If only some have failed, the others are blocked in another collective.
    can_save = loop.weights_match_state and failed_on_all_ranks(loop.ranks, error)
    can_resume, cannot_write = False, isinstance(error, LogWriteError)
    if can_save:
        try:
            loop.logger.update_metadata(failed_in=_blame(error))
            can_resume = _save_after_failure(loop)
        except (UserError, OSError):  # a full disk must not hide the first error
            cannot_write = True

    if isinstance(error, Diverged) and can_save:
        error.args = (f"{error}\n{_advice_after_divergence(loop, can_resume)}",)
    elif isinstance(error, NoSignal):
        command = loop.invocation.resume_command("train.max_steps_without_signal=null")
        error.args = (f"{error}\nTo continue anyway:\n{command}",)
    elif cannot_write and isinstance(error, UserError):
        error.args = (f"{error}\n{_advice_after_full_disk(loop)}",)
    elif can_resume and not isinstance(error, UnsuitableDefault):
        _print_resume_command(loop)


def _blame(error: Exception) -> str | None:
    """Return which of the user's files raised the error: "reward", "env", "recipe" or None.

    A resume allows that file to have been edited, so that the user can fix the error.
    """
    if isinstance(error, RewardFailed):
        return "reward"
    if isinstance(error, EnvironmentFailed):
        return "env"
    return "recipe" if isinstance(error, InvalidRunState) or not isinstance(error, UserError) else None


def _save_after_failure(loop: TrainingLoop) -> bool:
    """Save the current weights, and return whether they are a completed step's, which a resume can use.

    No earlier checkpoint is removed, because the current weights may be the cause of the failure.
    """
    checkpoints = replace(loop.checkpoints, cfg=replace(loop.cfg.checkpoint, keep=None))
    if loop.try_to_complete_step():
        loop.save(checkpoints)
        return True

    # The unfinished step has changed weights, which cannot be undone without a costly spare copy.
    # So save these weights in a separate folder, which a resume ignores.
    failed_step = loop.state.step + 1
    checkpoints = replace(checkpoints, folder=checkpoints.folder / f"during_step_{failed_step}")
    loop.save(checkpoints)
    if saved := checkpoints.latest():
        loop.logger.console.stop()
        resume = "." if loop.invocation.sweep else f":\n{loop.invocation.resume_command()}"
        loop.logger.console.say(
            f"Step {failed_step} had already changed the weights, so a resume goes back to the latest "
            f"checkpoint{resume}\nTo keep those weights instead, and make that step again:\n"
            f"{loop.invocation.branch_command(saved)}"
        )
    return False


def _print_resume_command(loop: TrainingLoop) -> None:
    invocation, console = loop.invocation, loop.logger.console
    console.stop()
    command = "" if invocation.sweep else f" To resume:\n{invocation.resume_command()}"
    console.say(f"Stopped after step {loop.state.step}.{command}")
    loop.ranks.barrier()


def _advice_after_full_disk(loop: TrainingLoop) -> str:
    step = max(checkpoints_by_step(loop.checkpoints.folder), default=None)
    action = f"resume after step {step}" if step else "start again, since no checkpoint was saved"
    command = "." if loop.invocation.sweep else f":\n{loop.invocation.resume_command()}"
    return f"Once there is room to write, {action}{command}"


def _advice_after_divergence(loop: TrainingLoop, is_step_complete: bool) -> str:
    """Return commands that retry a diverged run in fp32, or from a checkpoint at a lower learning rate.

    If the NaN came before the step's first update, the latest weights would give it again at any learning
    rate. So the retry at a lower rate starts from an earlier checkpoint.
    """
    invocation, step = loop.invocation, loop.state.step
    saved = checkpoints_by_step(loop.checkpoints.folder)
    lines = []
    if is_step_complete and step in saved:
        in_fp32 = ["train.precision=fp32"] if loop.models.dtype != torch.float32 else []
        how = "in fp32" if in_fp32 else "with other settings, add them to"
        lines.append(f"Step {step} is saved. To continue from it {how}:")
        lines.append(invocation.branch_command(saved[step], *in_fp32))

    last_good_step = step - 1 if is_step_complete else step
    earlier = saved.get(max((number for number in saved if number <= last_good_step), default=-1))
    if not earlier and invocation.origin.is_branch:
        earlier = invocation.origin.checkpoint
    action = f"go back to {earlier.name}" if earlier else "start again"
    lines.append(f"To {action} at a lower rate:")
    lines.append(invocation.branch_command(earlier, f"optimizer.lr={loop.cfg.optimizer.lr / 10:g}"))
    return "\n".join(lines)
