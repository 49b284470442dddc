"""Defaults that depend on the data, and what a run that was started under other defaults keeps.

In `conf/`, `${default:128,{cities:8}}` is 128, or 8 while `data.source` is that built-in task. Until it is
resolved, it also shows that the user has set nothing there. So that older checkpoints go on as they
were, a default that changes is written this way, and a new key is listed in `LEGACY_VALUES`.
"""

from collections.abc import Mapping
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from padless.config.data import BUILT_IN_TASKS
from padless.config.tree import Tree, get_nested, iter_leaves

LORA_RATE = 10  # times that of full training
REMOTE_IMPORTANCE_CAP = 2.0  # the default of loss.importance_cap with vLLM
# Keys that are newer than some checkpoints, with the value under which such a run goes on as it was.
LEGACY_VALUES: dict[str, Any] = {
    "data.compat_version": 1,
    "data.max_dropped": 1.0,
    "data.quoting": "csv",
    "data.strict_columns": False,
    "env.name": "none",
    "lora.experts": None,
    "lora.tokens": [],
    "model.add_tokens": [],
    "model.quantize": None,
    "model.router_aux_loss_coef": 0.0,
    "model.save_precision": "fp32",
    "reward.functions": [],
    "rollout.forfeit": False,
    "scheduler.warmup_ratio": 0.0,
    "train.count_resampled": False,
    "train.max_steps_without_signal": None,
    "loss.surrogate": "clipped",
    "loss.missing_eos_penalty": 0.0,
    "loss.critic_warmup_steps": 0,
}


def register_defaults(schema: type) -> None:
    """Stores the recipe's schema, and the resolvers that `conf/` uses."""

    def default(value: Any, by_source: Mapping[str, Any] | None = None, *, _root_: Any) -> Any:
        return (by_source or {}).get(_root_.data.source, value)

    def default_lr(value: float, by_source: Mapping[str, float], *, _root_: Any) -> float:
        rate = default(value, by_source, _root_=_root_)
        return float(f"{rate * LORA_RATE:g}") if _root_.lora.rank else rate

    def by_engine(local: Any, remote: Any, *, _root_: Any) -> Any:
        return local if _root_.engine.name == "local" else remote

    OmegaConf.register_new_resolver("default", default, replace=True)
    OmegaConf.register_new_resolver("default_lr", default_lr, replace=True)
    OmegaConf.register_new_resolver("by_engine", by_engine, replace=True)

    # A server has other kernels, and maybe older weights. Set here, this holds under users' own YAML too.
    node = OmegaConf.structured(schema)
    if OmegaConf.select(node, "loss.importance_cap", default="absent") is None:
        node.loss.importance_cap = f"${{by_engine:null,{REMOTE_IMPORTANCE_CAP}}}"
    ConfigStore.instance().store("schema", node)


def is_default(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("${default")


def is_by_engine(value: Any) -> bool:
    """Unlike a default, it is settled again on a resume."""
    return isinstance(value, str) and value.startswith("${by_engine:") and value.count("${") == 1


def apply_defaults(config: Tree, stored: Tree, untouched: Tree, from_rewards: bool = True) -> None:
    """In place, on an unresolved config. What the user left to a default takes its value in `stored`.

    `untouched` has the schema's value of each key that no override names.
    """
    before, warmups = dict(iter_leaves(stored)), ("warmup_steps", "warmup_ratio")
    unset = [name for name in warmups if is_default(config["scheduler"][name])]
    # A branch may leave or enter a built-in task, whose values stay with it.
    old, new = (each["data"]["source"] for each in (stored or config, config))
    crossed = ({old} ^ {new}) & set(BUILT_IN_TASKS)
    for key, value in list(iter_leaves(config)) if stored else ():
        name = ".".join(key)
        is_new = name in LEGACY_VALUES and name in untouched and value == untouched[name]
        if is_new or (is_default(value) and not any(task in value for task in crossed)):
            get_nested(config, key[:-1])[key[-1]] = before.get(key, LEGACY_VALUES.get(name, value))
    if len(unset) == 1:  # the one that the user chose replaces the other
        config["scheduler"][unset[0]] = 0
    _settle_auto_reward(config, from_rewards)


def _settle_auto_reward(config: Tree, from_rewards: bool) -> None:
    """`reward=auto` is a built-in task's own. On other data it is f1 under `eval_only`, and else nothing."""
    weights, resolving = config["reward"]["weights"], OmegaConf.create(config)
    if not is_default(weights.get("f1")):
        return
    if resolving.env.name != "none":  # the environment gives the reward
        del weights["f1"]
    elif resolving.reward.weights.f1 is None:
        del weights["f1"]
        if resolving.eval_only and from_rewards and not weights:  # a score to look at
            weights["f1"] = 1.0
