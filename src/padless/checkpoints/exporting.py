"""`padless export`: a checkpoint to a folder that `from_pretrained` opens."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from padless.checkpoints.older_files import older_model_files
from padless.checkpoints.saving import worth_saving
from padless.checkpoints.store import latest_in, read_state, read_tensors, require_whole
from padless.config import LoraConfig, ModelConfig
from padless.config.tree import omegaconf_errors, resolve_interpolations, to_dataclass
from padless.errors import UserError
from padless.model.export import Export, adapter_folder, checked_source, saved_dtype
from padless.model.identity import Record
from padless.model.model_files import MANIFEST, ModelFiles
from padless.model.source import ADAPTER_CONFIG
from padless.model.stored_weights import Tensors
from padless.terminal import warn


def export_checkpoint(
    path: Path, to: Path | None, trust_remote_code: bool = False, base: str | None = None
) -> Path:
    """`path` is a checkpoint, or a run's folder for its latest. Gives the critic if only that was trained."""
    path = (latest_in(path / "checkpoints") or path).resolve()
    state = read_state(path)
    # Checkpoints without the key were always exported in fp32.
    source = ModelConfig(**{"save_precision": "fp32"} | state["config"]["model"])
    if source.trust_remote_code and not trust_remote_code:  # a checkpoint cannot vouch for itself
        raise UserError(
            f"{path} was trained with model.trust_remote_code=true, so exporting it may run code that it "
            "holds or names. If you trust it, pass --trust-remote-code."
        )
    source = replace(source, trust_remote_code=trust_remote_code)  # with None, transformers would ask
    with omegaconf_errors("lora."):  # its values may be stored as `${oc.env:...}`
        lora = to_dataclass(LoraConfig, resolve_interpolations({"experts": None} | state["config"]["lora"]))
    record = state.get("sources", {}).get("model")
    if base and record and "base" in record and not Path(base, ADAPTER_CONFIG).exists():
        record["base"]["name_or_path"] = base  # the run began with an adapter, which is where it was
    elif base:
        source = replace(source, name_or_path=base)
        record = record and record | {"name_or_path": base}
    elif lora.rank and "${" in source.name_or_path:  # resolving it could send any variable to the Hub
        raise UserError(f"The run named its base model as {source.name_or_path}. Name it with --base.")
    elif lora.rank and not record:
        source = _located(source, path.parents[1])

    trained, tensors = _trained(path, state["config"]["optimizer"]["lr"])
    to = to or path.parents[1] / f"{'model' if trained == 'policy' else trained}_{path.name}"
    for folder in (to, adapter_folder(to.resolve())) if lora.rank and trained == "policy" else (to,):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty. Name another folder to export to.")

    files = _model_files(path / "model_files", source, record, bool(lora.rank))
    export = Export(files, source, record, lora, saved_dtype(source, lora, files.computed_in))
    (export.policy if trained == "policy" else export.critic)(tensors, to.resolve())
    return to


def _model_files(folder: Path, source: ModelConfig, record: Record | None, uses_lora: bool) -> ModelFiles:
    """An older checkpoint lacks the source's own files, so they come from the source if it is still there."""
    if (folder / MANIFEST).exists():
        return ModelFiles.read(folder)
    if uses_lora:
        return older_model_files(folder, checked_source(source, record), source.trust_remote_code)
    if record and "${" not in record["name_or_path"]:  # resolving it could send any variable to the Hub
        with suppress(UserError):
            return older_model_files(folder, checked_source(source, record), source.trust_remote_code)
    warn(
        f"The model that the run started from, {source.name_or_path}, has gone or changed. So the export "
        "has transformers 5's config and tokenizer files, and only the tensors that were loaded. To keep "
        "that model's own, name it with --base."
    )
    return older_model_files(folder, None, source.trust_remote_code)


def _trained(checkpoint: Path, policy_lr: float) -> tuple[str, Tensors]:
    """The policy, or else the critic, with its weights."""
    require_whole(checkpoint)

    def read(prefix: str) -> Tensors:
        tensors = read_tensors(checkpoint, prefix, checked=True)
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}

    rates = {"policy": policy_lr, "critic": 1.0}  # only the recipe knows a critic's
    names = worth_saving({name: lr for name, lr in rates.items() if any(read(f"{name}/step/").values())})
    if not names:
        raise UserError(f"No model had been updated by {checkpoint}, so there is nothing to export.")
    policy = read("policy/weight/")
    if names[0] == "policy":
        return "policy", policy
    # A critic's buffers are the policy's, whose backbone lies one level deeper.
    return "critic", {f"model.{key.split('.', 2)[-1]}": t for key, t in policy.items()} | read(
        "critic/weight/"
    )


def _located(source: ModelConfig, run: Path) -> ModelConfig:
    """With no record, the base's path may be relative to who knows where. The run's adapter has it whole."""
    if (file := run / "adapter" / ADAPTER_CONFIG).exists():
        base = Path(_read(file)["base_model_name_or_path"])
        if base.is_absolute() and base.name == Path(source.name_or_path).name:
            return replace(source, name_or_path=str(base))
    return source


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes())
