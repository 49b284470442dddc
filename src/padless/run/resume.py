"""What a resumed run may change."""

from collections.abc import Iterator
from typing import Any

from padless.errors import UserError

# These change how, where or how long a run goes, never what it optimises. The data's keys may change too,
# so that a file can move: its fingerprint is compared instead.
FREE = (
    *("padding.", "microbatch.", "distributed.", "eval.", "checkpoint.", "logger.", "data."),
    *("train.max_steps", "train.epochs", "train.precision", "train.gradient_checkpointing", "train.compile"),
    *("rollout.cache_gib", "reward.timeout", "reward.concurrency", "reward.max_tokens"),
)


def check_same_run(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Each holds a run's `recipe`, `config` and data `fingerprint`."""
    if before["recipe"] != now["recipe"]:
        raise UserError(f"Cannot resume: the run was made by {before['recipe']}, not {now['recipe']}.")
    old, new = dict(_flat(before["config"])), dict(_flat(now["config"]))
    # Rewards are listed by name, so one that is added shows as a new key. Any other is a later version's.
    keys = [*old, *(key for key in new if key not in old and key.startswith("reward.weights."))]
    changed = {
        key: f"{key} was {old.get(key)!r}, is {new.get(key)!r}"
        for key in keys
        if old.get(key) != new.get(key)
    }
    problems = [change for key, change in changed.items() if not key.startswith(FREE)]
    if before.get("fingerprint") != now["fingerprint"]:
        problems += [
            "the training data differs",
            *(c for key, c in changed.items() if key.startswith("data.")),
        ]
    if problems:
        raise UserError(f"Cannot resume, because this would be another run: {'; '.join(problems)}.")


def _flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
