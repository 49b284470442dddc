"""`padless.train`: run a recipe from Python. The run is a child process, so the caller imports no torch."""

from padless.api.child import RunFailed
from padless.api.training import Result, train
from padless.errors import UserError

__all__ = ["Result", "RunFailed", "UserError", "train"]
