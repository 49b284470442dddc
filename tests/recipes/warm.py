"""What the fork server does once, in place of every process that it forks."""

import copy
import gc
import importlib
import os
import pickle
import sys
from functools import cache
from pathlib import Path

LIBRARIES = """
torch.distributed.checkpoint torch.distributed.run torch.nn.attention.varlen peft rich.progress rich.table
transformers.models.auto.modeling_auto transformers.models.llama.modeling_llama
transformers.models.qwen3.modeling_qwen3 peft.tuners.lora.bnb padless.run padless.report.page
"""
OVERRIDES = "a.b=/c/d_0.jsonl e=1e-3 f=0.5,3 g=null h=true i=[j,k] +l='m' o=file"
CONF = Path(__file__).parents[2] / "conf"


def read_configs_once():
    """Unpickling a file's config is much faster than building it anew."""
    from hydra._internal.config_repository import ConfigRepository
    from hydra.core.object_type import ObjectType
    from omegaconf import _utils, base, grammar_parser

    pickles = {}

    def load_config(self, config_path, real=ConfigRepository.load_config):
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        # Hydra's own and the checkout's stay as they are. A test's files and a recipe's schema do not.
        if not source or not (config_path.startswith("hydra/") or source.path == str(CONF)):
            return real(self, config_path)
        if (key := (source.path, config_path)) not in pickles:
            pickles[key] = pickle.dumps(real(self, config_path))
        return pickle.loads(pickles[key])

    ConfigRepository.load_config = load_config
    _utils.parse = base.parse = cache(grammar_parser.parse)  # of `${...}`, to a tree that is only read


def fill_hydras_caches():
    """Its parsers build their automata as they go, and it scans for plugins on first use."""
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.override_parser.overrides_parser import OverridesParser

    OverridesParser.create().parse_overrides(OVERRIDES.split())
    ConfigStore.instance().store("schema", {})  # each recipe replaces it
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        for recipe in ("sft", "dpo", "grpo", "ppo"):
            hydra.compose(recipe, return_hydra_config=True)


def compose_once():
    """Hydra composes the whole config a first time just to read `hydra.mode`, which no file here sets."""
    from hydra._internal.hydra import Hydra

    def get_mode(self, config_name, overrides, real=Hydra.get_mode):
        return real(self, config_name, overrides) if "hydra.mode" in str(overrides) else None

    Hydra.get_mode = get_mode


def skip_hydras_unused_work():
    """It copies all stored configs for each composition, and prepares for `${...}` in every defaults list."""
    from hydra._internal import config_repository, defaults_list

    def interpolation_map(overrides, defaults, self_added, real=defaults_list._create_interpolation_map):
        return real(overrides, defaults, self_added) if any(d.is_interpolation() for d in defaults) else None

    defaults_list._create_interpolation_map = interpolation_map
    config_repository.ConfigRepository.__deepcopy__ = lambda self, _: copy.copy(self)


def check_attention_once():
    """And not at all for the tiny Llama on the CPU, which the tests that are not forked check."""
    import torch

    from padless.kernels.attention import AttentionLayer, AttentionOptions
    from padless.kernels.segment_attention import CPU_FLASH
    from tests import once

    llama = [AttentionLayer(4, 2, 8, 8, AttentionOptions(1.0))], torch.device("cpu"), torch.float32
    once.passed.add(once.question("check_attention", CPU_FLASH, *llama))
    once.passed.add(once.question("check_decode_attention", False, *llama))
    for patch in once.attention_checked_once():
        patch.start()


def compile_transformers_patterns():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")


sys.dont_write_bytecode = False  # or each process that is not forked might compile all of padless again
gc.disable()  # collecting while the libraries load takes a fifth of their time
for name in LIBRARIES.split():
    importlib.import_module(name)
read_configs_once()
skip_hydras_unused_work()
fill_hydras_caches()
compose_once()
check_attention_once()
compile_transformers_patterns()
gc.freeze()  # or a collection would copy every page that a process shares with the server
gc.enable()

os.fsync = lambda descriptor: None  # it matters only when the machine fails, and tests kill just processes
