"""Upgrades what earlier releases stored, as it is read, so that other code sees only the current format.

Nothing is rewritten on the disk. Two related things live elsewhere: `config/defaults.py` has the defaults
that an old run keeps, and `load.py` verifies checkpoints that were saved without checksums.

`padless report` imports this module, so torch and transformers are imported only where they are used.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.checkpoints.model_files import ModelFiles
    from padless.config import ModelConfig
    from padless.model.stored_weights import TensorInfo

Json = dict[str, Any]


def upgrade_run_metadata(metadata: Json) -> Json:
    """Return a `run.json` with a default for each entry that earlier releases did not write."""
    defaults: Json = {"overrides": [], "judged_by_reward": True, "held_out_rows": {}, "comparable_from": 0}
    return _identity_defaults() | defaults | metadata


def upgrade_state(state: Json, checkpoint: Path) -> Json:
    """Return a checkpoint's `state.json` with defaults for the entries that earlier releases lack."""
    state = _identity_defaults() | state | {"progress": upgrade_progress(state["progress"])}
    if "overrides" not in state:
        state["overrides"] = _read_run_overrides(checkpoint.absolute().parent.parent)
    return state


def upgrade_progress(progress: Json) -> Json:
    """Return the `progress` entry of a `state.json`, with defaults for the fields that it may lack.

    Early releases stored no hash of the evaluation settings, and no evaluation from an earlier step.
    """
    held_out = {name: value for name, value in progress["metrics"].items() if name.startswith("eval/")}
    scheduled = {"step": progress.get("step", 0)} | held_out if held_out else {}
    return {"evaluation": "", "scheduled_evaluation": scheduled} | progress


def infer_optimizer_records(state: Json, checkpoint: Path) -> Json:
    """Return the `optimizers` entry that an earlier release's `state.json` lacks.

    Those releases had only AdamW, whose step counters say whether a model was trained. They did not store a
    critic's learning rate, which is taken to be above 0.
    """
    from padless.checkpoints.load import read_index, read_tensors

    names = {key.partition("/")[0] for key in read_index(checkpoint / "tensors").state_dict_metadata}
    return {
        name: {
            "kind": "adamw",
            "has_stepped": any(read_tensors(checkpoint, f"{name}/step/", verify=False).values()),
            "lr": state["config"]["optimizer"]["lr"] if name == "policy" else 1.0,
        }
        for name in names
    }


def upgrade_export_config(config: Json) -> tuple[Json, Json]:
    """Return the `model` and `lora` sections of a stored config, with defaults for older runs.

    Releases without `model.save_precision` always exported in fp32. Those without `lora.experts` let peft
    choose the layers to adapt, which `lora.experts=None` reproduces.
    """
    return {"save_precision": "fp32"} | config["model"], {"experts": None} | config["lora"]


def find_unrecorded_base(name_or_path: str, run_folder: Path) -> str:
    """Return the path or Hub id of the base model, for a LoRA checkpoint of an early release.

    Such a checkpoint has only `model.name_or_path`, which may be relative to an unknown folder. The run's
    `adapter/`, if there is one, has the absolute path.
    """
    if (file := run_folder / "adapter" / "adapter_config.json").exists():
        base = Path(json.loads(file.read_bytes())["base_model_name_or_path"])
        if base.is_absolute() and base.name == Path(name_or_path).name:
            return str(base)
    return name_or_path


def find_unrecorded_best_steps(
    run_folder: Path, history: Sequence[Mapping[str, float]]
) -> Sequence[Mapping[str, float]]:
    """Return the candidates for the best step of an older run, whose `run.json` does not name it.

    `history` has the logged metrics of each step. The candidates are its entries whose step still has a
    checkpoint, or all entries if none has.
    """
    saved = [line for line in history if (run_folder / f"checkpoints/step_{line['step']:06d}").is_dir()]
    return saved or history


def upgrade_model_files(folder: Path, source: "ModelConfig | None", trust_remote_code: bool) -> "ModelFiles":
    """Read an early release's `model_files/` folder, which holds only what `save_pretrained` wrote.

    If the model that the run started from is still available as `source`, the result is that model's files
    with the run's changes applied. Otherwise it is the folder's own files.
    """
    import torch

    from padless.chat.tokenizer import load_tokenizer
    from padless.checkpoints.config_edits import CONFIG, GENERATION_CONFIG, edit_json
    from padless.checkpoints.model_files import ModelFiles, read_folder
    from padless.config import ModelConfig
    from padless.model.classifier import build_meta_classifier, is_classifier
    from padless.model.loading import build_meta_model, load_config

    saved, files = ModelConfig(str(folder), trust_remote_code=trust_remote_code), read_folder(folder)
    config = load_config(saved)
    model = build_meta_model(saved, config)
    compute_dtype = getattr(torch, json.loads(files[CONFIG]).get("dtype") or "float32")
    if not source:
        with edit_json(files, CONFIG) as stored:  # a multimodal model's text part names no architecture
            stored["architectures"] = stored.get("architectures") or [type(model).__name__]
        return ModelFiles(files, _default_tensor_infos(model), {}, compute_dtype)
    if is_classifier(config):
        model = build_meta_classifier(config, trust_remote_code)
    stop_ids = set(json.loads(files.get(GENERATION_CONFIG, b"{}")).get("eos_token_id", ()))
    return ModelFiles.from_source(source).apply_run_changes(
        source, model, load_tokenizer(saved), stop_ids, compute_dtype
    )


def _identity_defaults() -> Json:
    """Return defaults for the entries that identify a run, which `run.json` and `state.json` both have.

    An empty `sources` means that the run recorded no hashes of its model, reward or environment.
    """
    return {"sources": {}, "unresolved": {"salt": "", "hashes": {}}, "wandb_id": None}


def _read_run_overrides(run_folder: Path) -> list[str]:
    """Read a run's overrides from its `run.json`, the only place where early releases stored them."""
    try:
        return list(json.loads((run_folder / "run.json").read_bytes())["overrides"])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _default_tensor_infos(model: Any) -> dict[str, "TensorInfo"]:
    """Return the names, shapes and dtypes of the tensors that `save_pretrained` would write in fp32."""
    from transformers.core_model_loading import revert_weight_conversion

    from padless.model.stored_weights import TensorInfo

    distinct = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    tensors = {name: tensor.float() for name, tensor in model.state_dict().items() if name in distinct}
    stored = revert_weight_conversion(model, tensors)
    return {key: TensorInfo.from_tensor(tensor) for key, tensor in stored.items()}
