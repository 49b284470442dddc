"""`padless export`: a checkpoint to a folder that `from_pretrained` opens."""

from pathlib import Path

from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError
from padless.model.export import adapter_folder, export
from padless.run.checkpoints import latest_in, read_state, read_tensors

POLICY_WEIGHTS = "policy/weight/"


def export_checkpoint(path: Path, to: Path | None) -> Path:
    """`path` is a checkpoint, or a run's folder for its latest."""
    path = (latest_in(path / "checkpoints") or path).resolve()
    config = read_state(path)["config"]
    to = to or path.parents[1] / f"model_{path.name}"
    for folder in (to, adapter_folder(to.resolve())) if config["lora"]["rank"] else (to,):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not empty. Name another folder to export to.")
    tensors = read_tensors(path, POLICY_WEIGHTS)
    trained = {name.removeprefix(POLICY_WEIGHTS): tensor for name, tensor in tensors.items()}
    export(
        trained,
        path / "model_files",
        ModelConfig(**config["model"]),
        LoraConfig(**config["lora"]),
        to.resolve(),
    )
    return to
