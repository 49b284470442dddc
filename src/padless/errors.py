"""The one exception that is shown without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and, where there is one, the fix."""
