"""The `--help` page of a recipe, and the reference page of all keys. Both come from the schemas and `conf/`.

To update the reference page, run `python -m padless.launch.help > docs/reference/keys.md`.
"""

import ast
import re
import shutil
import textwrap
from collections.abc import Iterable
from dataclasses import asdict
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import hydra
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from padless.config import GenerateConfig, RunConfig
from padless.config.data import BUILT_IN_TASKS
from padless.config.defaults import apply_defaults, is_computed_default, is_default
from padless.config.keys import ConfigKey, iter_keys, resume_policy
from padless.config.tree import Tree, get_nested, iter_leaves
from padless.launch.arguments import CommandLine
from padless.launch.recipe_schema import (
    RecipeSchema,
    initialize_hydra,
    list_bundled_recipes,
    list_options,
    list_suitable_options,
    read_bundled_schema,
    read_description,
    without_sweeps,
)
from padless.launch.typos import check_for_typos
from padless.paths import bundled
from padless.terminal import is_main_rank, printable

LEFT_COLUMN, MAX_WIDTH = 38, 120  # of the help page, in characters
TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    list: "list",
    dict: "mapping",
    Any: "text, or a list of texts",
}
KEY_COLUMNS = ("Config key", "Meaning", "Default value", "Allowed values", "Changing it once a run began")
ORIGIN_COLUMNS = ("Recipe", "Where its default hyperparameters come from")
OPTION_COLUMNS = ("Option", "Meaning", "Config values that it sets", "Recipes that use it by default")

USAGE = """\
usage: {command} [group=option ...] [key=value ...] [-m] [--config-dir FOLDER]

  -m            run every combination of comma-separated values, as in optimizer.lr=1e-6,3e-6
  --config-dir  add a folder of your own YAML files, laid out like conf/
  --hydra-help  list Hydra's other flags"""
TRAINING_EXAMPLES = """\
examples:
  {command} data=file data.path=rows.jsonl model.name_or_path=Qwen/Qwen3-0.6B
  {command} data=file data.path=rows.jsonl dry_run=true
  {command} -m padding=global,auto logger=wandb"""
ABOUT_DEFAULTS = """\
Some defaults depend on the data, on LoRA and on the engine. The values below are those of this command, so
give your overrides together with --help, as in `{command} data=file --help`."""

REFERENCE_INTRODUCTION = """\
# Config keys

<!-- Generated from src/padless/config/ and conf/: python -m padless.launch.help > docs/reference/keys.md -->

A recipe takes [Hydra](https://hydra.cc) overrides: `key=value` sets one value, and `group=option` picks one
of the [files under `conf/`](#groups). `padless grpo [overrides] --help` shows the value that each key has in
that command.

The defaults below are those for your own data, with any exceptions in brackets. The built-in toy datasets,
`data=cities` (the default), `data=drawers`, `data=calculator` and `data=shapes`, have their own defaults,
which suit their small size. A rank is one training process, usually with one GPU.

The last column of each table says what it takes to change a key after a run has begun. You resume a run with
`checkpoint.resume`, and start a new run from another run's checkpoint with `checkpoint.branch`. To resume
although the tokenised training data has changed, set `checkpoint.accept_new_data=true`."""

GENERATE_INTRODUCTION = """\
[`padless generate`](generate.md) takes the keys above that affect generation, and adds or redefines these."""


def print_help(recipe: RecipeSchema[Any], command_line: CommandLine) -> None:
    """Print a recipe's `--help` page, on the main rank only."""
    if is_main_rank():
        print(format_help(recipe, command_line))


def format_help(recipe: RecipeSchema[Any], command_line: CommandLine) -> str:
    """Return the `--help` page: the recipe's docstring, its groups, and each key's value and meaning."""
    check_for_typos(recipe, command_line)
    with initialize_hydra(recipe, command_line) as config_name:
        config, choices = _compose(config_name, without_sweeps(command_line.overrides))
        groups = [
            (f"{group}={chosen or 'null'}", ", ".join(list_suitable_options(group, config_name)))
            for group, chosen in choices.items()
            if not recipe.schema.why_unused(group)
        ]
        used_keys = [key for key in iter_keys(recipe.schema) if not recipe.schema.why_unused(key.name)]
        apply_defaults(config, stored={}, from_rewards=recipe.from_rewards)
        resolver = OmegaConf.create(config)
        sections = [
            _format_columns(
                (f"{key.name}={_format_value(_resolve(key.name, config, resolver))}", _describe(key))
                for key in keys
            )
            for keys in _group_by_section(used_keys).values()
        ]
    docstring = ast.get_docstring(ast.parse(recipe.script.read_bytes()))
    blocks = [
        docstring,
        USAGE.format(command=recipe.command),
        "" if recipe.schema.why_unused("dry_run") else TRAINING_EXAMPLES.format(command=recipe.command),
        ABOUT_DEFAULTS.format(command=recipe.command),
        f"groups, with their options:\n{_format_columns(groups)}",
        "keys:\n" + "\n\n".join(sections),
    ]
    return printable("\n\n".join(filter(None, blocks)))


def _compose(config_name: str, overrides: list[str]) -> tuple[Tree, dict[str, str | None]]:
    """Return the unresolved config, and the option that is chosen in each of its groups."""
    config: Any = OmegaConf.to_container(hydra.compose(config_name, overrides, return_hydra_config=True))
    choices = config.pop("hydra")["runtime"]["choices"]
    return config, {group: choices[group] for group in sorted(choices) if not group.startswith("hydra/")}


def _resolve(key: str, config: Tree, resolver: DictConfig) -> Any:
    """Return a config key's value, or its raw `${...}` text if that fails to resolve or may be a secret."""
    written = get_nested(config, tuple(key.split(".")))
    if "oc.env" in str(config) and not is_computed_default(written):
        return written
    try:
        value = OmegaConf.select(resolver, key, default=written)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException:
        return written


def _format_value(value: Any) -> str:
    """Write a value as it would be typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-")
    return repr(value) if isinstance(value, str) and not re.fullmatch(r"\S+", value) else str(value)


def _describe(key: ConfigKey) -> str:
    """Return a config key's help text, followed by its allowed values unless a Hydra group chooses them."""
    if " or " in key.allowed and not key.name.endswith(".name"):
        return f"{key.help} ({_describe_allowed(key)})".lstrip()
    return key.help


def _format_columns(rows: Iterable[tuple[str, str]]) -> str:
    """Lay out rows as argparse does: a name on the left, and wrapped text on the right."""
    width = max(min(shutil.get_terminal_size((MAX_WIDTH, 0)).columns, MAX_WIDTH) - LEFT_COLUMN, 30)
    lines = []
    for name, text in rows:
        left = f"  {name}  "
        wrapped = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
        if len(left) > LEFT_COLUMN or not wrapped:
            lines.append(left.rstrip())
            left = ""
        for line in wrapped:
            lines.append(left.ljust(LEFT_COLUMN) + line)
            left = ""
    return "\n".join(lines)


def _group_by_section(keys: Iterable[ConfigKey]) -> dict[str, list[ConfigKey]]:
    """Group keys by their top-level section. Keys outside any section come under ""."""
    sections: dict[str, list[ConfigKey]] = {}
    for key in keys:
        sections.setdefault(key.name.partition(".")[0] if "." in key.name else "", []).append(key)
    return sections


def format_reference() -> str:
    """Return docs/reference/keys.md: every bundled recipe's keys, and then every group's options."""
    # defaults[section title][(config key, resume policy)][recipe] is that recipe's default, as text.
    defaults: dict[str, dict[tuple[ConfigKey, str], dict[str, str]]] = {}
    recipes_by_option: dict[str, dict[str, list[str]]] = {}
    recipes = [name for name in list_bundled_recipes() if name != "generate"]
    for name in recipes:
        recipe = read_bundled_schema(name)
        with initialize_hydra(recipe, CommandLine(name, [])) as config_name:
            config, choices = _compose(config_name, [])
            for group, chosen in choices.items():
                options = recipes_by_option.setdefault(group, {option: [] for option in list_options(group)})
                if chosen:
                    options[chosen].append(name)
        for section, keys in _group_by_section(iter_keys(recipe.schema)).items():
            title = f"loss ({name} recipe)" if section == "loss" else section or "Top-level keys"
            for key in keys:
                row = (key, resume_policy(recipe.schema, key.name).value)
                written = get_nested(config, tuple(key.name.split(".")))
                defaults.setdefault(title, {}).setdefault(row, {})[name] = _describe_default(written)

    blocks = [REFERENCE_INTRODUCTION]
    for title in sorted(defaults, key=lambda title: title.startswith(("loss", "teacher"))):
        rows: list[tuple[str, ...]] = []
        for (key, policy), by_recipe in defaults[title].items():
            meaning = key.help
            if len(by_recipe) < len(recipes) and not title.startswith("loss"):
                meaning += f" Only the {' and '.join(by_recipe)} recipe has this key."
            default = _merge_by_recipe(by_recipe)
            rows.append((f"`{key.name}`", meaning, default, _describe_allowed(key), policy))
        blocks += [f"## {title}", _format_table(KEY_COLUMNS, rows)]

    shared, own, rows = set(iter_keys(RunConfig)), asdict(GenerateConfig()), []
    for key in iter_keys(GenerateConfig):
        if key not in shared and not GenerateConfig.why_unused(key.name):
            default = _describe_default(get_nested(own, tuple(key.name.split("."))))
            rows.append((f"`{key.name}`", key.help, default, _describe_allowed(key)))
    blocks += ["## padless generate", GENERATE_INTRODUCTION, _format_table(KEY_COLUMNS[:-1], rows)]

    origins = [(name, read_description(name)) for name in recipes]
    blocks += ["## Where the defaults come from", _format_table(ORIGIN_COLUMNS, origins)]
    blocks += ["## Groups"]
    for group, options in sorted(recipes_by_option.items()):
        rows = []
        for option, users in options.items():
            default_in = "every recipe" if len(users) == len(recipes) else ", ".join(users) or "no recipe"
            file = f"{group}/{option}"
            rows.append((f"`{group}={option}`", read_description(file), _describe_file(file), default_in))
        blocks += [f"### {group}=", _format_table(OPTION_COLUMNS, rows)]
    return "\n\n".join(blocks)


def _describe_default(written: Any) -> str:
    """Put a raw default in words: `${default:128,{cities:8}}` becomes "`128` (`8` with `data=cities`)"."""
    if isinstance(written, dict) and any(map(is_default, written.values())):
        return ", ".join(f"its entry `{key}` is {_describe_default(x)}" for key, x in written.items())
    if isinstance(written, str) and (reference := re.fullmatch(r"\$\{([\w.]+)\}", written)):
        return f"same as `{reference[1]}`"
    if not is_computed_default(written):
        return f"`{_format_value(written)}`"

    written = re.sub(r"\$\{by_engine:([^,]*),([^}]*)\}", r"`\1` (`\2` with vLLM)", written)
    if not is_default(written):
        return written
    value, _, cases = written.partition(":")[2].rstrip("}").partition(",{")
    tasks_by_value: dict[str, list[str]] = {}
    for case in filter(None, cases.split(",")):
        task, _, task_value = case.partition(":")
        tasks_by_value.setdefault(task_value if "`" in task_value else f"`{task_value}`", []).append(task)
    exceptions = []
    for task_value, tasks in tasks_by_value.items():
        if set(tasks) == set(BUILT_IN_TASKS):
            exceptions.append(f"{task_value} on the built-in toy datasets")
        else:
            exceptions.append(f"{task_value} with {' or '.join(f'`data={task}`' for task in tasks)}")
    return f"`{value}` ({'; '.join(exceptions)})" if exceptions else f"`{value}`"


def _merge_by_recipe(defaults: dict[str, str]) -> str:
    """Format one config key's default in each recipe as a table cell, naming recipes only if they differ."""
    recipes_by_default: dict[str, list[str]] = {}
    for recipe, default in defaults.items():
        recipes_by_default.setdefault(default, []).append(recipe)
    if len(recipes_by_default) == 1:
        return next(iter(recipes_by_default))
    return "<br>".join(f"in {', '.join(names)}: {default}" for default, names in recipes_by_default.items())


def _describe_allowed(key: ConfigKey) -> str:
    """Put a key's allowed values in words, from its field's bounds or choices and its type."""
    types = get_args(key.type) if isinstance(key.type, UnionType) else (key.type,)
    if " or " in key.allowed:
        return key.allowed.replace(" or ", ", ", key.allowed.count(" or ") - 1)
    described = TYPE_NAMES.get(get_origin(types[0]) or types[0], "")
    if key.allowed:
        described = f"{described}, {key.allowed}" if types[0] in (int, float) else key.allowed
    return f"{described}; or null" if NoneType in types else described


def _describe_file(config: str) -> str:
    """List the options and the values that a bundled YAML file such as `loss/gspo` sets."""
    text = (bundled("conf") / f"{config}.yaml").read_text(encoding="utf-8")
    values = yaml.safe_load(text)
    settings = []
    for entry in values.pop("defaults", []):
        settings += [f"`{group.removeprefix('override /')}={option}`" for group, option in entry.items()]
    package = () if "@package _global_" in text else (config.partition("/")[0],)
    for key, value in iter_leaves(values, package):
        described = _describe_default(value)
        if described.startswith("`"):
            settings.append(f"`{'.'.join(key)}={described[1:]}")
        else:
            settings.append(f"`{'.'.join(key)}` {described}")
    return ", ".join(settings) or "nothing"


def _format_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_reference())
