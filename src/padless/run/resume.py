"""Checks what may change when a run continues from a checkpoint: its config, data, code and model.

A resume (`checkpoint.resume`) continues the same run in its own folder. A branch (`checkpoint.branch`) starts
a new run from another run's checkpoint, and may change more.
"""

import hashlib
import json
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
from padless.model.source import PROCESSOR_FILES, processor_source, read_json
from padless.paths import bundled
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.run.state import TrainState
from padless.terminal import show_progress
from padless.worker.imports import source_digest

# Mappings whose keys the user chooses, and may add to. A key that a checkpoint lacks counts as null there.
NAMED_ENTRIES = ("reward.weights.", "optimizer.", SOURCES, SETS)
IMAGE_PROCESSOR = "image_processor"  # the entry of a checkpoint's state with a hash of its settings

Changes = dict[str, str]  # for each config key that differs from the checkpoint's, a sentence that says how


def validate_resume_folder(cfg: RunConfig, invocation: Invocation) -> None:
    """Raise unless `checkpoint.resume=<folder>` names a run's folder, and this run writes to that folder."""
    if cfg.checkpoint.resume in (None, "auto"):
        return
    folder = Path(str(cfg.checkpoint.resume))
    if folder.resolve() != invocation.folder.resolve():
        raise UserError(
            f"A resumed run must write to its own folder, {folder}, so checkpoint.resume cannot be combined "
            "with a sweep (-m) or a different hydra.run.dir."
        )
    is_empty = not any(folder.glob("[!.]*"))  # a run that was killed before it wrote anything
    if not (is_empty or (folder / "run.json").exists() or (folder / "checkpoints").exists()):
        raise UserError(f"checkpoint.resume takes a run's folder, the one with run.json. {folder} has none.")


def pin_original_model(cfg: RunConfig, invocation: Invocation, changes: Changes) -> RunConfig:
    """Point a resumed run's config at the model revision that it began with, even if the Hub's has moved."""
    original = invocation.origin.model
    if not original or changes.keys() & set(LOCATION_KEYS):
        return cfg
    source = pin_source(cfg.model, original)
    # Keep the model's name as the user wrote it, unless it is a relative path that does not exist from here.
    name, is_on_hub = cfg.model.name_or_path, original["revision"]
    if is_on_hub or Path(name).is_dir() or "${" in source.name_or_path or cfg.model.trust_remote_code:
        source = replace(source, name_or_path=name)
    return replace(cfg, model=source)


def download_and_pin_model(job: Job, invocation: Invocation) -> Job:
    """Download and hash the model's weights, and return the job with its config fixed to that revision.

    Raise if the run continues from a checkpoint that began with different weights.
    """
    with show_progress(f"Fetching the weights of {job.cfg.model.name_or_path}"):
        identity = identify_model(job.cfg.model)
    original = invocation.origin.model
    if original and (difference := describe_difference(original, identity)):
        raise UserError(
            f"Cannot continue from a checkpoint whose run began with another model: {difference}."
        )
    cfg = replace(job.cfg, model=pin_source(job.cfg.model, identity))
    return replace(job, cfg=cfg, model_identity=identity)


def identify_run(cfg: RunConfig, job: Job, invocation: Invocation) -> dict[str, Any]:
    """Return what a checkpoint stores to recognise its run: the config, and digests of data, code and models.

    `cfg` is the config as the user gave it, before the model's revision was filled in.
    """
    assert job.model_identity
    model = job.model_identity
    if "${" in (name := invocation.config["model"]["name_or_path"]):
        model = model | {"name_or_path": name}
    teachers = {name: content_digests(identify_model(source)) for name, source in cfg.teachers.items()}

    # A value from an environment variable may be a secret, so only its salted hash is stored.
    salt, resolved = secrets.token_hex(8), asdict(cfg)
    hashes = {
        ".".join(key): _hash_secret(get_nested(resolved, key), salt)
        for key, stored_value in iter_leaves(invocation.config)
        if stored_value != get_nested(resolved, key)
    }
    return {
        "recipe": invocation.recipe,
        "overrides": invocation.overrides,
        "config": invocation.config,
        "fingerprint": job.data.fingerprint,
        "sources": {"model": model} | _digest_user_code(job, invocation.script) | teachers,
        "unresolved": {"salt": salt, "hashes": hashes},
    } | ({IMAGE_PROCESSOR: _digest_image_processor(job.cfg)} if job.has_images else {})


def _digest_image_processor(cfg: RunConfig) -> str:
    """Hash the settings that turn an image into pixel values. They can change while its tokens do not."""
    source = processor_source(cfg.model)
    settings = [*(read_json(source, name) for name in PROCESSOR_FILES), dict(cfg.data.image_kwargs)]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _has_other_processor(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return IMAGE_PROCESSOR in old.keys() & new.keys() and old[IMAGE_PROCESSOR] != new[IMAGE_PROCESSOR]


def _digest_user_code(job: Job, script: Path) -> dict[str, Any]:
    """Return digests of the rewards and environments that the run trains on, and of its recipe."""
    digest_weights = cache(lambda name: identify_model(ModelConfig(name))["weights"])
    digests: dict[str, Any] = {}
    for source in _training_sources(job.cfg):
        reward, env = source.reward, source.env
        digests[_code_name("reward", source)] = None
        if job.spec.has_rollouts:
            reward_model = reward.name_or_path and digest_weights(reward.name_or_path)
            digests[_code_name("reward", source)] = [source_digest(reward.path), reward_model]
        digests[_code_name("env", source)] = env.path if env.built_in else source_digest(env.path)
    # Built-in recipes are not hashed, so that a run can be resumed after an upgrade has changed their text.
    is_bundled = script.parent == bundled("recipes")
    return digests | {"recipe": None if is_bundled else hashlib.sha256(script.read_bytes()).hexdigest()}


def validate_resume_or_branch(
    state: TrainState,
    changes: Changes,
    job: Job,
    invocation: Invocation,
    identity: dict[str, Any],
    metadata: dict[str, Any],
) -> dict[str, str]:
    """Check the config, data and code against the checkpoint's, and raise on a change that is not allowed.

    For a new run from another run's checkpoint (`checkpoint.branch`), also adapt `state` to the new data and
    batch size. Return lines for the start-up summary. `metadata` is the run's `run.json`.
    """
    origin, notes = invocation.origin, {}
    if jump := state.describe_lr_jump(job):
        notes["learning rate"] = jump
    if _has_other_processor(origin.state, identity):
        state.remembered.clear()  # the reference scored other pixels
    if origin.is_branch:
        is_same_data = job.loader.has_fingerprint(origin.state["fingerprint"])
        differences = _validate_branch(origin.state, identity, changes, is_same_data)
        notes["branch"] = "\n".join([f"from {origin.checkpoint}", *differences])
        state.start_branch(job, origin.state, is_same_data)
    elif origin.state:
        _validate_resume(job, invocation, identity, changes, metadata)
        notes["resumed"] = f"after step {state.step}"
    if state.step > state.last_step(job):
        raise UserError(
            f"The checkpoint is at step {state.step}, past the last step that the config asks for, "
            f"{state.last_step(job)}. Raise train.max_steps or train.epochs."
        )
    return notes


def find_config_changes(cfg: RunConfig, invocation: Invocation) -> Changes:
    """Describe each config key that differs from the checkpoint's, hiding environment variables' values."""
    stored, new = invocation.origin.state, asdict(cfg)
    if not stored:
        return {}
    old: dict[KeyPath, Any] = dict(iter_leaves(stored["config"]))
    for key, _ in iter_leaves(new):
        name = ".".join(key)
        if name in LEGACY_VALUES or name.startswith(NAMED_ENTRIES):
            old.setdefault(key, LEGACY_VALUES.get(name))

    hashes, changes = stored["unresolved"]["hashes"], {}
    for key, old_value in old.items():
        name, new_value = ".".join(key), get_nested(new, key)
        if name in hashes:
            is_same = hashes[name] == _hash_secret(new_value, stored["unresolved"]["salt"])
        else:
            is_same = old_value == new_value
        if not is_same:
            shown = get_nested(invocation.config, key)
            changes[name] = f"{name} was {old_value!r}, is {shown!r}"
            if shown == old_value:  # both are `${oc.env:...}`
                changes[name] += " and has another value"
    return changes


def _validate_resume(
    job: Job, invocation: Invocation, new: dict[str, Any], changes: Changes, metadata: dict[str, Any]
) -> None:
    """Raise if the config, data or code has changed in a way that would alter what the run trains on.

    `metadata` is the run's `run.json`. It may be newer than the checkpoint, and then records changes that an
    earlier resume accepted.
    """
    cfg, old = job.cfg, invocation.origin.state
    if old["recipe"] != new["recipe"]:
        raise UserError(f"Cannot resume: the run was made by {old['recipe']}, not {new['recipe']}.")
    old_digests = metadata["sources"] or old["sources"]  # empty in the earliest checkpoints
    policies = {key: resume_policy(type(cfg), key) for key in changes}
    allowed = {Resume.FREE, Resume.SAME_DATA}
    if old_digests:
        allowed.add(Resume.SAME_FILES)
    if _has_default_cap(old["config"]) and _has_default_cap(invocation.config):
        policies["loss.importance_cap"] = Resume.FREE  # its default follows the engine, which may change

    remedies = set()
    problems = [change for key, change in changes.items() if policies[key] not in allowed]
    # With an environment, data.max_length also limits episodes, so a change to it alters training even if the
    # tokenised data stays the same.
    if "data.max_length" in changes and any(source.env.active for source in _training_sources(cfg)):
        problems.append(changes["data.max_length"])
    if problems:
        checkpoint = invocation.origin.checkpoint or "<checkpoint>"
        remedies.add(f"checkpoint.branch={checkpoint} in place of checkpoint.resume and any hydra.run.dir")

    fingerprints = filter(None, (old.get("fingerprint"), metadata.get("fingerprint")))
    if not (cfg.checkpoint.accept_new_data or any(map(job.loader.has_fingerprint, fingerprints))):
        data_changes = [change for key, change in changes.items() if policies[key] is Resume.SAME_DATA]
        cause = "" if data_changes else " (its file has changed, or this release tokenises it otherwise)"
        problems += [f"the training data differs{cause}", *data_changes]
        remedies.add("checkpoint.accept_new_data=true")
    if _has_other_processor(old, new) and not cfg.checkpoint.accept_new_data:
        problems.append("the image processor's settings differ")
        remedies.add("checkpoint.accept_new_data=true")

    if old_digests and not cfg.checkpoint.accept_new_code:
        failed_in = metadata.get("failed_in")
        if code_changes := find_code_changes(cfg, invocation.script, old_digests, new["sources"], failed_in):
            problems += code_changes
            remedies.add("checkpoint.accept_new_code=true")
    if problems:
        raise UserError(
            "Cannot resume, because these changes would alter what the run trains: "
            f"{'; '.join(dict.fromkeys(problems))}.\nIf they are intended, pass "
            f"{' and '.join(sorted(remedies))}."
        )


def find_code_changes(
    cfg: RunConfig, script: Path, old: dict[str, Any], new: dict[str, Any], failed_in: str | None
) -> list[str]:
    """Describe each reward, environment, recipe or teacher whose digest differs from the checkpoint's."""
    paths: dict[str, Any] = {}
    for source in cfg.data_sources.values():
        paths[_code_name("reward", source)] = source.reward.path or source.reward.name_or_path
        paths[_code_name("env", source)] = source.env.path
    paths["recipe"] = script
    paths |= {name: teacher.name_or_path for name, teacher in cfg.teachers.items()}

    # Allow an edit to the file whose error stopped the run, if only one file can have raised it.
    suspects = {path for name, path in paths.items() if path and name.split()[0] == failed_in}
    changes = []
    for name, path in paths.items():
        if name not in new or old.get(name) == new[name] or suspects == {path}:
            continue  # `new` lacks the code of evaluation sets, which may change freely
        where = f" in {path}" if path else ""
        if name in old:
            changes.append(f"the {name}{where} has changed")
        elif path:
            changes.append(f"the {name}{where} is new")
    return changes


def _validate_branch(
    old: dict[str, Any], new: dict[str, Any], changes: Changes, is_same_data: bool
) -> list[str]:
    """Check a new run against the checkpoint that it starts from, and return the differences between them.

    Raise if the checkpoint's weights would not fit the new run, as with another model or LoRA rank.
    """
    forbidden = [
        change
        for key, change in changes.items()
        # Without stored digests, a model at another path cannot be recognised as the same one.
        if resume_policy(RunConfig, key) is Resume.NEVER or (key in LOCATION_KEYS and not old["sources"])
    ]
    if forbidden:
        raise UserError(
            "A run that starts from checkpoint.branch must keep that checkpoint's model and adapters: "
            f"{'; '.join(forbidden)}."
        )

    differences = [change for key, change in changes.items() if not key.startswith("checkpoint.")]
    if not is_same_data:
        differences.append("the training data differs")
    if old["sources"]:
        for name in sorted(new["sources"].keys() - {"model"}):
            if old["sources"].get(name) != new["sources"][name]:
                differences.append(f"the {name} differs")
    return differences


def _has_default_cap(config: dict[str, Any]) -> bool:
    """Return whether a stored config's `loss.importance_cap` is the default for its engine."""
    is_local = get_nested(config, ("engine", "name")) in (None, "local")
    default = None if is_local else REMOTE_IMPORTANCE_CAP
    return bool(get_nested(config, ("loss", "importance_cap")) == default)


def _training_sources(cfg: RunConfig) -> list[DataSource]:
    return [source for source in cfg.data_sources.values() if not source.is_eval_set]


def _code_name(role: str, source: DataSource) -> str:
    """Return the name under which a checkpoint stores the hash of a reward or environment (`role`).

    For example "reward", or "reward of math" for the dataset `math` in a mix.
    """
    return f"{role} of {source.name}" if source.name else role


def _hash_secret(value: Any, salt: str) -> str:
    """Hash a value with scrypt, whose slowness makes it costly to guess a secret from its hash."""
    return hashlib.scrypt(repr(value).encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()
