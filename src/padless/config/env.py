"""Schema of the `env` section."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from padless.config.fields import LocatedSection, Resume, choice, number, setting
from padless.errors import UserError

# Built-in environments are named, not given by path, so that a stored config works in any installation.
BUILT_IN_PREFIX = "builtin:"
TASKS = Path(__file__).resolve().parents[1] / "envs" / "tasks"
# What `env: <name>` means in an entry of `data.sources` or `eval.sets`. It mirrors `conf/env/<name>.yaml`.
BUILT_IN_ENVS: dict[str, dict[str, Any]] = {
    "drawers": {"name": "text", "max_turns": 2},
    "calculator": {"name": "tools", "max_turns": 3},
}
# The defaults of an entry's `env: {name: agent}`. They mirror `conf/env/agent.yaml`.
AGENT_DEFAULTS: dict[str, Any] = {"max_turns": 100, "timeout": 600.0, "max_failed": 0.5}


@dataclass
class EnvConfig(LocatedSection):
    """The environment that answers the model's replies in multi-turn RL.

    Checkpoints store a digest of this class's `repr`, so its name and the order of its fields must stay, and
    a new field must stay out of the `repr`.
    """

    USUAL_LOCATION = "env"

    name: str = choice(
        "none",
        "text",
        "tools",
        "agent",
        help="The kind of environment for multi-turn RL: none, one that answers in text, one with tools, or "
        "an agent that calls the model itself. Set it with `env=`.",
    )
    path: str | None = setting(
        None,
        resume=Resume.SAME_FILES,
        help="The Python file that defines the environment or the agent, or `builtin:drawers` or "
        "`builtin:calculator`.",
    )
    max_turns: int = number(
        10,
        at_least=1,
        help="The most replies that the model gives in an episode. The environment still receives the last "
        "reply.",
    )
    timeout: float | None = number(
        60.0,
        above=0,
        resume=Resume.FREE,
        help="The seconds that one call of the environment may take, or an agent's whole episode without "
        "its waits for the model. null sets no limit.",
    )
    concurrency: int = number(
        256,
        at_least=1,
        resume=Resume.FREE,
        help="The most episodes that each rank runs at once, each with its own environment object.",
    )
    response_template: str | None = setting(
        None,
        help="How to parse tool calls out of a reply: the name of a built-in parsing template, or a JSON "
        "file. null uses the tokenizer's response template, or else a built-in one that matches its chat "
        "template.",
    )
    main_thread: bool = setting(
        False,
        resume=Resume.FREE,
        help="Run the environment's non-async methods on the main thread, one at a time, as TRL does. "
        "`env.concurrency=1` implies it.",
    )
    max_failing_steps: int | None = number(
        3,
        at_least=1,
        resume=Resume.FREE,
        help="Stop the run after this many steps in a row in which all tool calls fail, or all calls of one "
        "tool do. null never stops.",
    )
    max_failed: float = setting(
        0.0,
        resume=Resume.FREE,
        in_repr=False,
        is_allowed=lambda share: 0 <= share <= 1,
        allowed="a share from 0 to 1",
        help="Leave out episodes whose agent or environment raises or times out, and stop the run if more "
        "than this share of a step's or an evaluation's episodes do. 0 stops at the first, and 1 never.",
    )

    @property
    def active(self) -> bool:
        return self.name != "none"

    @property
    def built_in(self) -> bool:
        return str(self.path).startswith(BUILT_IN_PREFIX)

    def file(self) -> Path:
        """Return the Python file that defines the environment, which is bundled for `builtin:<name>`."""
        if self.built_in:
            tasks = {BUILT_IN_PREFIX + file.stem: file for file in sorted(TASKS.glob("[!_]*.py"))}
            if self.path not in tasks:
                raise UserError(
                    f"There is no {self.key('path')}={self.path}. Choose from {', '.join(tasks)}."
                )
            return tasks[self.path]
        path = Path(str(self.path)).expanduser().resolve()
        if not path.is_file() or path.suffix != ".py":
            raise UserError(f"{self.key('path')} must be a Python file, and there is none at {path}.")
        return path

    def check(self) -> None:
        if self.active and not self.path:
            raise UserError(f"env={self.name} needs {self.key('path')}=my_environment.py.")
        if self.response_template is not None and self.name not in ("tools", "agent"):
            raise UserError(f"{self.key('response_template')} needs env=tools or env=agent.")
        if not self.active:
            for name in (spec.name for spec in fields(self)):
                if getattr(self, name) != getattr(EnvConfig, name):
                    raise UserError(f"{self.key(name)} needs env=text or env=tools, or env=agent.")
