"""Resolves the config that Hydra composed into a typed, validated one, taking a checkpoint into account."""

import os
from dataclasses import asdict, replace
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from padless.config import RunConfig, validate
from padless.config.defaults import apply_defaults, is_computed_default
from padless.config.env import BUILT_IN_PREFIX
from padless.config.sources import SETS, SOURCES
from padless.config.tree import (
    iter_leaves,
    omegaconf_errors,
    override_key,
    resolve_interpolations,
    to_dataclass,
)
from padless.errors import UserError, first_line
from padless.launch.torchrun import SERVER_URLS
from padless.parallel.ranks import Ranks
from padless.run.invocation import Invocation, find_resume_point

C = TypeVar("C", bound=RunConfig)

# A checkpoint may come from anyone, so a branch never inherits a key that makes code run. These are suffixes,
# which also match the keys of a data source, an evaluation set or a teacher.
KEYS_THAT_RUN_CODE = ("reward.path", "env.path", "trust_remote_code")
# Prefixes of the keys that belong to one particular run, and so are not inherited by its branches.
NOT_INHERITED = (
    "checkpoint.resume",
    "checkpoint.branch",
    "checkpoint.accept",
    "engine.url",
    "logger",
    "hydra",
)
# If a branch chooses one of these options, it also drops the inherited keys that the option would refuse.
KEYS_REFUSED_BY_OPTION = {
    "engine=local": "engine.",
    "distributed=fsdp": "distributed.shard_size",
    "distributed=ddp": "distributed.",
}


def resolve_config(
    schema: type[C], raw: DictConfig, invocation: Invocation, ranks: Ranks, from_rewards: bool = True
) -> tuple[C, Invocation]:
    """Return the typed config, and `invocation` with the resume point and the config to store filled in.

    A branch inherits the overrides of its checkpoint's run. A resume or a branch keeps the checkpoint's value
    for each key that the user has left to its default.
    """
    with omegaconf_errors():
        resume, branch = raw.checkpoint.resume, raw.checkpoint.branch
        origin = ranks.gather(find_resume_point(invocation.folder, resume, branch))[0]
        if origin.is_branch and origin.state["recipe"] != invocation.recipe:
            raise UserError(
                f"A branch must use its checkpoint's recipe, {origin.state['recipe']}. "
                f"To start {invocation.recipe} from those weights, "
                "give model.name_or_path the folder that `padless export` makes."
            )
        if branch:
            overrides = _inherit_overrides(origin.state["overrides"], invocation.overrides)
            invocation, raw = replace(invocation, overrides=overrides), _compose_branch(overrides)

        unresolved: Any = OmegaConf.to_container(raw)
        overridden = set(map(override_key, invocation.overrides))
        unset_keys = apply_defaults(unresolved, origin.state.get("config", {}), overridden, from_rewards)
        if urls := os.environ.get(SERVER_URLS, "").split():
            unresolved["engine"]["url"] = urls if len(urls) > 1 else urls[0]
        if invocation.sweep and resume == "auto" and (raw.dry_run or raw.eval_only):
            unresolved["checkpoint"]["resume"] = None  # a job that saves no checkpoint starts again
        # This checks the keys against the schema again, because `+key=value` bypasses Hydra's check.
        cfg = to_dataclass(schema, resolve_interpolations(unresolved))
    validate(cfg)

    stored = asdict(cfg)
    if "oc.env" in str(unresolved):  # the variable may be a secret, and any interpolation may lead to it
        stored = _restore_interpolations(stored, unresolved)
    return cfg, replace(invocation, config=stored, origin=origin, unset_keys=unset_keys)


def _inherit_overrides(original: list[str], new: list[str]) -> list[str]:
    """Return a branch's overrides: those of the `original` run that still apply, and then the `new` ones."""
    new_keys = set(map(override_key, new))
    dropped = (*NOT_INHERITED, *(keys for option, keys in KEYS_REFUSED_BY_OPTION.items() if option in new))
    inherited = [
        override
        for override in original
        if override_key(override) not in new_keys and not override_key(override).startswith(dropped)
    ]
    if unsafe := [override for override in inherited if "${" in override or _runs_code(override)]:
        raise UserError(
            "A branch does not inherit settings that run code or read environment variables. "
            f"If you trust the checkpoint, add {' '.join(unsafe)}"
        )

    # A data source that is given again must come before the inherited overrides that change its keys.
    first, last = [], []
    for override in new:
        key = override_key(override)
        has_inherited_keys = any(override_key(other).startswith(f"{key}.") for other in inherited)
        if key.startswith((SOURCES, SETS)) and has_inherited_keys:
            first.append(override)
        else:
            last.append(override)
    return [*first, *inherited, *last]


def _runs_code(override: str) -> bool:
    """Return whether an override might make a user's code run. When in doubt, return True."""
    key, value = override_key(override), override.partition("=")[2].strip()
    settings = {key: value}
    if value.startswith("{"):
        if not key.startswith((SOURCES, SETS)):
            return True
        try:
            mapping = OverridesParser.create().parse_override(override).value()
        except HydraException:
            return True
        settings = {".".join(path): str(leaf) for path, leaf in iter_leaves({key: mapping})}
    for name, text in settings.items():
        is_built_in_env = name.endswith("env.path") and text.startswith(BUILT_IN_PREFIX)
        if name.endswith(KEYS_THAT_RUN_CODE) and not is_built_in_env:
            return True
    return False


def _compose_branch(overrides: list[str]) -> DictConfig:
    try:
        return hydra.compose(HydraConfig.get().job.config_name, overrides)
    except HydraException as error:
        raise UserError(f"checkpoint.branch inherits its run's overrides. {first_line(error)}") from error


def _restore_interpolations(resolved: Any, unresolved: Any) -> Any:
    """Return `resolved` with each of the user's `${...}` interpolations put back as it was written."""
    if isinstance(resolved, dict) and isinstance(unresolved, dict):
        return {key: _restore_interpolations(value, unresolved.get(key)) for key, value in resolved.items()}
    return unresolved if "${" in str(unresolved) and not is_computed_default(unresolved) else resolved
