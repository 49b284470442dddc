"""`padless export`: a checkpoint to a folder that `from_pretrained` opens."""

import json
import shlex
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from padless.checkpoints.export import Exporter, explain_write_errors, export_dtype, verify_source
from padless.checkpoints.hub import HubRepository, files_to_push, ignored_files
from padless.checkpoints.load import latest_checkpoint, read_state, read_tensors, require_intact
from padless.checkpoints.migrate import find_unrecorded_base, upgrade_export_config, upgrade_model_files
from padless.checkpoints.model_card import CARD, Provenance, write_card
from padless.checkpoints.model_files import MANIFEST, ModelFiles
from padless.checkpoints.run_export import models_to_export
from padless.checkpoints.source_files import PUSH_IGNORE
from padless.config import LoraConfig, ModelConfig
from padless.config.tree import get_nested, omegaconf_errors, resolve_interpolations, to_dataclass
from padless.errors import UserError
from padless.model.identity import ModelIdentity
from padless.model.source import ADAPTER_CONFIG, adapter_folder_for
from padless.model.stored_weights import StateDict
from padless.terminal import printable, warn


def export_checkpoint(
    path: Path, to: Path | None, trust_remote_code: bool = False, base: str | None = None
) -> Path:
    """`path` is a checkpoint, or a run's folder for its latest. Gives the critic if only that was trained."""
    path = (latest_checkpoint(path / "checkpoints") or path).resolve()
    state = read_state(path)
    model_settings, lora_settings = upgrade_export_config(state["config"])
    source = ModelConfig(**model_settings)
    if source.trust_remote_code and not trust_remote_code:  # a checkpoint cannot vouch for itself
        raise UserError(
            f"{path} was trained with model.trust_remote_code=true, so exporting it may run code that it "
            "holds or names. If you trust it, pass --trust-remote-code."
        )
    source = replace(source, trust_remote_code=trust_remote_code)  # with None, transformers would ask
    with omegaconf_errors("lora."):  # its values may be stored as `${oc.env:...}`
        lora = to_dataclass(LoraConfig, resolve_interpolations(lora_settings))
    record = state["sources"].get("model")
    if base and record and "base" in record and not Path(base, ADAPTER_CONFIG).exists():
        record["base"]["name_or_path"] = base  # the run began with an adapter, which is where it was
    elif base:
        source = replace(source, name_or_path=base)
        record = record and record | {"name_or_path": base}
    elif lora.rank and "${" in source.name_or_path:  # resolving it could send any variable to the Hub
        raise UserError(f"The run named its base model as {source.name_or_path}. Name it with --base.")
    elif lora.rank and not record:
        source = replace(source, name_or_path=find_unrecorded_base(source.name_or_path, path.parents[1]))

    trained, tensors = _trained(path, state["config"]["optimizer"]["lr"])
    to = to or path.parents[1] / f"{'model' if trained == 'policy' else trained}_{path.name}"
    for folder in (to, adapter_folder_for(to.resolve())) if lora.rank and trained == "policy" else (to,):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty. Name another folder to export to.")

    files = _model_files(path / "model_files", source, record, bool(lora.rank))
    export = Exporter(files, source, record, lora, export_dtype(source, lora, files.computed_in))
    (export.policy if trained == "policy" else export.critic)(tensors, to.resolve())
    return to


def _model_files(
    folder: Path, source: ModelConfig, record: ModelIdentity | None, uses_lora: bool
) -> ModelFiles:
    """An older checkpoint lacks the source's own files, so they come from the source if it is still there."""
    if (folder / MANIFEST).exists():
        return ModelFiles.read(folder)
    if uses_lora:
        return upgrade_model_files(folder, verify_source(source, record), source.trust_remote_code)
    if record and "${" not in record["name_or_path"]:  # resolving it could send any variable to the Hub
        with suppress(UserError):
            return upgrade_model_files(folder, verify_source(source, record), source.trust_remote_code)
    warn(
        f"The model that the run started from, {source.name_or_path}, has gone or changed. So the export "
        "has transformers 5's config and tokenizer files, and only the tensors that were loaded. To keep "
        "that model's own, name it with --base."
    )
    return upgrade_model_files(folder, None, source.trust_remote_code)


def _trained(checkpoint: Path, policy_lr: float) -> tuple[str, StateDict]:
    """The policy, or else the critic, with its weights."""
    require_intact(checkpoint)

    def read(prefix: str) -> StateDict:
        tensors = read_tensors(checkpoint, prefix, verify=False)
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}

    rates = {"policy": policy_lr, "critic": 1.0}  # only the recipe knows a critic's
    names = models_to_export({name: lr for name, lr in rates.items() if any(read(f"{name}/step/").values())})
    if not names:
        raise UserError(f"No model had been updated by {checkpoint}, so there is nothing to export.")
    policy = read("policy/weight/")
    if names[0] == "policy":
        return "policy", policy
    # A critic's buffers are the policy's, whose backbone lies one level deeper.
    return "critic", {f"model.{key.split('.', 2)[-1]}": t for key, t in policy.items()} | read(
        "critic/weight/"
    )


# MERGED: `padless export`: a checkpoint to a folder with a model card, and a folder to the Hub.


def export(arguments: Namespace) -> None:
    path, pushing = arguments.checkpoint, arguments.push is not None
    if not pushing and (arguments.public or arguments.replace):
        raise UserError("--public and --replace need --push.")
    if is_exported := _is_exported(path):
        _check_folder(path, arguments)
        provenance = Provenance() if (path / CARD).exists() else Provenance.of_folder(path)
    else:
        checkpoint = _checkpoint(path)
        provenance = Provenance.of_checkpoint(checkpoint)
        if checkpoint != path and get_nested(provenance.run, ("config", "checkpoint", "best")):
            warn(f"This is the latest checkpoint. A finished run has its best in {path / 'model'}.")
    repository = HubRepository.open(arguments.push, arguments.public, arguments.replace) if pushing else None

    folders = [path]
    if not is_exported:
        to = export_checkpoint(checkpoint, arguments.to, arguments.trust_remote_code, arguments.base)
        is_critic = (to / "value_head.safetensors").exists()
        print(f"The {'critic' if is_critic else 'model'} is in {to}")
        has_adapter = get_nested(provenance.run, ("config", "lora", "rank")) and not is_critic
        folders = [to, adapter_folder_for(to.resolve())] if has_adapter else [to]
    for folder in folders:
        if folder.is_dir() and not (folder / CARD).exists():  # one that is there may be the user's work
            with explain_write_errors(folder / CARD):
                write_card(folder, provenance, may_download=pushing)
    if repository:
        _push(folders[0], repository, arguments)


def _is_exported(path: Path) -> bool:
    has_config = any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    return has_config and any(path.glob("*.safetensors")) and not (path / "run.json").exists()


def _checkpoint(path: Path) -> Path:
    latest = latest_checkpoint(path / "checkpoints")
    if not latest and _is_exported(path / "model"):
        raise UserError(
            f"{path} has no checkpoint. Its model is in {path / 'model'}, which --push takes too."
        )
    return latest or path


def _check_folder(folder: Path, arguments: Namespace) -> None:
    if arguments.push is None:
        raise UserError(f"{folder} is a model already. Add --push to send it to the Hub.")
    if arguments.to or arguments.base:
        raise UserError(f"{folder} is pushed as it is. A folder to export to and --base need a checkpoint.")
    files_to_push(folder)
    if (file := folder / ADAPTER_CONFIG).exists():
        base = json.loads(file.read_bytes()).get("base_model_name_or_path")
        if not base or Path(base).is_absolute() or Path(base).exists():
            raise UserError(
                "This adapter's base is a local folder, so nobody else could load it. Push the merged model."
            )


def _push(folder: Path, repository: HubRepository, arguments: Namespace) -> None:
    try:
        overwritten, removed = repository.push(files_to_push(folder))
    except UserError as error:
        flags = [f"--{flag}" for flag in ("public", "replace") if getattr(arguments, flag)]
        again = shlex.join(["padless", "export", str(folder), "--push", repository.name, *flags])
        raise UserError(f"{error}\n{folder} is whole. To try again: {again}") from error
    print(f"Pushed to {repository.name}, which is {'public' if arguments.public else 'private'}.")
    for what, names in (("Overwritten", overwritten), ("Removed", removed)):
        if names:
            print(printable(f"{what}, and still in its history: {', '.join(names)}"))
    if ignored := ignored_files(folder):
        print(printable(f"Not uploaded, since {folder / PUSH_IGNORE} lists them: {', '.join(ignored)}"))
