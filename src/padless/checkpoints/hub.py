"""Writes an export's model card, and pushes its folder to the Hugging Face Hub as one commit.

A model card is public, so it shows only the config keys that this module lists, such as `SETTINGS`.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_token,
    hf_hub_download,
    metadata_load,
    repo_exists,
)
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from padless.checkpoints.load import checkpoints_by_step, read_state
from padless.checkpoints.model_files import PUSH_IGNORE, parse_push_ignore
from padless.config import DistillLossConfig
from padless.config.data import BUILT_IN_TASKS
from padless.config.tree import get_nested, iter_leaves
from padless.errors import UserError, first_line
from padless.logging.headline import best_step, exportable_steps, ranking_key
from padless.model.identity import ModelIdentity, base_identity
from padless.model.source import ADAPTER_CONFIG
from padless.paths import bundled, write_atomically
from padless.terminal import printable

# Patterns of the files that make up a model. A push deletes the matching files that it does not replace.
SHADOWING = (
    *("model*.safetensors", "model.*.index*.json", "pytorch_model*.bin", "pytorch_model*.index*.json"),
    *("adapter_config.json", "adapter_model.*", "value_head.safetensors"),
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "tekken.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
CHAT_TEMPLATES = "additional_chat_templates/"

CARD = "README.md"
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
WORD = re.compile(r"\w[\w.-]*", re.ASCII)
SETTINGS = (
    *("loss.", "optimizer.lr", "optimizer.weight_decay", "scheduler.name", "train.batch_size"),
    *("data.max_length", "model.quantize", "on_policy", "seed"),
)
LORA_SETTINGS = ("lora.rank", "lora.alpha")
ROLLOUT_SETTINGS = ("rollout.group_size", "rollout.temperature", "rollout.max_new_tokens")
TASKS = {"ForCausalLM": "text-generation", "ForSequenceClassification": "text-classification"}


@dataclass(frozen=True)
class HubRepository:
    """A Hub repository that the user may push to, and the files that it held when that was checked."""

    name: str
    files: list[str]
    commit: str | None  # the commit that has those files

    @classmethod
    def open(cls, name: str, public: bool, replace: bool) -> "HubRepository":
        """Check that the user may push to the Hub repository `name`, and create it if it is missing.

        `public` must match the repository's visibility, and a repository with files needs `replace`.
        """
        with _explain_hub_errors(f"Cannot push to {name}"):
            validate_repo_id(name)
            if not get_token():
                raise UserError("--push needs a login to the Hub. Run `hf auth login`, or set HF_TOKEN.")
            api = HfApi()
            user = api.whoami()
            if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise UserError("Your Hub token can only read. Run `hf auth login` with one that can write.")
            name = name if "/" in name else f"{user['name']}/{name}"
            try:
                info = api.model_info(name)
            except RepositoryNotFoundError:
                api.create_repo(name, private=not public)
                info = api.model_info(name)
        if public and info.private:
            raise UserError(f"{name} is private. Leave out --public, or make it public in its settings.")
        if not public and not info.private:
            raise UserError(
                f"{name} is public. Pass --public to confirm that the model may be published there."
            )
        files = sorted(file.rfilename for file in info.siblings or () if file.rfilename != ".gitattributes")
        if files and not replace:
            listing = ", ".join(files[:5]) + (f" and {len(files) - 5} more" if len(files) > 5 else "")
            raise UserError(
                f"{name} already holds {listing}. Name a new repository, or pass --replace, "
                "which overwrites files of the same name and removes the rest of an earlier model."
            )
        return cls(name, files, info.sha)

    def push(self, files: dict[str, Path]) -> tuple[list[str], list[str]]:
        """Upload `files` in one commit, which also deletes the remaining files of an earlier model.

        Returns the names of the overwritten files, and of the deleted ones.
        """
        stale = [name for name in self.files if name not in files and _shadows_new_model(name)]
        with _explain_hub_errors(f"The upload to {self.name} failed"):
            uploads = [CommitOperationAdd(name, path) for name, path in files.items()]
            HfApi().create_commit(
                self.name,
                [*map(CommitOperationDelete, stale), *uploads],
                commit_message="Upload a model trained with padless",
                parent_commit=self.commit,  # or a push since `open` could be overwritten unseen
            )
        return [name for name in self.files if name in files], stale


def files_to_push(folder: Path) -> dict[str, Path]:
    """Return the files to upload, by their paths relative to `folder`.

    Hidden files, and those that the folder's `.pushignore` lists, are left out.
    """
    ignored = ignored_files(folder)
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    paths = {name: path for name, path in paths.items() if "/." not in f"/{name}" and name not in ignored}
    if link := next((path for path in paths.values() if path.is_symlink()), None):
        raise UserError(
            f"{link} is a link, so pushing would publish the file that it points to. Push a copy of the "
            "folder without links, such as `cp -rL` makes."
        )
    return {name: path for name, path in paths.items() if path.is_file()}


def ignored_files(folder: Path) -> list[str]:
    """Return the names that the folder's `.pushignore` lists."""
    listing = folder / PUSH_IGNORE
    return parse_push_ignore(listing.read_bytes()) if listing.exists() else []


def _shadows_new_model(name: str) -> bool:
    """Return whether a file that is left in a Hub repository would affect loading the new model.

    Examples are an earlier model's weight shards, tokenizer files or `adapter_config.json`.
    """
    return name.startswith(CHAT_TEMPLATES) or ("/" not in name and any(fnmatch(name, p) for p in SHADOWING))


@contextmanager
def _explain_hub_errors(context: str) -> Iterator[None]:
    """Turn any error from the Hub client into a `UserError` that opens with `context`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client, its HTTP library and Xet each have their own
        reason = getattr(error, "server_message", None) or " ".join(str(error).split())[:300]
        raise UserError(f"{context}: {(reason or first_line(error)).rstrip('.')}.") from error


@dataclass(frozen=True)
class Provenance:
    """What is known of how a model was trained: its run, and the step and metrics of its weights."""

    run: dict[str, Any] = field(default_factory=dict)  # a checkpoint's state, or a `run.json`
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # that step's metrics

    @classmethod
    def from_checkpoint(cls, checkpoint: Path) -> "Provenance":
        state = read_state(checkpoint)
        return cls(state, state["progress"]["step"], state["progress"]["metrics"])

    @classmethod
    def from_model_folder(cls, folder: Path) -> "Provenance":
        """Find the run that exported `folder` and, if it is certain, the training step of its weights.

        `folder` must be a run's `model/`, `adapter/` or `critic/`. For any other, the result is empty.
        """
        run = folder.resolve().parent
        if folder.resolve().name not in ("model", "adapter", "critic"):
            return cls()
        try:
            metadata = json.loads((run / "run.json").read_bytes())
        except (OSError, ValueError):
            return cls()
        try:
            history = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
        except (OSError, ValueError):
            return cls(metadata)
        if metadata.get("status") != "finished" or not history:  # the folder is from before a resume
            return cls(metadata)
        metric = get_nested(metadata, ("config", "checkpoint", "best"))
        if not metric or ("best" in metadata and not metadata["best"]):
            return cls(metadata, history[-1]["step"], history[-1])
        scored = [line for line in history if not math.isnan(line.get(metric, math.nan))]
        best = best_step(exportable_steps(run, metadata, scored), metric)
        checkpoint = checkpoints_by_step(run / "checkpoints").get(int(best["step"])) if best else None
        if not best or not checkpoint:
            return cls(metadata)
        # An older run.json does not name the best step. If a step without a checkpoint scored better, the
        # exported weights may be that step's, so no step is reported.
        best_logged = best if "best" in metadata else best_step(scored, metric) or best
        if ranking_key(metric, best_logged) > ranking_key(metric, best):
            return cls(metadata)
        try:
            return cls.from_checkpoint(checkpoint)
        except UserError:  # a damaged checkpoint must not stop the push of an intact model
            return cls(metadata)


def write_card(folder: Path, provenance: Provenance, may_download: bool = False) -> None:
    """Write `README.md` into a model's or an adapter's folder.

    `may_download` allows asking the Hub for the base model's licence, and whether the datasets exist.
    """
    run = provenance.run
    config, recipe = run.get("config", {}), run.get("recipe")
    identity = get_nested(run, ("sources", "model"))
    base = _hub_base_model(identity)
    data_names = sorted(set(_data_names(config.get("data"))))
    datasets = [name for name in data_names if _is_dataset(name, may_download)]
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    metadata = {
        "base_model": base,
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": None if is_adapter else _pipeline_tag(folder),
        "tags": ["padless", *([recipe] if recipe and WORD.fullmatch(recipe) else [])],
        "datasets": datasets,
        **(_read_license(base_identity(identity), may_download) if identity else {}),
    }
    summary = _summary(provenance, base, datasets, is_adapter)

    held_out = {name: float(f"{x:.4g}") for name, x in provenance.metrics.items() if name.startswith("eval/")}
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    parts = [f"---\n{header}---", "# Model card", summary]
    parts += _table("Held-out metrics at that step", "Metric", held_out)
    parts += _table("Main settings", "Key", _select_settings(config, recipe, provenance.metrics))
    write_atomically(folder / CARD, "\n\n".join(parts) + "\n")


def _summary(provenance: Provenance, base: str | None, datasets: list[str], is_adapter: bool) -> str:
    """Return the card's opening paragraph, which says how the model was trained."""
    config, recipe = provenance.run.get("config", {}), provenance.run.get("recipe")
    summary = "Trained" + (f" from {_code(base)}" if base else "") + " with padless"
    summary += f"'s {_code(recipe)} recipe" if recipe else ""
    if datasets:
        summary += f", on {', '.join(map(_code, datasets))}"
    elif (task := get_nested(config, ("data", "source"))) in BUILT_IN_TASKS:
        summary += f", on the built-in task {_code(task)}"
    teacher = str(get_nested(config, ("teacher", "name_or_path")))
    if HUB_NAME.fullmatch(teacher) and _is_cached("models", teacher):
        summary += f", with {_code(teacher)} as its teacher"
    summary += "."
    if provenance.step is not None:
        summary += f" These are the weights of step {int(provenance.step)}."
    if get_nested(config, ("lora", "rank")) and not is_adapter:
        summary += " The LoRA adapter is merged into them."
    return summary


def _hub_base_model(identity: ModelIdentity | None) -> str | None:
    """Return the Hub id of the starting model, or of its base if it is a local adapter, or else None."""
    candidates = [identity, base_identity(identity)] if identity else []
    return next((model["name_or_path"] for model in candidates if _is_on_hub(model)), None)


def _is_on_hub(identity: ModelIdentity) -> bool:
    """Return whether a model came from the Hub. Only then does its `identity` record a commit."""
    return bool(identity["revision"] and HUB_NAME.fullmatch(identity["name_or_path"]))


def _data_names(data: Any) -> Iterator[str]:
    """Yield the Hub dataset ids in a run's `data` config, including those of a mix of datasets.

    Only `data=hub` has the key `name`.
    """
    sources = get_nested(data, ("sources",))
    mixed = list(sources.values()) if isinstance(sources, dict) else []
    for source in (data, *mixed):
        name = str(get_nested(source, ("name",)) or "")
        if HUB_NAME.fullmatch(name) and not Path(name).exists():
            yield name


def _is_dataset(name: str, may_download: bool) -> bool:
    """Return whether `name` is a dataset on the Hub, since a local folder's path can look like one."""
    if _is_cached("datasets", name):
        return True
    with suppress(Exception):
        return may_download and repo_exists(name, repo_type="dataset")
    return False


def _is_cached(kind: str, name: str) -> bool:
    """Return whether the Hub's cache has this repository. `kind` is "models" or "datasets"."""
    return Path(constants.HF_HUB_CACHE, f"{kind}--{name.replace('/', '--')}").is_dir()


def _pipeline_tag(folder: Path) -> str | None:
    """Return the Hub's task name for the model in `folder`."""
    config = json.loads((folder / "config.json").read_bytes())
    name = (config.get("architectures") or [""])[0].replace("LMHeadModel", "ForCausalLM")
    if config.get("vision_config") and name.endswith("ForConditionalGeneration"):
        return "image-text-to-text"
    return next((task for ending, task in TASKS.items() if name.endswith(ending)), None)


def _read_license(base: ModelIdentity, may_download: bool) -> dict[str, str]:
    """Return the licence fields of the base model's own card, or nothing if they cannot be read."""
    stated: dict[str, Any] = {}
    with suppress(Exception):  # whatever the reason, the licence is then not known
        name, revision = base["name_or_path"], base["revision"]
        if _is_on_hub(base):
            file = hf_hub_download(name, CARD, revision=revision, local_files_only=not may_download)
            stated = metadata_load(file) or {}
        else:
            stated = metadata_load(Path(name, CARD)) or {}
    keys = ("license", "license_name")
    return {key: value for key in keys if isinstance(value := stated.get(key), str) and WORD.fullmatch(value)}


def _select_settings(config: dict[str, Any], recipe: str | None, metrics: dict[str, float]) -> dict[str, Any]:
    """Return the config values to show on the model card.

    Numbers are always shown. One-word strings are shown only for padless's own recipes.
    """
    wanted: tuple[str, ...] = SETTINGS
    wanted += LORA_SETTINGS if get_nested(config, ("lora", "rank")) else ()
    wanted += tuple(f"lora.{key}" for key in ("use_dora", "use_rslora") if get_nested(config, ("lora", key)))
    wanted += ("optimizer.name",) if get_nested(config, ("optimizer", "name")) != "adamw" else ()
    wanted += ROLLOUT_SETTINGS if any(name.startswith("rollout/") for name in metrics) else ()
    # In padless's own recipes, a string under these keys is one of a few choices. In a user's recipe it could
    # be a secret, so it is not published.
    is_bundled = recipe in {file.stem for file in bundled("recipes").glob("*.py")}
    loss = get_nested(config, ("loss", "name"))
    owners = DistillLossConfig.OWNERS if "teacher" in config else {}
    unused = [f"loss.{key}" for key, owner in owners.items() if owner != loss]  # of other distillation losses
    settings = {}
    for key, value in iter_leaves(config):
        name, is_choice = ".".join(key), is_bundled and isinstance(value, str) and WORD.fullmatch(value)
        if name.startswith(wanted) and name not in unused and (is_choice or isinstance(value, int | float)):
            settings[name] = value
    return settings


def _table(title: str, column: str, values: dict[str, Any]) -> list[str]:
    """Return a Markdown heading and table as two paragraphs, or none if there are no values."""
    rows = [f"| {_code(name)} | {_code(x) if isinstance(x, str) else x} |" for name, x in values.items()]
    return [f"## {title}", "\n".join([f"| {column} | Value |", "|---|---|", *rows])] if rows else []


def _code(text: str) -> str:
    """Wrap untrusted text in a Markdown code span, removing whatever could end the span, cell or line."""
    return "`" + re.sub(r"[`|\s]", " ", printable(text)) + "`"
