"""Defaults that depend on other settings, on the data, or on the checkpoint that a run resumes from.

`conf/` writes them with three resolvers:

    ${default:4096,{cities:2048}}     4096, or 2048 on the built-in task `cities`
    ${default_lr:1e-6,{cities:1e-5}}  the same, and ten times higher under LoRA
    ${by_engine:256,1024}             256, or 1024 with vLLM. It follows the engine on a resume too

The first two also mark a key that the user has not set. Such a key takes the first of:

1. its value in the checkpoint that the run resumes or branches from (`apply_defaults`);
2. a value fitted to the user's rows, once they have loaded (`fit_defaults`);
3. the value that the resolver gives.

A default that changes in a later release must be written in this form, and a new key must be listed in
`LEGACY_VALUES`. Older checkpoints then resume as they would have.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from padless.config.data import BUILT_IN_TASKS
from padless.config.loss import KTOLossConfig
from padless.config.run import RunConfig
from padless.config.tree import Tree, get_nested, iter_leaves

LORA_LR_FACTOR = 10
REMOTE_IMPORTANCE_CAP = 2.0  # the default of loss.importance_cap with vLLM
MIN_STEPS_PER_EPOCH = 20  # the default batch size is halved until an epoch has this many steps
MIN_BATCH_SIZE = 8
MAX_LABEL_IMBALANCE = 2  # KTO's weights stay equal until one label is more than this many times as frequent
# Keys that some checkpoints predate, each with the value under which such a run behaves as it did.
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
    """Register the resolvers of `conf/`, and store a recipe's schema in Hydra as the config `schema`."""
    for name, resolver in {"default": _default, "default_lr": _default_lr, "by_engine": _by_engine}.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    node = OmegaConf.structured(schema)
    # vLLM has other kernels, and maybe older weights. Set in the schema, this holds for users' own YAML too.
    if OmegaConf.select(node, "loss.importance_cap", default="absent") is None:
        node.loss.importance_cap = f"${{by_engine:null,{REMOTE_IMPORTANCE_CAP}}}"
    ConfigStore.instance().store("schema", node)


def _default(value: Any, by_task: Mapping[str, Any] | None = None, *, _root_: Any) -> Any:
    return (by_task or {}).get(_root_.data.source, value)


def _default_lr(value: float, by_task: Mapping[str, float], *, _root_: Any) -> float:
    lr = _default(value, by_task, _root_=_root_)
    return float(f"{lr * LORA_LR_FACTOR:g}") if _root_.lora.rank else lr  # `g` drops the rounding error


def _by_engine(local: Any, vllm: Any, *, _root_: Any) -> Any:
    return local if _root_.engine.name == "local" else vllm


def is_default(value: Any) -> bool:
    """Return whether an unresolved value is a `${default:...}` or `${default_lr:...}`, and so is unset."""
    return isinstance(value, str) and value.startswith("${default")


def is_computed_default(value: Any) -> bool:
    """Return whether an unresolved value comes from one of this module's resolvers, and not from the user."""
    is_by_engine = isinstance(value, str) and value.startswith("${by_engine:") and value.count("${") == 1
    return is_by_engine or is_default(value)


def apply_defaults(
    config: Tree, stored: Tree, overridden: Collection[str] = (), from_rewards: bool = True
) -> frozenset[str]:
    """Settle the defaults of an unresolved `config` in place, and return the keys that are still unset.

    `stored` is the config of the checkpoint that the run starts from, or empty. `overridden` lists the keys
    and groups that the command line names. `from_rewards` is the recipe's argument of that name. A key is
    still unset if neither the user, a checkpoint nor a built-in task has chosen its value.
    """
    unset_warmups = [key for key in ("warmup_steps", "warmup_ratio") if is_default(config["scheduler"][key])]
    if stored:
        _keep_stored_values(config, stored, overridden)
    if len(unset_warmups) == 1:  # the user chose the other way to give the warm-up
        config["scheduler"][unset_warmups[0]] = 0
    _choose_auto_reward(config, from_rewards)
    if stored or OmegaConf.create(config).data.source in BUILT_IN_TASKS:
        return frozenset()
    return frozenset(".".join(key) for key, value in iter_leaves(config) if is_default(value))


def _keep_stored_values(config: Tree, stored: Tree, overridden: Collection[str]) -> None:
    """Give each key that the user has left alone the value that it has in the checkpoint's config."""
    stored_values, schema_values = dict(iter_leaves(stored)), dict(iter_leaves(asdict(RunConfig())))
    overridden = {*overridden, *(f"{group}.name" for group in overridden)}  # `env=none` sets env.name
    # A branch may leave or enter a built-in task. That task's defaults apply to no other data.
    crossed_tasks = ({stored["data"]["source"]} ^ {config["data"]["source"]}) & set(BUILT_IN_TASKS)
    for key, value in list(iter_leaves(config)):
        name = ".".join(key)
        if is_default(value):
            keep = not any(task in value for task in crossed_tasks)
        else:
            is_untouched = name not in overridden and key in schema_values and value == schema_values[key]
            keep = name in LEGACY_VALUES and is_untouched
        if keep:
            get_nested(config, key[:-1])[key[-1]] = stored_values.get(key, LEGACY_VALUES.get(name, value))


def _choose_auto_reward(config: Tree, from_rewards: bool) -> None:
    """Settle `reward=auto`: f1 on `data=cities` and under `eval_only`, and otherwise no reward."""
    weights = config["reward"]["weights"]
    if not is_default(weights.get("f1")):
        return
    resolved = OmegaConf.create(config)
    if resolved.env.name != "none":  # the environment gives the reward
        del weights["f1"]
    elif resolved.reward.weights.f1 is None:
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
    """Fit `train.batch_size` and KTO's weights to the data if they are unset, and return a note for each.

    `cfg` is changed in place, since the recipe holds the same sections, and so is `stored`, the copy that
    checkpoints keep. `num_rows` is the length of an epoch, or None if nothing is trained. For labelled data,
    `count_labels` returns how many true and how many false labels a drawn row has on average.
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
        # The number of epochs plays no part, so that more epochs give more steps and not larger ones.
        size = train.batch_size
        while size // 2 >= max(MIN_BATCH_SIZE, train.minibatches) and num_rows < MIN_STEPS_PER_EPOCH * size:
            size //= 2
        if size != train.batch_size:
            notes.append(f"the default train.batch_size is {size} on so few rows, not {train.batch_size}")
            train.batch_size = stored["train"]["batch_size"] = size
    return notes
