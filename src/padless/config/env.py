"""The `env` group."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.config.fields import choice, number
from padless.errors import UserError

BUILT_IN_PREFIX = "builtin:"  # in place of a folder, so that a stored config holds no path of an installation
TASKS = Path(__file__).resolve().parents[1] / "envs" / "tasks"
# As `conf/env/` has them, for a source or an evaluation set that names one.
BUILT_IN_ENVS: dict[str, dict[str, Any]] = {
    "drawers": {"name": "text", "max_turns": 2},
    "calculator": {"name": "tools", "max_turns": 3},
}


@dataclass
class EnvConfig:
    name: str = choice("none", "text", "tools")
    path: str | None = None  # a Python file, or builtin:<task>
    max_turns: int = number(10, at_least=1)  # replies of the model's in an episode
    timeout: float | None = number(60.0, above=0)  # seconds a call; null waits for ever
    concurrency: int = number(256, at_least=1)  # instances alive, and calls in flight, on each rank
    response_template: str | None = None  # how to find tool calls: a built-in one's name, or a JSON file
    main_thread: bool = False  # run plain methods on the main thread, one at a time, as TRL does
    max_failing_steps: int | None = number(3, at_least=1)  # in a row, in which every tool call fails

    @property
    def active(self) -> bool:
        return self.name != "none"

    @property
    def built_in(self) -> bool:
        return str(self.path).startswith(BUILT_IN_PREFIX)

    def file(self) -> Path:
        if self.built_in:
            tasks = {BUILT_IN_PREFIX + file.stem: file for file in sorted(TASKS.glob("[!_]*.py"))}
            if self.path not in tasks:
                raise UserError(f"There is no env.path={self.path}. Choose from {', '.join(tasks)}.")
            return tasks[self.path]
        path = Path(str(self.path)).expanduser().resolve()
        if not path.is_file() or path.suffix != ".py":
            raise UserError(f"env.path must be a Python file, and there is none at {path}.")
        return path

    def check(self) -> None:
        if self.active and not self.path:
            raise UserError(f"env={self.name} needs env.path=my_environment.py.")
        if self.response_template is not None and self.name != "tools":
            raise UserError("env.response_template needs env=tools.")
        keys = ("path", "max_turns", "timeout", "concurrency", "main_thread", "max_failing_steps")
        for key in () if self.active else keys:
            if getattr(self, key) != getattr(EnvConfig, key):
                raise UserError(f"env.{key} needs env=text or env=tools.")
