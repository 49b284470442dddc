"""A recipe's config dataclass, and the Hydra groups and options (such as `loss=gspo`) that it can use.

Nothing here imports torch, so that `--help` and the check for mistyped keys answer at once.
"""

import ast
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin

from padless.config import RunConfig
from padless.config.defaults import register_defaults
from padless.config.tree import omegaconf_errors
from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.paths import bundled

C = TypeVar("C", bound=RunConfig)


@dataclass(frozen=True)
class RecipeSchema(Generic[C]):
    """The part of a recipe that defines its config: the dataclass and the name of the YAML file."""

    schema: type[C]
    config_name: str
    script: Path  # the recipe's Python file
    from_rewards: bool  # as given to `@recipe`; it decides what `reward=auto` means

    @property
    def command(self) -> str:
        """The shell words that start the recipe."""
        if self.script.parent == bundled("recipes").resolve():
            return f"padless {self.script.stem}"
        return f"python {self.script.name}"


def list_bundled_recipes() -> list[str]:
    return sorted(file.stem for file in bundled("recipes").glob("*.py"))


@cache
def read_bundled_schema(name: str) -> RecipeSchema[Any]:
    """Build a bundled recipe's config dataclass from its source, since importing the file imports torch.

    Only the class's fields and the file's imports from `dataclasses` and `padless.config` are executed. The
    class therefore lacks its methods, such as `check`.
    """
    script = (bundled("recipes") / f"{name}.py").resolve()
    statements = ast.parse(script.read_bytes()).body
    call = next(
        decorator
        for statement in statements
        for decorator in getattr(statement, "decorator_list", ())
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "recipe"
    )
    class_name = ast.unparse(call.args[0])
    constants = {kw.arg: kw.value.value for kw in call.keywords if isinstance(kw.value, ast.Constant)}

    body: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.module in ("dataclasses", "padless.config"):
            body.append(statement)
        elif isinstance(statement, ast.ClassDef) and statement.name == class_name:
            statement.body = [line for line in statement.body if not isinstance(line, ast.FunctionDef)]
            body.append(statement)
    module = ModuleType(f"padless_schema_{name}")
    sys.modules[module.__name__] = module  # OmegaConf looks up a dataclass's annotations there
    exec(compile(ast.Module(body, []), script, "exec"), vars(module))
    return RecipeSchema(
        getattr(module, class_name),
        str(constants["config"]),
        script,
        bool(constants.get("from_rewards", True)),
    )


class _ConfigDirPlugin(SearchPathPlugin):
    """Adds `--config-dir` to Hydra's search path. The compose API has no argument for a second folder."""

    folder: ClassVar[Path | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder:
            search_path.append("command-line", f"file://{self.folder}")


@contextmanager
def initialize_hydra(recipe: RecipeSchema[Any], command_line: CommandLine) -> Iterator[str]:
    """Make `hydra.compose` find the recipe's configs, and yield the name of the primary one.

    Hydra's errors become `UserError`. Its global state is restored afterwards, for a caller that uses Hydra.
    """
    flags = command_line.config_flags
    config_path = recipe.script.parent / flags.get("--config-path", bundled("conf"))
    if "--config-dir" in flags:
        folder = Path(flags["--config-dir"]).absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir: there is no folder {folder}.")
        Plugins.instance().register(_ConfigDirPlugin)
        _ConfigDirPlugin.folder = folder
    register_defaults(recipe.schema)

    global_hydra, current_job = GlobalHydra.instance(), HydraConfig.instance()
    before = global_hydra.hydra, current_job.cfg
    global_hydra.clear()
    try:
        with omegaconf_errors(), hydra.initialize_config_dir(str(config_path), recipe.script.stem, "1.3"):
            yield flags.get("--config-name", recipe.config_name)
    except HydraException as error:
        messages = [str(error).partition("Config search path:")[0].strip(), str(error.__cause__ or "")]
        raise UserError("\n".join(filter(None, messages))) from error
    finally:
        _ConfigDirPlugin.folder = None
        GlobalHydra.instance().hydra, current_job.cfg = before


def parse_overrides(overrides: list[str]) -> list[Override]:
    """Parse overrides with Hydra's grammar. Call it inside `initialize_hydra`."""
    return OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(overrides)


def without_sweeps(overrides: list[str]) -> list[str]:
    """Drop the overrides that sweep several values, such as `seed=1,2`. Call it inside `initialize_hydra`."""
    return [
        text for text, parsed in zip(overrides, parse_overrides(overrides)) if not parsed.is_sweep_override()
    ]


def list_swept_overrides(sweep: Override) -> list[str]:
    """Return one override for each value of a discrete sweep: `seed=1` and `seed=2` for `seed=1,2`."""
    return [f"{sweep.get_key_element()}={value}" for value in sweep.sweep_string_iterator()]


def list_options(group: str) -> list[str]:
    """Return a config group's options, or nothing if there is no such group. Needs `initialize_hydra`."""
    return list(GlobalHydra.instance().config_loader().get_group_options(group))


def list_suitable_options(group: str, config_name: str) -> list[str]:
    """Return a group's options, leaving out those meant for a bundled recipe other than `config_name`."""
    options = list_options(group)
    if config_name not in list_bundled_recipes():
        return options
    return [name for name in options if find_intended_recipe(f"{group}/{name}") in (None, config_name)]


def read_description(config: str) -> str:
    """Return the comment at the top of a bundled YAML file such as `loss/gspo`, or "" for any other file."""
    file = bundled("conf") / f"{config}.yaml"
    lines = file.read_text(encoding="utf-8").splitlines() if file.is_file() else []
    comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    return " ".join(line.lstrip("# ") for line in comments if "@package" not in line)


def find_intended_recipe(config: str) -> str | None:
    """Return the recipe that a YAML file such as `loss/gspo` is for, from its comment "For <recipe>.py"."""
    match = re.match(r"For (\w+)\.py", read_description(config))
    return match[1] if match else None
