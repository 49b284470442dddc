"""Finds unknown flags, keys and options in a recipe's arguments and YAML files, and says what was meant.

Hydra refuses these too, but it only advises adding a `+`, which never helps with a key that the schema lacks.
"""

import re
from collections.abc import Iterator
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from padless.config.hints import find_nearest, suggest_key
from padless.config.keys import has_key, iter_keys
from padless.config.tree import get_nested, iter_leaves, override_key
from padless.errors import UserError
from padless.launch.arguments import PRINT_ONLY_FLAGS, SWEEP_FLAGS, CommandLine
from padless.launch.recipe_schema import (
    RecipeSchema,
    find_intended_recipe,
    initialize_hydra,
    list_bundled_recipes,
    list_options,
    list_suitable_options,
    list_swept_overrides,
    parse_overrides,
    read_bundled_schema,
)
from padless.paths import bundled

HYDRA_FLAGS = {*PRINT_ONLY_FLAGS, *SWEEP_FLAGS, "--run", "--resolve", "--package", "--experimental-rerun"}
# Hints for a user who gave their own model or file as a Hydra option, as in `model=Qwen/Qwen3-8B`.
OWN_CHOICES = {
    "model": "For any other model, write model.name_or_path={}.",
    "data": "For your own data, write data=file data.path={0}, or data=hub data.name={0}.",
    "reward": "For your own function, write reward=file reward.path={}.",
    "env": "For your own environment, write env=tools env.path={}, or likewise with env=text or env=agent.",
}


def check_for_typos(recipe: RecipeSchema[Any], command_line: CommandLine) -> None:
    """Raise a `UserError` with a hint if a flag, a key or an option is unknown.

    Any other mistake passes, and is reported when the config is composed for the run.
    """
    with initialize_hydra(recipe, command_line) as config_name:
        checker = _TypoChecker(recipe, config_name)
        for flag in sorted(command_line.other_flags):
            checker.check_flag(flag)
        # A word with no `=` is the value of a flag, as in `--cfg job`.
        checker.check_overrides([word for word in command_line.overrides if "=" in word or word[:1] == "~"])


class _TypoChecker:
    """Checks arguments against one recipe's schema and config groups, inside `initialize_hydra`."""

    def __init__(self, recipe: RecipeSchema[Any], config_name: str) -> None:
        self._recipe, self._config_name = recipe, config_name

    def check_flag(self, flag: str) -> None:
        # Hydra accepts abbreviated flags.
        if not flag.startswith("--") or any(known.startswith(flag) for known in HYDRA_FLAGS):
            return
        key = flag.removeprefix("--").replace("-", "_")
        hint = f"Write {key}=<value>." if has_key(self._recipe.schema, key) else self._suggest(key)
        raise self._error(f"There is no flag {flag}: settings are given as key=value.", hint)

    def check_overrides(self, overrides: list[str]) -> None:
        """Check the overrides for typos by composing them. A sweep is composed once for each swept option."""
        try:
            parsed = parse_overrides(overrides)
        except HydraException:
            return
        for key in (override.key_or_group for override in parsed):
            # Any sweep is resumed with checkpoint.resume, so the config's own check judges that key.
            if key != "checkpoint.resume" and (problem := self._recipe.schema.why_unused(key)):
                raise self._error(problem)
        first_job: list[str] = []
        further_options: list[str] = []
        for text, override in zip(overrides, parsed):
            if not override.is_sweep_override():
                first_job.append(text)
            elif override.is_discrete_sweep():
                swept = list_swept_overrides(override)
                first_job += swept[:1]
                if list_options(override.key_or_group):
                    further_options += swept[1:]
            else:
                self._check_key(override.key_or_group)

        self._check_job(first_job)
        for option in further_options:
            others = [text for text in first_job if override_key(text) != override_key(option)]
            self._check_job([*others, option])

    def _check_key(self, key: str, where: str = "") -> None:
        if re.match(r"hydra\b", key) or has_key(self._recipe.schema, key) or list_options(key):
            return
        raise self._error(f"There is no key {key}{where}.", self._suggest(key))

    def _check_job(self, overrides: list[str]) -> None:
        """Compose one run's config, and raise if it has a key that the recipe's config class lacks."""
        try:
            config = hydra.compose(self._config_name, overrides, return_hydra_config=True)
        except (HydraException, ValueError) as error:  # ValueError is for an option such as lora=true
            self._explain(error, overrides)
            return
        self._check_chosen_names(config, overrides)
        # Hydra checks neither `+key=value` nor a user's top-level YAML file that leaves out the schema.
        values: Any = OmegaConf.to_container(config)
        if get_nested(values, ("optimizer", "_target_")):  # its constructor judges the other keys
            del values["optimizer"]
        for key, _ in iter_leaves(values):
            self._check_key(".".join(key))
        for key in (values["hydra"]["sweeper"] or {}).get("params") or {}:
            self._check_key(override_key(key), " (set in hydra.sweeper.params)")

    def _explain(self, error: Exception, overrides: list[str]) -> None:
        """Raise a `UserError` with a hint if an unknown key or option caused Hydra's error."""
        for override in parse_overrides(overrides):
            key, value = override.key_or_group, override.value()
            self._check_key(key)
            options = list_options(key)
            if options and not override.is_delete() and not isinstance(value, dict):
                for option in value if isinstance(value, list) else [value]:
                    if option is not None and option not in options:
                        typed = str(option).lower() if isinstance(option, bool) else str(option)
                        raise self._unknown_option(key, typed)
        self._check_groups_suit_recipe(overrides)

        # The command line has no typo, so look for one in the YAML files.
        if isinstance(error, MissingConfigException):
            group, _, option = (error.missing_cfg_file or "").rpartition("/")
            if group and list_options(group):
                raise self._unknown_option(group, option)
        file = re.match(r"In '(.*?)':", str(error))
        for cause in _iter_causes(error):
            if isinstance(cause, ConfigKeyError | ConfigAttributeError) and cause.full_key:
                self._check_key(cause.full_key, f" (set in {file[1]}.yaml)" if file else "")

    def _check_groups_suit_recipe(self, overrides: list[str]) -> None:
        """Raise if an override names a Hydra group or option that only another bundled recipe can use."""
        own_groups = _read_groups(self._config_name)
        for override in overrides:
            group, _, option = override.partition("=")
            if not own_groups or not list_options(group):
                continue
            recipes = [name for name in list_bundled_recipes() if group in _read_groups(name)]
            if recipes and group not in own_groups:
                problem = f"This recipe has no group {group}."
                raise self._error(problem, f"Only these recipes have it: {', '.join(recipes)}.")
            intended = find_intended_recipe(f"{group}/{option}")
            if intended and intended != self._config_name and not self._composes([override]):
                raise self._other_recipes_option(group, option, intended)

    def _check_chosen_names(self, config: DictConfig, overrides: list[str]) -> None:
        """Raise for another recipe's option that composes but is invalid here, as in `dpo loss=jsd`."""
        allowed = {key.name: key.allowed for key in iter_keys(self._recipe.schema)}
        for override in overrides:
            group, _, option = override.partition("=")
            if not (names := allowed.get(f"{group}.name")):
                continue
            intended = find_intended_recipe(f"{group}/{option}")
            if intended and intended != self._config_name and config[group].name not in names.split(" or "):
                raise self._other_recipes_option(group, option, intended)

    def _other_recipes_option(self, group: str, option: str, recipe: str) -> UserError:
        return self._error(f"{group}={option} is for the recipe {recipe}.", self._describe_options(group))

    def _composes(self, overrides: list[str]) -> bool:
        try:
            hydra.compose(self._config_name, overrides)
        except HydraException:
            return False
        return True

    def _unknown_option(self, group: str, option: str) -> UserError:
        nearest = find_nearest(option, list_options(group))
        if group in OWN_CHOICES and (not nearest or re.search(r"[/.]", option)):
            hint = OWN_CHOICES[group].format(option)
        else:
            hint = f"Did you mean {group}={nearest}?" if nearest else ""
        return self._error(f"There is no option {group}={option}.", hint, self._describe_options(group))

    def _describe_options(self, group: str) -> str:
        options = list_suitable_options(group, self._config_name)
        return f"The options of {group} are {', '.join(options)}." if options else ""

    def _suggest(self, wrong: str) -> str:
        recipes_of_key: dict[str, list[str]] = {}
        for name in list_bundled_recipes():
            for key in _list_names(read_bundled_schema(name)):
                recipes_of_key.setdefault(key, []).append(name)
        return suggest_key(wrong, _list_names(self._recipe), recipes_of_key)

    def _error(self, *sentences: str) -> UserError:
        message = " ".join(filter(None, sentences))
        return UserError(f"{message}\n`{self._recipe.command} --help` lists every key and option.")


def _list_names(recipe: RecipeSchema[Any]) -> list[str]:
    """Return the keys that the recipe uses, and the groups of its YAML file if that is a bundled one."""
    names = [*(key.name for key in iter_keys(recipe.schema)), *_read_groups(recipe.config_name)]
    return [name for name in names if not recipe.schema.why_unused(name)]


def _read_groups(config_name: str) -> list[str]:
    """Return the groups in the defaults list of a bundled YAML file, and of the files that it includes."""
    file = bundled("conf") / f"{config_name}.yaml"
    if not file.is_file():
        return []
    groups: list[str] = []
    for entry in yaml.safe_load(file.read_bytes()).get("defaults", []):
        if isinstance(entry, str):
            groups += _read_groups(entry)
        else:
            groups += [name for name in entry if not name.startswith("override ")]
    return groups


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
