"""From Hydra's config to a typed one, and to the copy of it that may be stored."""

import os
from dataclasses import asdict, replace
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from padless.config import RunConfig, validate
from padless.config.defaults import apply_defaults, is_default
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
from padless.run.invocation import Invocation
from padless.run.resume_point import find_resume_point

C = TypeVar("C", bound=RunConfig)

# A checkpoint may come from anyone. It never decides what code runs, or what is read from the environment.
RUNS_CODE = ("reward.path", "env.path", "trust_remote_code")  # a source's, a set's or a teacher's too
# Options that would refuse the keys of the one that they replace.
WITHOUT_KEYS = {
    "engine=local": "engine.",
    "distributed=fsdp": "distributed.shard_size",
    "distributed=ddp": "distributed.",
}
NOT_INHERITED = (
    "checkpoint.resume",
    "checkpoint.branch",
    "checkpoint.accept",
    "engine.url",
    "logger",
    "hydra",
)


def resolve_config(
    schema: type[C], raw: DictConfig, launch: Invocation, ranks: Ranks, from_rewards: bool = True
) -> tuple[C, Invocation]:
    with omegaconf_errors():
        resume, branch = raw.checkpoint.resume, raw.checkpoint.branch
        origin = ranks.gather(find_resume_point(launch.folder, resume, branch))[0]
        if origin.is_branch and (maker := origin.state["recipe"]) != launch.recipe:
            raise UserError(
                f"A branch must use its checkpoint's recipe, {maker}. "
                f"To start {launch.recipe} from those weights, "
                "give model.name_or_path the folder that `padless export` makes."
            )
        if branch:
            launch = replace(launch, overrides=_on_top_of(origin.state["overrides"], launch.overrides))
            raw = _compose(launch.overrides)
        written: Any = OmegaConf.to_container(raw)
        overridden = set(map(override_key, launch.overrides))
        unset = apply_defaults(written, origin.state.get("config", {}), overridden, from_rewards)
        if urls := os.environ.get(SERVER_URLS, "").split():
            written["engine"]["url"] = urls if len(urls) > 1 else urls[0]
        if launch.sweep and resume == "auto" and (raw.dry_run or raw.eval_only):
            written["checkpoint"]["resume"] = None  # such a job of a resumed sweep starts again
        # Merged again, because `+key=value` gets past the schema the first time.
        cfg = to_dataclass(schema, resolve_interpolations(written))
    validate(cfg)
    # A variable may hold a secret, and any other interpolation may lead to that variable.
    stored = _unresolved(asdict(cfg), written) if "oc.env" in str(written) else asdict(cfg)
    return cfg, replace(launch, config=stored, origin=origin, unset_keys=unset)


def _on_top_of(inherited: list[str], own: list[str]) -> list[str]:
    given = set(map(override_key, own))
    dropped = (*NOT_INHERITED, *(keys for option, keys in WITHOUT_KEYS.items() if option in own))
    kept = [
        each
        for each in inherited
        if override_key(each) not in given and not override_key(each).startswith(dropped)
    ]
    if unsafe := [each for each in kept if "${" in each or _runs_code(each)]:
        raise UserError(
            "A branch does not inherit settings that run code or read environment variables. "
            f"If you trust the checkpoint, add {' '.join(unsafe)}"
        )
    # A source that is given again must be there before the inherited overrides that change its keys.
    first = [
        each
        for each in own
        if any(override_key(other).startswith(f"{override_key(each)}.") for other in kept)
    ]
    first = [each for each in first if override_key(each).startswith((SOURCES, SETS))]
    return [*first, *kept, *(each for each in own if each not in first)]


def _runs_code(override: str) -> bool:
    key, value = override_key(override), override.partition("=")[2].strip()
    settings = {key: value}
    if value.startswith("{"):
        if not key.startswith((SOURCES, SETS)):
            return True
        try:
            mapping = OverridesParser.create().parse_override(override).value()
        except HydraException:
            return True
        settings = {".".join(name): str(each) for name, each in iter_leaves({key: mapping})}
    return any(
        name.endswith(RUNS_CODE) and not (name.endswith("env.path") and each.startswith(BUILT_IN_PREFIX))
        for name, each in settings.items()
    )


def _compose(overrides: list[str]) -> DictConfig:
    try:
        return hydra.compose(HydraConfig.get().job.config_name, overrides)
    except HydraException as error:
        raise UserError(f"checkpoint.branch inherits its run's overrides. {first_line(error)}") from error


def _unresolved(final: Any, written: Any) -> Any:
    if isinstance(final, dict) and isinstance(written, dict):
        return {name: _unresolved(value, written.get(name)) for name, value in final.items()}
    return written if "${" in str(written) and not is_default(written) else final
