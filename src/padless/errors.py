"""Errors that are shown to the user as a short message, without a traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and, where there is one, the remedy."""


class Diverged(UserError):
    """The loss, its gradient or the logits are not finite."""


class UnsuitableDefault(UserError):
    """A default setting does not suit the model. A resume would keep the default, so a new run is needed."""


class NoSignal(UserError):
    """Many RL steps in a row gave the policy no gradient, for example because all rewards were equal."""


class InvalidRunState(UserError):
    """The recipe has put something in `run.state` that a resumed run would not get back."""


class LogWriteError(UserError):
    """One of a run's logs could not be written, as on a full disk."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, where libraries put the cause, cut to 300 characters."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
