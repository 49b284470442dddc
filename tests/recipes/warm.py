"""What the fork server does once, in place of every process that it forks."""

import gc
import importlib
import io
import os
import sys
from pathlib import Path

LIBRARIES = """
torch.distributed.checkpoint torch.distributed.run torch.nn.attention.varlen peft rich.progress rich.table
transformers.models.auto.modeling_auto transformers.models.llama.modeling_llama
transformers.models.qwen3.modeling_qwen3 padless.run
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


def compose_once():
    """Hydra composes the whole config a first time just to read `hydra.mode`, which no file here sets."""
    from hydra._internal.hydra import Hydra

    def get_mode(self, config_name, overrides, real=Hydra.get_mode):
        return real(self, config_name, overrides) if "hydra.mode" in str(overrides) else None

    Hydra.get_mode = get_mode


def compile_transformers_patterns():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")


def load_matplotlibs_fonts():
    from matplotlib.figure import Figure

    figure = Figure()
    figure.subplots().plot([0, 1])
    figure.savefig(io.StringIO(), format="svg")


sys.dont_write_bytecode = False  # or each process that is not forked might compile all of padless again
gc.disable()  # collecting while the libraries load takes a fifth of their time
for name in LIBRARIES.split():
    importlib.import_module(name)
fill_hydras_caches()
compose_once()
compile_transformers_patterns()
load_matplotlibs_fonts()
gc.freeze()  # or a collection would copy every page that a process shares with the server
gc.enable()

os.fsync = lambda descriptor: None  # it matters only when the machine fails, and tests kill just processes
