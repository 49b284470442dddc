"""The title of each metric in the report and in the W&B workspace, and its section of the report's page."""

from collections.abc import Iterable

from padless.config.sources import is_source_name

SECTIONS = {
    "Learning": {
        "eval/reward": "Held-out reward",
        "reward/mean": "Training reward",
        "eval/accuracy": "Held-out accuracy",
        "train/accuracy": "Training accuracy",
        "eval/loss": "Held-out loss",
        "train/loss": "Training loss",
        "eval/margin": "Held-out margin",
        "train/margin": "Training margin",
        "eval/nll": "Held-out SFT loss of chosen replies",
        "train/nll": "SFT loss of chosen replies",
        "eval/desirable_reward": "Held-out reward of desirable replies",
        "train/desirable_reward": "Reward of desirable replies",
        "eval/undesirable_reward": "Held-out reward of undesirable replies",
        "train/undesirable_reward": "Reward of undesirable replies",
        "train/kl": "KL to the starting model",
        "rollout/entropy": "Entropy",
        "rollout/length": "Completion length",
        "rollout/truncated": "Share of completions truncated",
        "train/grad_norm": "Gradient norm",
        "train/clip_fraction": "Clip fraction",
        "train/lr": "Learning rate",
        "rollout/equal_groups": "Share of groups with equal rewards",
        "rollout/unscored": "Share of completions without a reward",
        "rollout/staleness": "Staleness of samples, in steps",
        "rollout/logprob_gap": "Log-prob gap between generation and training",
        "train/aux_loss": "Router load-balancing loss",
    },
    "Evaluation sets": {},
    "Data mix": {},
    "Parts of the reward": {"reward/env": "Reward from the environment"},
    "Episodes": {
        "rollout/turns": "Turns per episode",
        "eval/turns": "Held-out turns per episode",
        "env/tool_calls": "Tool calls per episode",
        "eval/tool_calls": "Held-out tool calls per episode",
        "env/tool_errors": "Tool errors per episode",
        "eval/tool_errors": "Held-out tool errors per episode",
        "rollout/cut_off": "Share ended by a truncated reply",
        "eval/cut_off": "Held-out share ended by a truncated reply",
        "rollout/out_of_turns": "Share that ran out of turns",
        "eval/out_of_turns": "Held-out share that ran out of turns",
        "rollout/out_of_room": "Share that ran out of context",
        "eval/out_of_room": "Held-out share that ran out of context",
        "rollout/dropped": "Share dropped for too long a prompt",
        "eval/dropped": "Held-out share dropped for too long a prompt",
        "rollout/failed": "Share whose agent or environment failed",
        "eval/failed": "Held-out share whose agent or environment failed",
    },
    "Held-out completions": {
        "eval/entropy": "Held-out entropy",
        "eval/length": "Held-out completion length",
        "eval/truncated": "Held-out share of completions truncated",
        "eval/unscored": "Held-out share of completions without a reward",
    },
    "Critic": {},
    "Other metrics": {},
    "Padding": {
        "padding/ratio": "Padding ratio",
        "padding/computed_tokens": "Token positions computed",
        "padding/real_tokens": "Real tokens, without padding",
        "padding/distinct_tokens": "Tokens with shared prefixes counted once",
        "padding/pad_tokens": "Pad tokens",
        "padding/shared_tokens": "Tokens saved by prefix sharing",
        "padding/skipped_tokens": "Tokens skipped for having no loss weight",
        "padding/repeated_tokens": "Positions that needed a second forward pass",
        "padding/global_ratio": "Padding ratio that padding=global would have",
        "padding/global_tokens": "Positions that padding=global would compute",
        "padding/imbalance": "Compute of the busiest rank, relative to the mean",
    },
    "Speed": {
        "perf/tokens_per_s": "Real tokens per second",
        "time/step": "Seconds per step",
        "perf/peak_memory_gib": "Peak memory, GiB",
        "perf/worker_memory_gib": "Peak memory of environments and rewards, GiB",
        "time/environment": "Seconds in the environment per episode",
    },
}
COST_SECTIONS = ("Padding", "Speed")
TITLES = {key: title for titles in SECTIONS.values() for key, title in titles.items()}
# The page section of a metric that `SECTIONS` does not list, by the prefix of the metric's name.
SECTION_BY_PREFIX = {
    "eval/pass@": "Learning",
    "eval/reward_": "Parts of the reward",
    "reward/": "Parts of the reward",
    "mix/": "Data mix",
    "critic/": "Critic",
    "padding/": "Padding",
    "time/": "Speed",
    "perf/": "Speed",
}
# The last part of the name of each metric that is a fraction, and is shown as a percentage.
SHARES = {"accuracy", "share", "truncated", "cut_off", "out_of_turns", "out_of_room", "equal_groups"}
SHARES |= {"clip_fraction", "ratio", "global_ratio", "unscored", "dropped", "failed"}


def group_by_section(keys: Iterable[str]) -> dict[str, list[str]]:
    """Group metric names by the section of the report's page that shows them.

    The same metric on several evaluation sets or datasets is listed together.
    """
    known_order = {key: index for index, key in enumerate(TITLES)}

    def sort_key(key: str) -> tuple[int, str, str]:
        name = key.rpartition("/")[2]
        general_key = f"eval/{name}" if _eval_set_name(key) else key
        return known_order.get(general_key, len(known_order)), name, key

    sections: dict[str, list[str]] = {section: [] for section in SECTIONS}
    for key in sorted(keys, key=sort_key):
        sections[_find_section(key)].append(key)
    return sections


def metric_title(key: str) -> str:
    """Return a readable title for a metric, or the key itself for one that padless does not know."""
    name = key.rpartition("/")[2]
    if eval_set := _eval_set_name(key):
        return f"{TITLES.get(f'eval/{name}', f'Held-out {name}')} on {eval_set}"
    if key.startswith("mix/") and key.count("/") > 1:
        return f"{name.capitalize()} of {key.removeprefix('mix/').rpartition('/')[0]}"
    return TITLES.get(key, key)


def is_share(key: str) -> bool:
    """Return whether the metric's name marks it as a fraction between 0 and 1."""
    name = key.rpartition("/")[2]
    return name in SHARES or name.startswith("pass@")


def _eval_set_name(key: str) -> str:
    """Return the evaluation set that a key `eval/<set>/<metric>` names, or "" for any other key."""
    first, *rest = key.split("/")
    return rest[0] if first == "eval" and len(rest) > 1 and is_source_name(rest[0]) else ""


def _find_section(key: str) -> str:
    if _eval_set_name(key):
        return "Evaluation sets"
    for section, titles in SECTIONS.items():
        if key in titles:
            return section
    for prefix, section in SECTION_BY_PREFIX.items():
        if key.startswith(prefix):
            return section
    return "Other metrics"
