"""A recipe's command-line arguments, split into Hydra's flags and the overrides."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# Hydra's flags that print something and run nothing.
PRINT_ONLY_FLAGS = {
    *("--help", "-h", "--hydra-help", "--version"),
    *("--cfg", "-c", "--info", "-i", "--shell-completion", "-sc"),
}
# Hydra's flags that say which config to compose, each with its short form.
CONFIG_FLAGS = {"--config-dir": "-cd", "--config-name": "-cn", "--config-path": "-cp"}
SWEEP_FLAGS = {"--multirun", "-m"}


@dataclass
class CommandLine:
    """The arguments that follow a recipe's file name, sorted by kind."""

    program: str  # the recipe's file, as the user typed it
    arguments: list[str]
    overrides: list[str] = field(default_factory=list)
    config_flags: dict[str, str] = field(default_factory=dict)  # the value of each of CONFIG_FLAGS given
    other_flags: set[str] = field(default_factory=set)

    @classmethod
    def parse(cls, program: str, arguments: Sequence[str]) -> "CommandLine":
        """Split the arguments into overrides and flags. They are not validated, since Hydra does that."""
        line, remaining = cls(program, list(arguments)), iter(arguments)
        for argument in remaining:
            flag, equals, value = argument.partition("=")
            if not argument.startswith("-"):
                line.overrides.append(argument)
            elif long_form := _find_config_flag(flag):
                line.config_flags[long_form] = value if equals else next(remaining, "")
            else:
                line.other_flags.add(flag)
        return line

    @property
    def is_sweep(self) -> bool:
        return bool(self.other_flags & SWEEP_FLAGS)

    @property
    def wants_help(self) -> bool:
        return bool(self.other_flags & {"--help", "-h"})

    @property
    def only_prints(self) -> bool:
        return bool(self.other_flags & PRINT_ONLY_FLAGS)


def _find_config_flag(flag: str) -> str | None:
    """Return which of Hydra's `--config-*` flags `flag` is, if any. Accept `-cd` or `--config-d` too."""
    for long_form, short_form in CONFIG_FLAGS.items():
        if flag == short_form or (flag.startswith("--config-") and long_form.startswith(flag)):
            return long_form
    return None
