"""Stops a run from quantising the merged model of a QLoRA run.

Its weights are NF4's levels plus the adapter's small changes, so NF4 would round most of them back.
"""

import shlex
from pathlib import Path

from safetensors import safe_open

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.export import MERGED_ONTO_NF4, adapter_folder
from padless.model.loading import comes_quantised
from padless.model.source import ADAPTER_CONFIG, NF4_BASE, explained, stack, weight_files
from padless.paths import as_override


def refuse_requantising(source: ModelConfig, section: str, may_download: bool = True) -> None:
    """`section` holds the source's settings: `model`, or a teacher's."""
    if not source.quantize:
        return
    folder = Path((base := stack(source)[0]).name_or_path)
    adapter = _adapter_beside(folder.resolve()) if folder.is_dir() else None
    if not (adapter or ((folder.is_dir() or may_download) and _is_marked(base))):
        return
    remedy = f"Leave out {section}.quantize, or go on from that run's adapter/ if it has one."
    if adapter and base == source:
        override = shlex.quote(f"{section}.name_or_path={as_override(adapter)}")
        remedy = f"Go on from its adapter, which stays on top of the 4 bits: {override}"
    raise UserError(
        f"{base.name_or_path} was trained with QLoRA, and quantising it again would round off most of what "
        f"it learnt. {remedy}"
    )


def _adapter_beside(model: Path) -> Path | None:
    """The one that was exported with `model`, if its base is in 4 bits."""
    adapter = adapter_folder(model)
    is_of_a_run = (adapter / ADAPTER_CONFIG).exists() and (model.parent / "run.json").exists()
    if (adapter / NF4_BASE).is_dir() or (is_of_a_run and _has_nf4_base(adapter)):
        return adapter
    return None


def _has_nf4_base(adapter: Path) -> bool:
    try:
        return comes_quantised(ModelConfig(str(adapter)))
    except UserError:  # its base has gone, which is no fault of the merged model
        return False


def _is_marked(base: ModelConfig) -> bool:
    """The mark stays with a model that has been pushed, or moved away from its adapter."""
    if (file := weight_files(base)[0]).suffix != ".safetensors":
        return False
    with explained(base), safe_open(file, "pt") as weights:
        return MERGED_ONTO_NF4.items() <= (weights.metadata() or {}).items()
