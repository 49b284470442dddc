"""What the fork server does once, in place of every process that it forks. It imports nothing of padless."""

import gc
import importlib
import io
import os
from pathlib import Path

LIBRARIES = """
torch.distributed.checkpoint torch.distributed.run torch.nn.attention.varlen peft rich.progress rich.table
transformers.models.auto.modeling_auto transformers.models.llama.modeling_llama
transformers.models.qwen3.modeling_qwen3
"""
OVERRIDES = "a.b=/c/d_0.jsonl e=1e-3 f=0.5,3 g=null h=true i=[j,k] +l='m' o=file"


def fill_hydras_caches():
    """Its parsers build their automata as they go, and it scans for plugins on first use."""
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.override_parser.overrides_parser import OverridesParser

    OverridesParser.create().parse_overrides(OVERRIDES.split())
    ConfigStore.instance().store("schema", {})  # each recipe replaces it
    with hydra.initialize_config_dir(str(Path(__file__).parents[2] / "conf"), version_base="1.3"):
        for recipe in ("sft", "grpo", "ppo"):
            hydra.compose(recipe, return_hydra_config=True)


def compile_transformers_patterns():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")


def load_matplotlibs_fonts():
    from matplotlib.figure import Figure

    figure = Figure()
    figure.subplots().plot([0, 1])
    figure.savefig(io.StringIO(), format="svg")


gc.disable()  # collecting while the libraries load takes a fifth of their time
for name in LIBRARIES.split():
    importlib.import_module(name)
fill_hydras_caches()
compile_transformers_patterns()
load_matplotlibs_fonts()
gc.freeze()  # or a collection would copy every page that a process shares with the server
gc.enable()

os.fsync = lambda descriptor: None  # it matters only when the machine fails, and tests kill just processes
