"""The `padless export` command: exports a checkpoint with a model card, and pushes a model to the Hub."""

import json
import shlex
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from padless.checkpoints.export import (
    VALUE_HEAD,
    Exporter,
    explain_write_errors,
    export_dtype,
    is_reward_model,
    verify_source,
)
from padless.checkpoints.hub import CARD, HubRepository, Provenance, files_to_push, ignored_files, write_card
from padless.checkpoints.load import (
    latest_checkpoint,
    read_optimizer_records,
    read_state,
    read_tensors,
    require_intact,
)
from padless.checkpoints.migrate import find_unrecorded_base, upgrade_export_config, upgrade_model_files
from padless.checkpoints.model_files import MANIFEST, PUSH_IGNORE, ModelFiles
from padless.checkpoints.save import models_to_export
from padless.config import LoraConfig, ModelConfig
from padless.config.tree import get_nested, omegaconf_errors, resolve_interpolations, to_dataclass
from padless.errors import UserError
from padless.model.identity import ModelIdentity
from padless.model.source import ADAPTER_CONFIG, adapter_folder_for
from padless.model.stored_weights import StateDict
from padless.terminal import printable, warn


def export(arguments: Namespace) -> None:
    """Run `padless export` with its parsed command line."""
    path, is_pushing = arguments.checkpoint, arguments.push is not None
    if not is_pushing and (arguments.public or arguments.replace):
        raise UserError("--public and --replace need --push.")
    is_model = _is_model_folder(path)
    if is_model:
        _validate_model_folder(path, arguments)
        provenance = Provenance() if (path / CARD).exists() else Provenance.from_model_folder(path)
    else:
        checkpoint = _find_checkpoint(path)
        provenance = Provenance.from_checkpoint(checkpoint)
        if checkpoint != path and get_nested(provenance.run, ("config", "checkpoint", "best")):
            warn(f"This is the latest checkpoint. A finished run has its best in {path / 'model'}.")
    # The repository is checked first, so that a bad login does not cost a whole export.
    repository = None
    if is_pushing:
        repository = HubRepository.open(arguments.push, arguments.public, arguments.replace)

    if is_model:
        folders = [path]
    else:
        folders = export_folders(checkpoint, arguments.to, arguments.trust_remote_code, arguments.base)
        print(f"The {'critic' if (folders[0] / VALUE_HEAD).exists() else 'model'} is in {folders[0]}")
    for folder in folders:
        if not (folder / CARD).exists():  # an existing card may be the user's own work
            with explain_write_errors(folder / CARD):
                write_card(folder, provenance, may_download=is_pushing)
    if repository:
        _push(folders[0], repository, arguments)


def export_folders(path: Path, to: Path | None, trust_remote_code: bool, base: str | None) -> list[Path]:
    """Export a checkpoint, or a run's latest one. Return the model's folder, followed by any adapter's.

    The critic is exported only if the policy was not trained. `base` is where the run's starting model is, if
    that has moved.
    """
    checkpoint = (latest_checkpoint(path / "checkpoints") or path).resolve()
    state = read_state(checkpoint)
    source, identity, lora = _read_model_settings(checkpoint, state, trust_remote_code, base)
    role, tensors = _read_trained_model(checkpoint)

    to = to or checkpoint.parents[1] / f"{'model' if role == 'policy' else role}_{checkpoint.name}"
    folders = [to]
    if lora.rank and role == "policy" and not is_reward_model(tensors):
        folders.append(adapter_folder_for(to.resolve()))
    for folder in folders:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty. Name another folder to export to.")

    files = _read_model_files(checkpoint / "model_files", source, identity, bool(lora.rank))
    exporter = Exporter(files, source, identity, lora, export_dtype(source, lora, files.compute_dtype))
    if role == "policy":
        exporter.export_policy(tensors, to.resolve())
    else:
        exporter.export_critic(tensors, to.resolve())
    return folders


def _read_model_settings(
    checkpoint: Path, state: dict[str, Any], trust_remote_code: bool, base: str | None
) -> tuple[ModelConfig, ModelIdentity | None, LoraConfig]:
    """Return the starting model's `ModelConfig` and content hashes, and the run's LoRA config.

    All three come from the checkpoint's `state`. `base`, from `--base`, replaces the recorded path of that
    model.
    """
    model_settings, lora_settings = upgrade_export_config(state["config"])
    source = ModelConfig(**model_settings)
    if source.trust_remote_code and not trust_remote_code:  # a checkpoint cannot vouch for itself
        raise UserError(
            f"{checkpoint} was trained with model.trust_remote_code=true, so exporting it may run code that "
            "it holds or names. If you trust it, pass --trust-remote-code."
        )
    source = replace(source, trust_remote_code=trust_remote_code)  # with None, transformers would prompt
    with omegaconf_errors("lora."):  # its values may be stored as `${oc.env:...}`
        lora = to_dataclass(LoraConfig, resolve_interpolations(lora_settings))

    identity = state["sources"].get("model")
    if base and identity and "base" in identity and not Path(base, ADAPTER_CONFIG).exists():
        identity["base"]["name_or_path"] = base  # the run began with an adapter, and only its base has moved
    elif base:
        source = replace(source, name_or_path=base)
        identity = identity and identity | {"name_or_path": base}
    elif (
        lora.rank or source.freeze
    ) and "${" in source.name_or_path:  # resolving it could send any variable to the Hub
        raise UserError(
            f"The run's model.name_or_path is the interpolation {source.name_or_path}, which an export does "
            "not resolve. Pass the base model's path or Hub id with --base."
        )
    elif lora.rank and not identity:
        base = find_unrecorded_base(source.name_or_path, checkpoint.parents[1])
        source = replace(source, name_or_path=base)
    return source, identity, lora


def _read_trained_model(checkpoint: Path) -> tuple[str, StateDict]:
    """Return which model to export, "policy" or "critic", and its trained tensors."""
    require_intact(checkpoint)

    def read(prefix: str) -> StateDict:
        tensors = read_tensors(checkpoint, prefix, verify=False)
        # A frozen LoRA matrix is stored in the run's precision, and is merged with a trained one in fp32.
        return {key.removeprefix(prefix): t.float() if ".lora_" in key else t for key, t in tensors.items()}

    records = read_optimizer_records(checkpoint)
    roles: list[str] = [role for role in ("policy", "critic") if role in records]
    updated = {role: records[role]["lr"] for role in roles if records[role]["has_stepped"]}
    if not updated:
        raise UserError(
            f"{checkpoint} was saved before the first optimizer step, so there is nothing to export."
        )
    policy = read("policy/weight/")
    if models_to_export(updated)[0] == "policy":
        return "policy", policy
    # The checkpoint stores only the policy's buffers. The critic shares their values, but its names have one
    # prefix less, since it wraps the bare backbone.
    from_policy = {f"model.{key.split('.', 2)[-1]}": tensor for key, tensor in policy.items()}
    return "critic", from_policy | read("critic/weight/")


def _read_model_files(
    folder: Path, source: ModelConfig, identity: ModelIdentity | None, uses_lora: bool
) -> ModelFiles:
    """Read the config and tokenizer files in a checkpoint's `model_files/` folder.

    Checkpoints of earlier releases lack some files. Those come from the starting model, if it is unchanged.
    """
    if (folder / MANIFEST).exists():
        return ModelFiles.read(folder)
    if uses_lora:
        return upgrade_model_files(folder, verify_source(source, identity), source.trust_remote_code)
    if identity and "${" not in identity["name_or_path"]:  # resolving it could send any variable to the Hub
        with suppress(UserError):
            return upgrade_model_files(folder, verify_source(source, identity), source.trust_remote_code)
    warn(
        f"The model that the run started from, {source.name_or_path}, has gone or changed. So the export "
        "has transformers 5's config and tokenizer files, and only the tensors that were loaded. To keep "
        "that model's own, name it with --base."
    )
    return upgrade_model_files(folder, None, source.trust_remote_code)


def _is_model_folder(path: Path) -> bool:
    """Return whether `path` holds a model or an adapter, and is not a run's folder or a checkpoint."""
    has_config = any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    return has_config and any(path.glob("*.safetensors")) and not (path / "run.json").exists()


def _find_checkpoint(path: Path) -> Path:
    """Return the latest checkpoint if `path` is a run's folder, and else `path` itself."""
    latest = latest_checkpoint(path / "checkpoints")
    if not latest and _is_model_folder(path / "model"):
        raise UserError(
            f"{path} has no checkpoint to export. Its final model is already in {path / 'model'}. To upload "
            "that to the Hub, run `padless export` on that folder with --push."
        )
    return latest or path


def _validate_model_folder(folder: Path, arguments: Namespace) -> None:
    """Raise a `UserError` unless the arguments ask to push an existing model that others could load."""
    if arguments.push is None:
        raise UserError(
            f"{folder} is an exported model already, not a checkpoint. Add --push to upload it to the Hub."
        )
    if arguments.to or arguments.base:
        raise UserError(
            f"{folder} is an exported model already, so it can only be pushed as it is. Leave out the output "
            "folder and --base, which apply only to a checkpoint."
        )
    files_to_push(folder)  # refuses links
    if (file := folder / ADAPTER_CONFIG).exists():
        base = json.loads(file.read_bytes()).get("base_model_name_or_path")
        if not base or Path(base).is_absolute() or Path(base).exists():
            raise UserError(
                "This adapter's base model is a local folder, so nobody else could load the adapter. Push "
                "the merged model instead."
            )


def _push(folder: Path, repository: HubRepository, arguments: Namespace) -> None:
    try:
        overwritten, removed = repository.push(files_to_push(folder))
    except UserError as error:
        flags = [f"--{flag}" for flag in ("public", "replace") if getattr(arguments, flag)]
        retry = shlex.join(["padless", "export", str(folder), "--push", repository.name, *flags])
        raise UserError(
            f"{error}\n{folder} is complete, and only the upload failed. To try again: {retry}"
        ) from error
    print(f"Pushed to {repository.name}, which is {'public' if arguments.public else 'private'}.")
    for label, names in (("Overwritten", overwritten), ("Removed", removed)):
        if names:
            print(printable(f"{label}, and still in its history: {', '.join(names)}"))
    if ignored := ignored_files(folder):
        print(printable(f"Not uploaded, since {folder / PUSH_IGNORE} lists them: {', '.join(ignored)}"))
