"""Defaults that depend on other settings, on the data, or on the checkpoint that a run resumes from.

`conf/` writes them with three resolvers:

    ${default:4096,{cities:2048}}     4096, or 2048 with `data=cities` (a built-in toy dataset)
    ${default_lr:1e-6,{cities:1e-5}}  likewise, but multiplied by 10 under LoRA, and by 10 for Muon
    ${by_engine:256,1024}             256, or 1024 with `engine=vllm`; evaluated again on every resume

`default` and `default_lr` also mark a config key that the user has not set. Such a key takes the first of:

1. its value in the checkpoint that the run starts from (`apply_defaults`);
2. a value fitted to the user's rows, once they have loaded (`fit_defaults`);
3. the value that the resolver gives.

A default that changes in a later release must be written as `${default:...}`, and a new key must be listed in
`LEGACY_VALUES`, so that older checkpoints resume with their original settings.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from padless.config.data import BUILT_IN_TASKS
from padless.config.loss import KTOLossConfig
from padless.config.run import RunConfig
from padless.config.train import OptimizerConfig
from padless.config.tree import Tree, get_nested, iter_leaves, structured_config

LORA_LR_FACTOR = 10
# Muon's update is spread evenly over all directions, so at AdamW's rate it moves far less along the gradient.
MUON_LR_FACTOR = 10
REMOTE_IMPORTANCE_CAP = 2.0  # the default of loss.importance_cap with vLLM
MIN_STEPS_PER_EPOCH = 20  # the default batch size is halved until an epoch has this many steps
MIN_BATCH_SIZE = 8
MAX_LABEL_IMBALANCE = 2  # KTO's weights stay equal until one label is more than this many times as frequent
# Config keys that old checkpoints lack, each with the value that reproduces the older behaviour on a resume.
LEGACY_VALUES: dict[str, Any] = {
    "data.compat_version": 1,
    "data.max_dropped": 1.0,
    "data.quoting": "csv",
    "data.strict_columns": False,
    "env.name": "none",
    "lora.experts": None,
    "lora.tokens": [],
    "lora.use_dora": False,
    "lora.use_rslora": False,
    "model.add_tokens": [],
    "model.freeze": [],
    "model.quantize": None,
    "model.router_aux_loss_coef": 0.0,
    "model.save_precision": "fp32",
    "model.train_vision": False,
    "reward.functions": [],
    "rollout.forfeit": False,
    "scheduler.warmup_ratio": 0.0,
    "train.count_resampled": False,
    "train.max_steps_without_signal": None,
    "loss.surrogate": "clipped",
    "loss.missing_eos_penalty": 0.0,
    "loss.critic_warmup_steps": 0,
    "loss.turn_discount": None,
    "loss.sft_weight": 0.0,
    "loss.entropy_coef": 0.0,
    "loss.top_entropy_quantile": 1.0,
}


def register_defaults(schema: type) -> None:
    """Register the OmegaConf resolvers that `conf/` uses, and store a recipe's config class in Hydra."""
    for name, resolver in {"default": _default, "default_lr": _default_lr, "by_engine": _by_engine}.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    ConfigStore.instance().store("schema", _build_schema_node(schema))


@lru_cache(maxsize=32)
def _build_schema_node(schema: type) -> DictConfig:
    # The optimizer's section is open, because `optimizer._target_` takes any keyword arguments. AdamW's
    # defaults are marked, because only the keys that the user has set are passed to such an optimizer.
    defaults = structured_config(schema)
    marked = {key: f"${{default:{defaults.optimizer[key]}}}" for key in ("beta1", "beta2", "eps")}
    node = cast(DictConfig, OmegaConf.merge(defaults, {"optimizer": marked}))
    OmegaConf.set_struct(node.optimizer, False)
    # vLLM's log-probs differ from the trainer's, so importance weights are on by default with it. This is set
    # in the schema and not in `conf/`, so that it also applies to users' own YAML files.
    if OmegaConf.select(node, "loss.importance_cap", default="absent") is None:
        cap = f"${{by_engine:null,{REMOTE_IMPORTANCE_CAP}}}"
        return cast(DictConfig, OmegaConf.merge(node, {"loss": {"importance_cap": cap}}))
    return node


def _default(value: Any, by_task: Mapping[str, Any] | None = None, *, _root_: Any) -> Any:
    return (by_task or {}).get(_root_.data.source, value)


def _default_lr(value: float, by_task: Mapping[str, float], *, _root_: Any) -> float:
    lr = _default(value, by_task, _root_=_root_)
    lr *= LORA_LR_FACTOR if _root_.lora.rank else 1
    lr *= MUON_LR_FACTOR if _root_.optimizer.name == "muon" else 1
    return float(f"{lr:g}")  # `g` drops the rounding error


def _by_engine(local: Any, vllm: Any, *, _root_: Any) -> Any:
    return local if _root_.engine.name == "local" else vllm


def is_default(value: Any) -> bool:
    """Return whether a raw config value is `${default:...}` or `${default_lr:...}`, not set by the user."""
    return isinstance(value, str) and value.startswith("${default")


def is_computed_default(value: Any) -> bool:
    """Return whether an unresolved value comes from one of this module's resolvers, and not from the user."""
    is_by_engine = isinstance(value, str) and value.startswith("${by_engine:") and value.count("${") == 1
    return is_by_engine or is_default(value)


def apply_defaults(
    config: Tree, stored: Tree, overridden: Collection[str] = (), from_rewards: bool = True
) -> frozenset[str]:
    """Fill in the defaults that depend on a checkpoint or on other keys, changing the raw `config` in place.

    `stored` is the config of the checkpoint that the run starts from, or empty. `overridden` lists the keys
    and groups on the command line. `from_rewards` is whether the recipe needs a reward. Return the config
    keys that may still be fitted to the data: those set by neither the user, a checkpoint nor a toy dataset.
    """
    unset_warmups = [key for key in ("warmup_steps", "warmup_ratio") if is_default(config["scheduler"][key])]
    _collect_optimizer_kwargs(config["optimizer"])
    if stored:
        _keep_stored_values(config, stored, overridden)
    if len(unset_warmups) == 1:  # the user chose the other way to give the warm-up
        config["scheduler"][unset_warmups[0]] = 0
    resolved = OmegaConf.create(config)
    _choose_auto_reward(config["reward"]["weights"], resolved, from_rewards)
    if stored or resolved.data.source in BUILT_IN_TASKS:
        return frozenset()
    return frozenset(".".join(key) for key, value in iter_leaves(config) if is_default(value))


def _collect_optimizer_kwargs(optimizer: Tree) -> None:
    """With `optimizer._target_`, move the keys that are its keyword arguments into `optimizer.kwargs`."""
    if not optimizer["_target_"]:
        return
    unset, own_keys = asdict(OptimizerConfig()), ("name", "_target_", "kwargs", *OptimizerConfig.SHARED_KEYS)
    for key in [key for key in optimizer if key not in own_keys]:
        value = optimizer.pop(key)
        if key not in unset or not (value is None or is_default(value)):
            optimizer["kwargs"][key] = value
    optimizer |= unset | optimizer


def _keep_stored_values(config: Tree, stored: Tree, overridden: Collection[str]) -> None:
    """Give each key that the user has left alone the value that it has in the checkpoint's config."""
    stored_values, schema_values = dict(iter_leaves(stored)), dict(iter_leaves(asdict(RunConfig())))
    overridden = {*overridden, *(f"{group}.name" for group in overridden)}  # `env=none` sets env.name
    # If the data changes from or to a built-in toy task, drop the stored defaults that depend on the task.
    crossed_tasks = ({stored["data"]["source"]} ^ {config["data"]["source"]}) & set(BUILT_IN_TASKS)
    crossed_muon = (get_nested(stored, ("optimizer", "name")) == "muon") != (
        config["optimizer"]["name"] == "muon"
    )
    for key, value in list(iter_leaves(config)):
        name = ".".join(key)
        if is_default(value):
            keep = not any(task in value for task in crossed_tasks)
            keep &= not (crossed_muon and value.startswith("${default_lr"))
        else:
            is_untouched = name not in overridden and key in schema_values and value == schema_values[key]
            keep = name in LEGACY_VALUES and is_untouched
        if keep:
            get_nested(config, key[:-1])[key[-1]] = stored_values.get(key, LEGACY_VALUES.get(name, value))


def _choose_auto_reward(weights: Tree, resolved: DictConfig, from_rewards: bool) -> None:
    """Resolve `reward=auto`: word-overlap F1 with `data=cities` or `eval_only`, else no reward."""
    if not is_default(weights.get("f1")):
        return
    if resolved.env.name != "none":  # the environment gives the reward
        del weights["f1"]
    elif not resolved.reward.weights.f1:
        del weights["f1"]
        if resolved.eval_only and from_rewards and not weights:  # so that there is a score to look at
            weights["f1"] = 1.0


def fit_defaults(
    cfg: RunConfig,
    stored: Tree,
    unset_keys: Collection[str],
    num_rows: int | None,
    count_labels: Callable[[], tuple[float, float]] | None,
) -> list[str]:
    """Adapt `train.batch_size` and KTO's weights to the data if the user left them unset. Return log notes.

    Both `cfg` and `stored` (the copy that checkpoints save) are changed in place. `num_rows` is the length of
    an epoch, or None if nothing is trained. For KTO's data, `count_labels` returns the mean numbers of true
    and of false labels per training row.
    """
    notes = []
    loss = getattr(cfg, "loss", None)
    weights_are_unset = "loss.desirable_weight" in unset_keys and "loss.undesirable_weight" in unset_keys
    if weights_are_unset and count_labels and isinstance(loss, KTOLossConfig):
        # Raise the rarer label's weight until weight x count is equal, as the KTO paper advises.
        good, bad = count_labels()
        ratio = round(max(good, bad) / min(good, bad), 1) if good and bad else 1
        if ratio > MAX_LABEL_IMBALANCE:
            key = "desirable_weight" if good < bad else "undesirable_weight"
            setattr(loss, key, ratio)
            stored["loss"][key] = ratio
            notes.append(f"{good / (good + bad):.0%} of the labels are true, so loss.{key} is {ratio:g}")

    train = cfg.train
    if "train.batch_size" in unset_keys and num_rows is not None and train.max_steps is None:
        # The batch size ignores `train.epochs`, so that more epochs give more steps and not larger batches.
        size = train.batch_size
        while size // 2 >= max(MIN_BATCH_SIZE, train.minibatches) and num_rows < MIN_STEPS_PER_EPOCH * size:
            size //= 2
        if size != train.batch_size:
            notes.append(f"the default train.batch_size is {size} on so few rows, not {train.batch_size}")
            train.batch_size = stored["train"]["batch_size"] = size
    return notes
