"""`padless.train`: a recipe from Python. It runs in a child process, and nothing here imports torch."""

from padless.api.child import RunFailed
from padless.api.training import Result, train
from padless.errors import UserError

__all__ = ["Result", "RunFailed", "UserError", "train"]
