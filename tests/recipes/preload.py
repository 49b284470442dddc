"""What the fork server in `forked.py` imports and computes once, so that no forked process has to."""

import gc
import importlib
import os
import sys

from tests import faster_configs

MODULES = """
torch.distributed.checkpoint torch.distributed.run torch.nn.attention.varlen peft rich.progress rich.table
transformers.models.auto.modeling_auto transformers.models.llama.modeling_llama
transformers.models.qwen3.modeling_qwen3 peft.tuners.lora.bnb padless.launch.command padless.report.page
"""
OVERRIDES = "a.b=/c/d_0.jsonl e=1e-3 f=0.5,3 g=null h=true i=[j,k] +l='m' o=file"


def warm_up_hydra():
    """Compose each config once, since Hydra builds its parsers and finds its plugins on first use."""
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.override_parser.overrides_parser import OverridesParser

    from padless.paths import bundled

    OverridesParser.create().parse_overrides(OVERRIDES.split())
    ConfigStore.instance().store("schema", {})  # each recipe replaces it
    with hydra.initialize_config_dir(str(bundled("conf")), version_base="1.3"):
        for recipe in ("sft", "dpo", "grpo", "ppo"):
            hydra.compose(recipe, return_hydra_config=True)


def skip_repeated_attention_checks():
    """Skip the tiny Llama's start-up checks on the CPU altogether, since the in-process tests run them."""
    import torch

    from padless.kernels.attention import AttentionLayer, AttentionOptions
    from padless.kernels.segment_attention import CPU_FLASH
    from tests import once

    llama = [AttentionLayer(4, 2, 8, 8, AttentionOptions(1.0))], torch.device("cpu"), torch.float32
    once.passed.add(once.check_key("check_attention", CPU_FLASH, *llama))
    once.passed.add(once.check_key("check_decode_attention", False, *llama))
    for patch in once.attention_checked_once():
        patch.start()


def compile_transformers_patterns():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")


sys.dont_write_bytecode = False  # or each process that is not forked might compile all of padless again
gc.disable()  # collecting while the libraries load takes a fifth of their time
for name in MODULES.split():
    importlib.import_module(name)
faster_configs.install()
warm_up_hydra()
skip_repeated_attention_checks()
compile_transformers_patterns()
gc.freeze()  # or a collection would copy every page that a process shares with the server
gc.set_threshold(50_000)  # as in conftest.py
gc.enable()

os.fsync = lambda descriptor: None  # as in conftest.py
