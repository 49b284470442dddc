"""The `@recipe` decorator, and the ways to start a recipe: as a command, or inside the calling process.

This module imports the training code only when a recipe starts, so that the command prints its first line
before transformers and Accelerate have loaded.
"""

import gc
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from padless.config import RunConfig
from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.launch.error_reporting import show_error
from padless.launch.help import print_help
from padless.launch.recipe_schema import RecipeSchema
from padless.launch.typos import check_for_typos
from padless.paths import recipe_file
from padless.run.spec import RecipeSpec, Trained
from padless.terminal import guard_stdout, is_main_rank

if TYPE_CHECKING:
    from padless.batch import Kind
    from padless.launch.compose import RunSetup
    from padless.run.run import Run

C = TypeVar("C", bound=RunConfig)

LOADED_MODULE_PREFIX = "padless_recipe_"  # starts the name of each module that `load_recipe` creates


@dataclass(frozen=True)
class Recipe(RecipeSchema[C]):
    """What `@recipe` returns: a training function, its config class, and the kind of data that it reads."""

    train: Callable[[C, "Run"], None]
    reads: "Kind | Callable[[C], Kind]"
    trains: Trained

    def __call__(self) -> None:
        """Run the recipe as a command: read `sys.argv`, handle signals, and exit if the run fails."""
        if sys._getframe(1).f_globals.get("__name__", "").startswith(LOADED_MODULE_PREFIX):
            raise UserError(
                f"{self.script} starts its recipe as soon as it is imported. "
                'Put that call under `if __name__ == "__main__":`.'
            )
        command_line = CommandLine.parse(sys.argv[0], sys.argv[1:])
        with guard_stdout():
            try:
                if command_line.wants_help:
                    return print_help(self, command_line)
                # Look for typos before the slow imports. Several ranks do it later, so that only one reports.
                if "WORLD_SIZE" not in os.environ:
                    check_for_typos(self, command_line)
            except UserError as error:
                show_error(error)
                sys.exit(1)
            if not command_line.only_prints and is_main_rank():
                print(f"Starting {self.script.stem}: importing libraries...", flush=True)

            gc.disable()  # collecting garbage would take a third of the imports' time
            try:
                from padless.launch.command import run_command
            finally:
                gc.freeze()
                gc.enable()

            run_command(self, command_line)

    def spec(self, cfg: C) -> RecipeSpec:
        """Return the kind of examples that the recipe reads under `cfg`, and the other `@recipe` options."""
        kind = self.reads(cfg) if callable(self.reads) else self.reads
        return RecipeSpec(kind, self.trains, self.from_rewards)

    def run(self, arguments: Sequence[str] = ()) -> Path:
        """Run the recipe in this process, and return the run's folder.

        `arguments` are the overrides and `--config-*` flags that the command takes, for one run. This reads
        no `sys.argv`, installs no signal handler and never exits: a user's mistake raises `UserError`.
        """
        from padless.launch.compose import remove_if_empty, run_job

        setup = self.configure(arguments)
        with remove_if_empty(setup.invocation.folder):
            run_job(self, setup)
        return setup.invocation.folder

    def configure(self, arguments: Sequence[str] = ()) -> "RunSetup[C]":
        """Compose and validate the config, and return it with the other arguments of `build_run`.

        It takes the same `arguments` as `run`, and writes nothing:

            with build_run(*main.configure(["seed=1"])) as run: ...
        """
        from padless.launch.compose import compose_run

        command_line = CommandLine.parse(str(self.script), arguments)
        try:
            return compose_run(self, command_line)
        except UserError:
            check_for_typos(self, command_line)  # raises a more helpful error, if a typo is the cause
            raise


def recipe(
    schema: type[C],
    config: str,
    reads: "Kind | Callable[[C], Kind]",
    trains: Trained = "policy",
    from_rewards: bool = True,
) -> Callable[[Callable[[C, "Run"], None]], Recipe[C]]:
    """Turn the function `train(cfg, run)` into a `Recipe`, which runs as a command when it is called.

    schema: the dataclass that `cfg` is an instance of.
    config: the name of the recipe's YAML file, in `conf/` or in `--config-dir`.
    reads: the kind of examples that the recipe trains on, or a function that chooses it from `cfg`.
    trains: whether the trained model is a policy or a reward model.
    from_rewards: False for a recipe that generates but needs no reward, such as on-policy distillation.
    """

    def decorate(train: Callable[[C, "Run"], None]) -> Recipe[C]:
        script = Path(inspect.getfile(train)).resolve()
        return Recipe(schema, config, script, from_rewards, train, reads, trains)

    return decorate


def load_recipe(name_or_path: str | os.PathLike[str]) -> Recipe[Any]:
    """Import a recipe's file and return its `Recipe`. Give a bundled recipe's name, or a `.py` file."""
    script = recipe_file(os.fspath(name_or_path)).resolve()
    module = ModuleType(LOADED_MODULE_PREFIX + script.stem)
    module.__file__ = str(script)
    sys.modules[module.__name__] = module  # dataclasses look up their annotations' names there
    sys.path.insert(0, str(script.parent))  # as `python script.py` does, for the modules beside it
    try:
        # Not importlib, which would write a __pycache__ folder beside the user's file.
        exec(compile(script.read_bytes(), script, "exec"), vars(module))
    finally:
        sys.path.remove(str(script.parent))

    recipes = {name: value for name, value in vars(module).items() if isinstance(value, Recipe)}
    if not recipes:
        raise UserError(f"{script} has no function that is marked with @recipe.")
    if len(recipes) > 1 and "main" not in recipes:
        raise UserError(
            f"{script} has several recipes: {', '.join(recipes)}. Rename the one to run to `main`."
        )
    return recipes.get("main") or recipes.popitem()[1]
