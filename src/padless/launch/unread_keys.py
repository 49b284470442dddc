"""Refuses a `loss.*` setting that the recipe has no code for, as in a copy made before the key existed.

A copied recipe imports its config class from padless, so it accepts every key that the class gains later.
The check reads the recipe's source. Watching the run instead would wrongly refuse a key that only a later
step reads.
"""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from textwrap import dedent
from typing import Any

from omegaconf import OmegaConf

from padless.config import RunConfig
from padless.config.tree import get_nested, override_key
from padless.errors import UserError
from padless.launch.recipe import Recipe
from padless.paths import bundled
from padless.run.invocation import Invocation


def refuse_unread_keys(recipe: Recipe[Any], cfg: RunConfig, invocation: Invocation) -> None:
    """Raise if the user has changed a `loss` key that the recipe has no code to read."""
    loss = getattr(cfg, "loss", None)
    if recipe.script.parent == bundled("recipes") or not recipe.script.is_file():
        return
    changed = list(_changed_keys(loss, invocation))
    read = attributes_read(recipe, type(loss)) if changed else None
    if unread := [f"loss.{name}" for name in changed if read is not None and name not in read]:
        raise UserError(
            f"{recipe.script.name} never reads {' or '.join(unread)}, so that would have no effect. Leave it "
            f"out, or add the lines that use it from padless's own recipe, in {bundled('recipes')}."
        )


def _changed_keys(loss: Any, invocation: Invocation) -> Iterator[str]:
    """Yield the keys that padless defines and the user has changed, from their defaults and a checkpoint."""
    bases = [base for base in type(loss).__mro__ if base.__module__.startswith("padless.config.")]
    typed = set(map(override_key, invocation.overrides))
    stored = get_nested(invocation.origin.state, ("config", "loss")) or {}
    for spec in fields(bases[0]) if bases else ():
        default = getattr(type(loss), spec.name)
        is_changed = getattr(loss, spec.name) not in (default, stored.get(spec.name, default))
        # A preset such as `loss=dr_grpo` sets several keys, of which a recipe may well want only some.
        is_chosen = f"loss.{spec.name}" in typed or spec.name not in _keys_of_presets()
        if is_changed and is_chosen:
            yield spec.name


@cache
def _keys_of_presets() -> set[str]:
    presets: list[Any] = [OmegaConf.load(file) for file in bundled("conf").glob("loss/*.yaml")]
    return {key for preset in presets for key in preset.get("loss", preset)}


def attributes_read(recipe: Recipe[Any], loss_class: type) -> set[str] | None:
    """Return the name of every attribute that the recipe, or the padless code that it imports, may read.

    Return None if that is unknown, because the recipe hands its config to other code.
    """
    train = inspect.unwrap(recipe.train)
    tree = ast.parse(Path(inspect.getfile(train)).read_bytes())
    config_names = {"cfg", *train.__code__.co_varnames[:1]}
    modules = {
        name: module
        for name, value in train.__globals__.items()
        if (module := inspect.getmodule(value)) and module.__name__.startswith("padless.losses.")
    }
    own = {
        node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and config_names & {argument.arg for argument in node.args.args}
    }
    if _config_escapes(tree, config_names, {*modules, *own}):
        return None
    names = _attributes(tree).union(*(_attributes_of(module) for module in set(modules.values())))
    for name, member in inspect.getmembers(loss_class):  # `nll_weight`, for example, reads `sft_weight`
        if name in names - {"check"} and inspect.isfunction(function := getattr(member, "fget", member)):
            names |= _attributes_of(function)
    return names


def _config_escapes(tree: ast.AST, config_names: set[str], known_functions: set[str]) -> bool:
    """Return whether the config or its `loss` is used other than to read a key or to call those functions."""
    followed: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            followed.append(node.value)
        elif isinstance(node, ast.Call):
            function = node.args[0] if ast.unparse(node.func).endswith("partial") and node.args else node.func
            if ast.unparse(function) in known_functions:
                followed += [*node.args, *(keyword.value for keyword in node.keywords)]
    return any(
        (node.id in config_names if isinstance(node, ast.Name) else node.attr in ("cfg", "loss"))
        and isinstance(node.ctx, ast.Load)
        and node not in followed
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.Attribute)
    )


def _attributes_of(code: Any) -> set[str]:
    return _attributes(ast.parse(dedent(inspect.getsource(code))))


def _attributes(tree: ast.AST) -> set[str]:
    return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
