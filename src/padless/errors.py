"""Errors as users see them: short, and without a traceback."""

ON_ALL_RANKS = "on_all_ranks"  # an attribute of an error, once it is known whether every rank has raised it


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and, where there is one, the fix."""


class Diverged(UserError):
    """The loss, its gradient or the logits are no longer finite."""


class UnsuitableDefault(UserError):
    """A default does not suit the model. A resume would keep it, so the run must start again."""


class NoSignal(UserError):
    """Step after step has had nothing to teach the policy."""


class LogWriteError(UserError):
    """One of a run's logs could not be written, as on a full disk."""


def first_line(error: BaseException) -> str:
    """Libraries put the cause first, and then pages of advice."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
