"""`padless export`: a checkpoint to a folder with a model card, and a folder to the Hub."""

import json
import shlex
from argparse import Namespace
from pathlib import Path

from padless.checkpoints.card import CARD, Provenance, write_card
from padless.checkpoints.exporting import export_checkpoint
from padless.checkpoints.hub import Repository, files_to_push, ignored_files
from padless.checkpoints.store import latest_in
from padless.config.tree import get_nested
from padless.errors import UserError
from padless.model.export import adapter_folder, writing
from padless.model.source import ADAPTER_CONFIG
from padless.model.source_files import PUSH_IGNORE
from padless.terminal import printable, warn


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
    repository = Repository.open(arguments.push, arguments.public, arguments.replace) if pushing else None

    folders = [path]
    if not is_exported:
        to = export_checkpoint(checkpoint, arguments.to, arguments.trust_remote_code, arguments.base)
        is_critic = (to / "value_head.safetensors").exists()
        print(f"The {'critic' if is_critic else 'model'} is in {to}")
        has_adapter = get_nested(provenance.run, ("config", "lora", "rank")) and not is_critic
        folders = [to, adapter_folder(to.resolve())] if has_adapter else [to]
    for folder in folders:
        if folder.is_dir() and not (folder / CARD).exists():  # one that is there may be the user's work
            with writing(folder / CARD):
                write_card(folder, provenance, may_download=pushing)
    if repository:
        _push(folders[0], repository, arguments)


def _is_exported(path: Path) -> bool:
    has_config = any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    return has_config and any(path.glob("*.safetensors")) and not (path / "run.json").exists()


def _checkpoint(path: Path) -> Path:
    latest = latest_in(path / "checkpoints")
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


def _push(folder: Path, repository: Repository, arguments: Namespace) -> None:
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
