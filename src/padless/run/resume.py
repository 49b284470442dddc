"""What identifies a run, and what a resume or a branch may change of that."""

import hashlib
import secrets
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from padless.config import ModelConfig, Resume, RunConfig
from padless.config.defaults import LEGACY_VALUES, REMOTE_IMPORTANCE_CAP
from padless.config.keys import resume_policy
from padless.config.sources import SETS, SOURCES, DataSource
from padless.config.tree import KeyPath, get_nested, iter_leaves
from padless.errors import UserError
from padless.model.identity import (
    LOCATION_KEYS,
    content_digests,
    describe_difference,
    identify_model,
    pin_source,
)
from padless.paths import bundled
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.worker.imports import source_digest

BY_NAME = ("reward.weights.", SOURCES, SETS)  # one that is added shows as a new key

Changes = dict[str, str]  # by a setting's key, how it differs from the checkpoint's


def pin_original_model(cfg: RunConfig, launch: Invocation, changes: Changes) -> RunConfig:
    """The config with the model that the run began with, wherever the Hub's `main` has moved to."""
    before = launch.origin.model
    if not before or changes.keys() & set(LOCATION_KEYS):
        return cfg
    source = pin_source(cfg.model, before)
    # The name itself is the user's, unless it is a relative path that leads nowhere from here.
    name, on_hub = cfg.model.name_or_path, before["revision"]
    if on_hub or Path(name).is_dir() or "${" in source.name_or_path or cfg.model.trust_remote_code:
        source = replace(source, name_or_path=name)
    return replace(cfg, model=source)


def with_checked_model(job: Job, launch: Invocation) -> tuple[Job, dict[str, Any]]:
    """The job, pinned to the weights that its model's name points to now, and their record."""
    record, before = identify_model(job.cfg.model), launch.origin.model
    if before and (problem := describe_difference(before, record)):
        raise UserError(f"Cannot resume or branch a run that began with another model: {problem}.")
    return replace(job, cfg=replace(job.cfg, model=pin_source(job.cfg.model, record))), record


def identity(cfg: RunConfig, job: Job, launch: Invocation, model: dict[str, Any]) -> dict[str, Any]:
    """`cfg` is the user's, and `model` the record of the job's pinned one."""
    if "${" in (name := launch.config["model"]["name_or_path"]):
        model = model | {"name_or_path": name}
    weights_of = cache(lambda name: identify_model(ModelConfig(name))["weights"])
    code: dict[str, Any] = {}
    for part in _trained_on(cfg):
        reward, env = part.reward, part.env
        code[_of(part, "reward")] = None
        if job.needs.rollouts:
            scorer = reward.name_or_path and weights_of(reward.name_or_path)
            code[_of(part, "reward")] = [source_digest(reward.path), scorer]
        code[_of(part, "env")] = env.path if env.built_in else source_digest(env.path)
    # Ours change with each release, which keeps them true to the runs of earlier ones.
    ours = launch.script.parent == bundled("recipes")
    recipe = None if ours else hashlib.sha256(launch.script.read_bytes()).hexdigest()
    teachers = {name: content_digests(identify_model(source)) for name, source in cfg.teachers.items()}
    salt, resolved = secrets.token_hex(8), asdict(cfg)
    hidden = {
        ".".join(key): _hash(get_nested(resolved, key), salt)
        for key, value in iter_leaves(launch.config)
        if value != get_nested(resolved, key)
    }
    return {
        "recipe": launch.recipe,
        "overrides": launch.overrides,
        "config": launch.config,
        "fingerprint": job.data.fingerprint,
        "sources": {"model": model} | code | {"recipe": recipe} | teachers,
        "unresolved": {"salt": salt, "hashes": hidden},
    }


def check_resume(
    cfg: RunConfig, launch: Invocation, changes: Changes, now: dict[str, Any], facts: dict[str, Any]
) -> None:
    """`now` is the run's `identity`. `facts` is its `run.json`, which may be later than its checkpoint."""
    before = launch.origin.state
    if before["recipe"] != now["recipe"]:
        raise UserError(f"Cannot resume: the run was made by {before['recipe']}, not {now['recipe']}.")
    sources = facts["sources"] or before["sources"]
    policies = {key: resume_policy(type(cfg), key) for key in changes}
    allowed = {Resume.FREE, Resume.SAME_DATA}
    if sources:  # the earliest checkpoints have no record of their files to compare
        allowed.add(Resume.SAME_FILES)
    if all(map(_has_default_cap, (before["config"], launch.config))):  # it corrects for the engine
        policies["loss.importance_cap"] = Resume.FREE
    problems = [change for key, change in changes.items() if policies[key] not in allowed]
    parts, keys = _trained_on(cfg), set()
    # It ends episodes, which no fingerprint shows.
    if any(part.env.active for part in parts) and "data.max_length" in changes:
        problems.append(changes["data.max_length"])
    if problems:
        keys.add(
            f"checkpoint.branch={launch.origin.checkpoint or '<checkpoint>'} in place of checkpoint.resume "
            "and any hydra.run.dir"
        )

    accepted = {before.get("fingerprint"), facts.get("fingerprint")}
    if now["fingerprint"] not in accepted and not cfg.checkpoint.accept_new_data:
        of_data = [change for key, change in changes.items() if policies[key] is Resume.SAME_DATA]
        cause = "" if of_data else " (its file has changed, or this release tokenises it otherwise)"
        problems += [f"the training data differs{cause}", *of_data]
        keys.add("checkpoint.accept_new_data=true")
    code: dict[str, Any] = {}
    for part in cfg.data_sources.values():
        code[_of(part, "reward")] = part.reward.path or part.reward.name_or_path
        code[_of(part, "env")] = part.env.path
    code |= {"recipe": launch.script} | {name: source.name_or_path for name, source in cfg.teachers.items()}
    suspects = {what for name, what in code.items() if what and name.split()[0] == facts.get("failed_in")}
    for name, what in code.items():
        if name not in now["sources"]:  # an evaluation set's
            continue
        # Whoever mends what stopped the run means to. One file may be both the reward and the environment.
        mended = suspects == {what}
        if (
            sources
            and sources.get(name) != now["sources"][name]
            and (what or name in sources)  # a new source need not have any
            and not (mended or cfg.checkpoint.accept_new_code)
        ):
            where = f" in {what}" if what else ""
            problems.append(f"the {name}{where} {'has changed' if name in sources else 'is new'}")
            keys.add("checkpoint.accept_new_code=true")
    if problems:
        raise UserError(
            f"Cannot resume, because this would be another run: {'; '.join(dict.fromkeys(problems))}.\n"
            f"If you mean that, pass {' and '.join(sorted(keys))}."
        )


def check_branch(launch: Invocation, changes: Changes, now: dict[str, Any]) -> list[str]:
    """Returns what the branch changes."""
    before = launch.origin.state
    fixed = [
        text
        for key, text in changes.items()
        if resume_policy(RunConfig, key) is Resume.NEVER or (key in LOCATION_KEYS and "sources" not in before)
    ]
    if fixed:
        raise UserError(f"A branch keeps its checkpoint's model and adapters: {'; '.join(fixed)}.")
    shown = [text for key, text in changes.items() if not key.startswith("checkpoint.")]
    shown += ["the training data differs"] * (before["fingerprint"] != now["fingerprint"])
    for part in sorted(now["sources"].keys() - {"model"}) if before["sources"] else ():
        shown += [f"the {part} differs"] * (before["sources"].get(part) != now["sources"][part])
    return shown


def changed_settings(cfg: RunConfig, launch: Invocation) -> Changes:
    """Each setting that differs from the origin's, in words that give away no variable of the environment."""
    state, new = launch.origin.state, asdict(cfg)
    if not state:
        return {}
    old: dict[KeyPath, Any] = dict(iter_leaves(state["config"]))
    for key, _ in iter_leaves(new):
        if (name := ".".join(key)) in LEGACY_VALUES or name.startswith(BY_NAME):
            old.setdefault(key, LEGACY_VALUES.get(name))
    unresolved, changes = state["unresolved"], {}
    for key, value in old.items():
        name, shown = ".".join(key), get_nested(launch.config, key)
        if name in unresolved["hashes"]:
            same = unresolved["hashes"][name] == _hash(get_nested(new, key), unresolved["salt"])
        else:
            same = value == get_nested(new, key)
        if not same:
            changes[name] = f"{name} was {value!r}, is {shown!r}" + " and has another value" * (
                value == shown
            )
    return changes


def _has_default_cap(config: dict[str, Any]) -> bool:
    is_local = get_nested(config, ("engine", "name")) in (None, "local")
    return bool(
        get_nested(config, ("loss", "importance_cap")) == (None if is_local else REMOTE_IMPORTANCE_CAP)
    )


def _trained_on(cfg: RunConfig) -> list[DataSource]:
    return [part for part in cfg.data_sources.values() if not part.is_eval_set]


def _of(part: DataSource, what: str) -> str:
    return f"{what} of {part.name}" if part.name else what


def _hash(value: Any, salt: str) -> str:
    return hashlib.scrypt(repr(value).encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()
